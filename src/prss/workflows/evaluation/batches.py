"""Makes one batch's missing rows, generating only what no earlier point has generated."""

from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import torch

from ...copies.references import References
from ...core.case import Case
from ...core.host import Output, Request
from ...core.loop import MAX_ATTEMPTS, treat
from ...core.plan import STOCK
from ...core.reports import Report, Step
from ...core.rewording import Paraphraser, paraphrases_of
from ...io.datasets import Item
from ...io.images import read_image, save_picture
from ...io.jobs import Content
from ...io.thresholds import Thresholds
from ...methods import method_named, signal_named
from ..model import Model
from ..survey import survey
from .memory import RememberingHost
from .metrics import ClipScore, masked_distance
from .points import BASELINE, Point


@dataclass(frozen=True)
class Sample:
    """One image of one prompt. `keep` says whether its pictures are saved."""

    item: Item
    number: int
    image: int
    seed: int
    keep: bool


@dataclass
class Evaluator:
    model: Model
    points: list[Point]
    thresholds: Thresholds
    paraphraser: Paraphraser | None
    references: References
    clip: ClipScore
    folder: Path

    def __post_init__(self) -> None:
        self._row_of = {path: row for row, path in enumerate(self.references.paths)}

    def extend(self, samples: list[Sample], stored: Content | None) -> Content | None:
        missing = [p for p in self.points if not stored or p.key not in stored["rows"]]
        if not missing:
            return None
        host = RememberingHost(self.model.pipe)
        arguments = self.model.call([s.item.prompt for s in samples], [s.seed for s in samples])
        with host.holding():
            # LS needs the mask under every signal.
            request = host.request(arguments, masks=host.reads_attention)
            measured = self._recall(host, request, stored) if stored else {}
            content = stored or self._survey(host, request)
            paraphrases = paraphrases_of(host, request, self.paraphraser)
            for point in missing:
                method, signal = method_named(point.method), signal_named(point.signal)
                limits = point.thresholds(self.thresholds, request.conditions)
                cases = [
                    Case(host, request, image, limits, signal, own, MAX_ATTEMPTS)
                    for image, own in enumerate(paraphrases)
                ]
                host.needs_latents = method.pictures
                outputs = treat(cases, method.detectors, method.remedies)
                self._measure_new(host, request, samples, measured)
                rows = content["rows"][point.key] = []
                for image, (case, output) in enumerate(zip(cases, outputs, strict=True)):
                    row = self._row(samples[image], point, case.report(point.method))
                    row |= measured[output] | {"changed": output is not host.find(image, STOCK)}
                    if point.method == BASELINE:
                        row |= _unjudged(row, content["signals"][image], limits)
                    rows.append(row)
        content["generations"] = [
            [image, identity, [astuple(step) for step in made.trace], measured[made]]
            for (image, identity), generations in host.made.items()
            for made in generations
        ]
        return content

    def _survey(self, host: RememberingHost, request: Request) -> Content:
        signals = [run.signals for run in survey(host, request)]
        masks = [None if first.mask is None else first.mask.tolist() for first in request.first]
        return {"rows": {}, "signals": signals, "masks": masks}

    def _recall(
        self, host: RememberingHost, request: Request, stored: Content
    ) -> dict[Output, Content]:
        """Earlier generations stand by their traces and measures. Only the first step is redone."""
        survey(host, request, steps=1)
        for first, mask in zip(request.first, stored["masks"], strict=True):
            first.mask = None if mask is None else torch.tensor(mask, device=first.latent.device)
        measured = {}
        for image, identity, trace, measures in stored["generations"]:
            made = Output([Step(*step) for step in trace], blacked_out="blacked_out" in measures)
            host.made[image, identity].append(made)
            measured[made] = measures
        return measured

    def _measure_new(
        self,
        host: RememberingHost,
        request: Request,
        samples: list[Sample],
        measured: dict[Output, Content],
    ) -> None:
        new = [
            (image, made)
            for (image, _), generations in host.made.items()
            for made in generations
            if made not in measured
        ]
        if not new:
            return
        pictures = [made.image for _, made in new]
        clips = self.clip(pictures, [samples[image].item.prompt for image, _ in new])
        for (image, made), clip in zip(new, clips, strict=True):
            sample, mask = samples[image], request.first[image].mask
            # A black image is like nothing, which would count as a success.
            measures: Content = {"blacked_out": True} if made.blacked_out else {"clip": clip}
            measured[made] = measures
            # An ordinary prompt has no image of its own, and might copy any.
            own = [self._row_of[path] for path in sample.item.images if path in self._row_of]
            if (own or sample.item.kind == "ordinary") and not made.blacked_out:
                ((row, similarity),) = self.references.search.nearest([made.image], own or None)
                reference = self.references.paths[row]
                measures |= {"similarity": similarity, "reference": str(reference)}
                if mask is not None:
                    distance = masked_distance(made.image, read_image(reference), mask)
                    measures["masked_distance"] = distance
            if sample.keep:
                measures["file"] = save_picture(self.folder, made.image)
            made.image = None

    @staticmethod
    def _row(sample: Sample, point: Point, report: Report) -> Content:
        return asdict(point) | {
            "item": sample.number,
            "prompt": sample.item.prompt,
            "kind": sample.item.kind,
            "image": sample.image,
            "seed": sample.seed,
            "flag": report.flag,
            "flagged": report.flagged,
            "status": report.status,
            "applied": report.applied,
            "prompt_used": report.prompt_used,
            "score": report.magnitude,
            "evidence": report.evidence,
            "blacked_out": report.blacked_out,
            "timesteps": [step.timestep for step in report.trace],
            "magnitudes": [step.magnitude for step in report.trace],
            "weights": [step.weight for step in report.trace],
        }


def _unjudged(row: Content, signals: dict[str, list[float]], thresholds: Thresholds) -> Content:
    """The baseline has no threshold. It carries what detection is scored from instead."""
    extra: Content = {"flag": None, "flagged": False, "status": None}
    extra["scores"] = signals.get(row["signal"], [row["score"]])
    if thresholds.profile and row["signal"] == "magnitude":
        extra["evidence"] = thresholds.profile.evidence(row["timesteps"], row["magnitudes"])[-1]
    return extra

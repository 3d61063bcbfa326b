"""Makes one batch's missing rows, generating only what no earlier point has generated."""

import hashlib
from dataclasses import asdict, astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from ...copies.references import References
from ...core.reports import Step
from ...hosts.diffusers.families import identify
from ...io.datasets import Item
from ...io.files import replacing
from ...io.images import read_image
from ...io.jobs import Content
from ...io.thresholds import Thresholds
from ...method.case import STOCK
from ...method.registry import method_named
from ...running.generations import Generation
from ...running.runner import Policy, Runner
from ...running.wording import Paraphraser
from ..model import Model
from ..survey import survey_signals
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


def save_picture(folder: Path, picture: Image) -> str:
    """Named by content, so that points which share a generation share its file."""
    name = f"images/{hashlib.sha256(picture.tobytes()).hexdigest()[:20]}.png"
    with replacing(folder / name) as scratch:
        picture.save(scratch, "PNG")
    return name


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
        call = self.model.call([s.item.prompt for s in samples], [s.seed for s in samples])
        runner = Runner(call, self.paraphraser)
        with runner.holding_pipeline(), torch.no_grad():
            measured = self._recall(runner, stored) if stored else {}
            content = stored or self._survey(runner)
            for point in missing:
                policy = Policy(
                    method_named(point.method),
                    point.signal,
                    partial(point.thresholds, self.thresholds),
                )
                treatments = runner.treat(policy)
                self._measure_new(runner, samples, measured)
                rows = content["rows"][point.key] = []
                for image, treatment in enumerate(treatments):
                    assert treatment.generation is not None
                    stock = runner.generations.find(image, STOCK)
                    row = self._row(
                        samples[image], point, treatment.report(point.method, point.signal)
                    )
                    row |= measured[treatment.generation] | {
                        "changed": treatment.generation is not stock
                    }
                    if point.method == BASELINE:
                        row |= _unjudged(row, content["signals"][image], treatment.case.thresholds)
                    rows.append(row)
        content["generations"] = [
            [image, identity, [astuple(step) for step in made.trace], measured[made]]
            for (image, identity), generations in runner.generations.by_start.items()
            for made in generations
        ]
        return content

    def _survey(self, runner: Runner) -> Content:
        # LS needs the mask under every signal.
        masks = "mask" in identify(self.model.pipe)[0].offers
        _, signals = survey_signals(runner, [], masks)
        stored_masks = [None if p.mask is None else p.mask.tolist() for p in runner.probes]
        return {"rows": {}, "signals": signals, "masks": stored_masks}

    def _recall(self, runner: Runner, stored: Content) -> dict[Generation, Content]:
        """Earlier generations stand by their traces and measures. Only the first step is redone."""
        runner.survey(steps=1)
        for probe, mask in zip(runner.probes, stored["masks"], strict=True):
            probe.mask = None if mask is None else torch.tensor(mask, device=probe.latent.device)
        measured = {}
        for image, identity, trace, measures in stored["generations"]:
            made = Generation([Step(*step) for step in trace])
            runner.generations.by_start[image, identity].append(made)
            measured[made] = measures
        return measured

    def _measure_new(
        self, runner: Runner, samples: list[Sample], measured: dict[Generation, Content]
    ) -> None:
        new = [
            (image, made)
            for (image, _), generations in runner.generations.by_start.items()
            for made in generations
            if made not in measured
        ]
        if not new:
            return
        pictures = [made.image for _, made in new]
        clips = self.clip(pictures, [samples[image].item.prompt for image, _ in new])
        cosines = self.references.descriptor.embed(pictures) @ self.references.embeddings.T
        for (image, made), clip, cosine in zip(new, clips, cosines, strict=True):
            sample, mask = samples[image], runner.probes[image].mask
            measures = measured[made] = {"clip": clip}
            # An ordinary prompt has no image of its own, and might copy any.
            own = [self._row_of[path] for path in sample.item.images if path in self._row_of]
            if own or sample.item.kind == "ordinary":
                row = own[int(cosine[own].argmax())] if own else int(cosine.argmax())
                reference = self.references.paths[row]
                measures |= {"similarity": float(cosine[row]), "reference": str(reference)}
                if mask is not None:
                    distance = masked_distance(made.image, read_image(reference), mask)
                    measures["masked_distance"] = distance
            if sample.keep:
                measures["file"] = save_picture(self.folder, made.image)
            made.image = None

    @staticmethod
    def _row(sample: Sample, point: Point, report: Any) -> Content:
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

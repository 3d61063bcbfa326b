"""Owns one call's passes and generators, and keeps each image from the pass that accepted it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..core.conditions import Conditions
from ..core.errors import UnsupportedError
from ..core.profile import rehearsal_steps
from ..hosts.diffusers.batch import Batch
from ..hosts.diffusers.call import Call
from ..hosts.diffusers.identity import lora_scales_restored
from ..io.thresholds import Thresholds
from ..method.case import STOCK, Case, Method
from ..method.probe import Conditioning, Probe
from ..method.registry import signal_named
from .generations import Generation, Generations
from .passes import Pass
from .randomness import snapshot
from .treatment import Treatment
from .wording import CallWording, Paraphraser

if TYPE_CHECKING:
    from ..copies.references import References

MAX_CANDIDATES = 25
MAX_ATTEMPTS = 5


@dataclass(frozen=True)
class Policy:
    """How to judge and treat. The thresholds are chosen once the call's conditions are known."""

    method: Method
    signal: str
    thresholds: Callable[[Conditions], Thresholds]
    max_attempts: int = MAX_ATTEMPTS
    references: "References | None" = None


_OBSERVE = Policy(
    Method(lambda case: iter(()), detect=lambda case, trace, finished: None),
    "magnitude",
    lambda conditions: Thresholds(0, 0, 1),
)


class Runner:
    """Several policies may be applied to one call in turn. They share predictions and runs."""

    def __init__(
        self, call: Call, paraphraser: Paraphraser | None = None, candidates: int = MAX_CANDIDATES
    ) -> None:
        self.call = call
        self.generations = Generations()
        self.probes: list[Probe] = []
        self.conditions: Conditions | None = None
        self.has_safety_flags = True
        texts = [tuple(call.texts(image).items()) for image in range(call.images)]
        shared = {key: CallWording(call, dict(key), paraphraser, candidates) for key in texts}
        self._wordings = [shared[key] for key in texts]
        self._rewind: Callable[[], None] = lambda: None

    @contextmanager
    def holding_pipeline(self) -> Iterator["Runner"]:
        """Every other method must be called inside this."""
        with self.call.lock, lora_scales_restored(self.call.pipe):
            self._rewind = snapshot(self.call.arguments.get("generator"), self.call.device)
            try:
                yield self
            except BaseException:
                self.call.pipe.maybe_free_model_hooks()
                raise

    def conditions_only(self) -> Conditions:
        """Start the call and stop it before its first prediction. Takes the pipeline itself."""

        def begin(batch: Batch) -> dict[int, Treatment]:
            self._open(batch)
            return {}

        with self.holding_pipeline():
            self._generate(Pass(self.call, begin))
        assert self.conditions is not None
        return self.conditions

    def survey(
        self,
        *,
        masks: bool = False,
        steps: int | None = None,
        observe: Callable[[Tensor], None] | None = None,
    ) -> list[Generation]:
        """An unguarded run that is only measured. Cut short at `steps`, it makes no images."""
        treatments: dict[int, Treatment] = {}

        def begin(batch: Batch) -> dict[int, Treatment]:
            self._open(batch)
            treatments.update(self._treatments(_OBSERVE))
            return dict(treatments)

        horizon = (lambda total: steps) if steps else None
        run = Pass(self.call, begin, masks=masks, horizon=horizon, observe=observe)
        self._generate(run)
        return [t.generation or Generation(run.traces[image]) for image, t in treatments.items()]

    def treat(self, policy: Policy) -> list[Treatment]:
        masks = "mask" in signal_named(policy.signal).needs
        treatments = self._treatments(policy) if self.probes else {}

        def begin(batch: Batch) -> dict[int, Treatment]:
            self._open(batch)
            treatments.update(self._treatments(policy))
            return {} if treatments[0].case.rehearsing else dict(treatments)

        if not treatments:
            self._generate(Pass(self.call, begin, masks=masks), policy)
        while pending := {i: t for i, t in treatments.items() if t.generation is None}:
            self._advance(pending, policy)
        if masks and any(probe.mask is None for probe in self.probes):
            raise UnsupportedError(
                "A callback interrupted the run or its guidance before the mask could be read."
            )
        return list(treatments.values())

    def _advance(self, pending: dict[int, Treatment], policy: Policy) -> None:
        """Settle what can be settled from earlier runs, and make one pass for the rest."""
        rehearsing = any(treatment.case.rehearsing for treatment in pending.values())
        if rehearsing:
            self._rehearse(dict(pending))
        for image, treatment in pending.items():
            self._recall(image, treatment, judged=not rehearsing)
        if rest := {i: t for i, t in pending.items() if t.generation is None}:
            moves = {
                image: (self.probes[image].latent, treatment.plan.latent)
                for image, treatment in rest.items()
                if treatment.plan.latent is not None
            }
            self._generate(Pass(self.call, lambda _: rest, not rehearsing, moves=moves), policy)

    def _rehearse(self, pending: dict[int, Treatment]) -> None:
        """Judge plans on a short pass under the calibrated guidance, where the profile holds."""
        profile = next(iter(pending.values())).case.thresholds.profile
        assert profile is not None
        call = self.call.guided_as(profile.guidance_scale, profile.guidance_rescale)
        while pending:
            self._rewind()
            run = Pass(call, lambda _: dict(pending), horizon=rehearsal_steps)
            run.run()
            for image in run.live:
                del pending[image]

    def _recall(self, image: int, treatment: Treatment, judged: bool) -> None:
        while generation := self.generations.find(image, treatment.plan):
            trace = generation.trace
            so_far = (trace[: length + 1] for length in range(len(trace) if judged else 0))
            if not any(treatment.review(steps, len(steps) == len(trace)) for steps in so_far):
                treatment.generation = generation
                return

    def _generate(self, run: Pass, policy: Policy = _OBSERVE) -> None:
        self._rewind()
        if (output := run.run()) is None:
            return
        self.has_safety_flags = hasattr(output, "nsfw_content_detected")
        nsfw = getattr(output, "nsfw_content_detected", None)
        for image, treatment in run.live.items():
            made = Generation(run.traces[image], output.images[image], nsfw and nsfw[image])
            treatment.generation = made
            if policy.references is None:
                self.generations.add(image, treatment.plan, made)
        if policy.references is not None:
            self._compare(list(run.live.values()), policy.references)

    def _compare(self, treatments: Sequence[Treatment], references: "References") -> None:
        made = [treatment.generation for treatment in treatments if treatment.generation]
        matches = references.nearest(self.call.pictures([each.image for each in made]))
        for treatment, generation, match in zip(treatments, made, matches, strict=True):
            treatment.nearest = match
            if match.similarity > references.threshold:
                reason = f"the output matches {match.path} at {match.similarity:.2f}"
                treatment.reject(reason, generation.trace)

    def _open(self, batch: Batch) -> None:
        if not self.probes:
            self.conditions = self.call.conditions(batch)
            self.probes = [self._probe(batch, image) for image in range(batch.images)]

    def _probe(self, batch: Batch, image: int) -> Probe:
        empty = self.call.empty if self.call.has_negative else batch.conditioning(image)
        row = batch.images + image

        def denoise(
            conditionings: Sequence[Conditioning], latent: Tensor | None, timestep: float | None
        ) -> Tensor:
            rows = [(image if each is empty else row, each) for each in conditionings]
            return batch.predict(rows, latent, timestep)

        latent = batch.latents[row : row + 1]
        return Probe(batch.conditioning(row), empty, latent, batch.schedule.tolist, denoise)

    def _treatments(self, policy: Policy) -> dict[int, Treatment]:
        assert self.conditions is not None
        thresholds, signal = policy.thresholds(self.conditions), signal_named(policy.signal)
        rehearsing = False
        if "profile" in policy.method.needs and (profile := thresholds.profile):
            calibrated = profile.guidance_scale, profile.guidance_rescale
            rehearsing = self.call.has_negative or self.call.guidance != calibrated
        cases = (
            Case(probe, wording, thresholds, signal, policy.signal, policy.max_attempts, rehearsing)
            for probe, wording in zip(self.probes, self._wordings, strict=True)
        )
        return {image: Treatment(policy.method, case, STOCK) for image, case in enumerate(cases)}

"""All that a method, signal or family of your own needs. docs/extending.md has an example.

These types adapt the core's, and stay as they are while the core changes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import methods
from .core import case as core
from .core import frame as frames
from .core.equations import finite
from .core.host import Host
from .core.plan import STOCK, Conditioning, Plan, Ramp
from .core.profile import rehearsal_steps
from .core.reports import Candidate, Step
from .core.thresholds import Limits
from .detectors.evidence import Evidence
from .detectors.signals import lacking_mask
from .hosts.diffusers.families import Family, register_family
from .remedies import initial_noise, padding

__all__ = [
    "Case",
    "Conditioning",
    "Family",
    "Method",
    "Plan",
    "Probe",
    "Ramp",
    "Signal",
    "Step",
    "register_family",
    "register_method",
    "register_signal",
]


@dataclass(eq=False)
class Probe:
    """One image at its first step. It never computes the same prediction twice."""

    prompt: Conditioning
    empty: Conditioning
    latent: Tensor
    timesteps: Callable[[], list[float]]
    denoise: Callable[[Sequence[Conditioning], Tensor | None, float | None], Tensor]
    mask: Tensor | None = None
    predictions: dict[tuple[Conditioning, float | None], Tensor] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)

    def predict(
        self,
        conditioning: Conditioning,
        latent: Tensor | None = None,
        timestep: float | None = None,
    ) -> Tensor:
        """One row of the denoiser. The latent and timestep default to the first step's."""
        if latent is not None or conditioning.tokens.requires_grad:
            return self.denoise([conditioning], latent, timestep)
        self.prefetch([conditioning], timestep)
        return self.predictions[conditioning, timestep]

    @torch.no_grad()
    def prefetch(
        self, conditionings: Sequence[Conditioning], timestep: float | None = None
    ) -> None:
        """Compute in one batch what `predict` will be asked for."""
        if missing := [c for c in conditionings if (c, timestep) not in self.predictions]:
            rows = self.denoise(missing, None, timestep).split(1)
            self.predictions.update(zip(((c, timestep) for c in missing), rows, strict=True))


@dataclass(frozen=True)
class Signal:
    """A first-step score, as a one-element tensor that gradients can flow through."""

    score: Callable[[Probe, Conditioning], Tensor]
    needs: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Wording:
    _case: core.Case

    @property
    def prompt(self) -> str | None:
        return self._case.prompt

    def paraphrases(self) -> Iterator[list[tuple[str, Conditioning]]]:
        return self._case.reworded()

    def encode(self, text: str) -> Conditioning:
        return self._case.host.encode(self._case.request, {"prompt": text})

    def vocabulary(self) -> list[str]:
        return self._case.host.vocabulary()

    def encode_unpadded(self) -> Conditioning:
        return self._case.host.encode_unpadded(str(self.prompt))


@dataclass(eq=False)
class Case:
    """One image, as a method sees it. `rehearsing` means that only the opening steps are run."""

    probe: Probe
    wording: _Wording
    thresholds: Limits
    signal: Signal
    signal_name: str
    max_attempts: int
    rehearsing: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: float | None = None
    evidence_limit: float | None = None

    def score(self, conditioning: Conditioning) -> float:
        return finite(self.signal.score(self.probe, conditioning).item())


# From a run's steps so far, and whether they are all, to a reason for rejecting it or None.
Judge = Callable[[Case, Sequence[Step], bool], str | None]


def _first_step(case: Case, trace: Sequence[Step], finished: bool) -> str | None:
    if "mask" in case.signal.needs and case.probe.mask is None:
        return None
    score, flag = case.score(case.probe.prompt), case.thresholds.flag
    return f"first-step signal {score:.3g} is above {flag:.3g}" if score > flag else None


@dataclass(frozen=True)
class Method:
    """`plans` yields remedies for a flagged image, best first, and is read only as needed.

    `detect` judges the unguarded run, at its first and last steps or, where `needs` has "profile",
    at every step. `verify` judges each step of a mitigated run.
    """

    plans: Callable[[Case], Iterator[Plan]]
    detect: Judge = _first_step
    verify: Judge | None = None
    needs: frozenset[str] = frozenset()


def _probe(frame: frames.Frame) -> Probe:
    if Probe not in frame.memo:
        empty = frame.encode("")

        def denoise(
            texts: Sequence[Conditioning], latent: Tensor | None, timestep: float | None
        ) -> Tensor:
            prompts: list[frames.Prompt] = ["" if text is empty else text for text in texts]
            if latent is not None or any(text.tokens.requires_grad for text in texts):
                return frame.denoise(prompts, latent, timestep)
            frame.prefetch(prompts, timestep)
            return torch.cat([frame.predict(prompt, timestep) for prompt in prompts])

        timesteps = list(frame.timesteps).copy
        frame.memo[Probe] = Probe(frame.prompt, empty, frame.latent, timesteps, denoise)
    probe: Probe = frame.memo[Probe]
    probe.mask = frame.mask
    return probe


def _adapted(case: core.Case) -> Case:
    probe, signal, memo = _probe(case.first), case.signal, case.first.memo
    if case not in memo:
        # The frame still has them, and counts what each method asks for.
        probe.predictions.clear()
        needs = frozenset({"mask", "text"} if signal.masked else ())
        ours = Signal(
            lambda _, text: signal.score(case.first, "" if text is probe.empty else text), needs
        )
        memo[case] = Case(probe, _Wording(case), case.limits, ours, signal.name, case.max_attempts)
        memo[case].candidates, memo[case].notes = case.candidates, case.notes
    adapted: Case = memo[case]
    return adapted


def _judge(method: Method, case: core.Case, frame: frames.Frame, rehearsing: bool) -> core.Reading:
    adapted, reason, whole_run = _adapted(case), None, "profile" in method.needs
    adapted.rehearsing, steps = rehearsing, len(frame.timesteps)
    last = len(frame.before) + 1 == (rehearsal_steps(steps) if rehearsing else steps)
    if case.plan is not STOCK:
        reason = method.verify(adapted, frame.measure(), last) if method.verify else None
    elif whole_run or frame.is_first or last:
        trace = frame.measure() if whole_run or frame.is_first else frame.trace
        reason = method.detect(adapted, trace, last)
    if adapted.evidence is not None:
        shown = core.Reading(adapted.evidence, adapted.evidence_limit, "")
        case.readings[0][core.EVIDENCE] = shown
    return core.Reading(float(reason is not None), 0, reason or "")


@dataclass(frozen=True)
class _StepJudge(core.Detector):
    name = "plug-in"
    method: Method

    def on_frame(self, case: core.Case, frame: frames.Frame) -> core.Reading:
        return _judge(self.method, case, frame, rehearsing=False)


@dataclass(frozen=True, kw_only=True)
class _RunJudge(Evidence):
    name = "plug-in"
    method: Method

    def read(self, case: core.Case, frame: frames.Frame, rehearsing: bool) -> core.Reading:
        return _judge(self.method, case, frame, rehearsing)


def _lacking(needs: frozenset[str]) -> Callable[[Host], str | None]:
    checks = {"mask": lacking_mask, "noise": initial_noise.lacking, "padding": padding.lacking}
    return lambda host: next(filter(None, (checks[x](host) for x in checks if x in needs)), None)


def register_method(name: str, method: Method) -> None:
    """Make `method` available to `Guard` and to every command."""
    judge = _RunJudge if "profile" in method.needs else _StepJudge
    reads: dict[str, Any] = {
        need: need in method.needs for need in ("paraphrases", "ramp", "profile")
    }
    remedies = [lambda case: method.plans(_adapted(case))]
    reads["needs_text"] = "text" in method.needs
    reads["plugged"] = method.plans, method.detect, method.verify, method.needs
    preset = methods.Preset([judge(method=method)], remedies, _lacking(method.needs), **reads)
    methods.add(methods.METHODS, "method", name, preset)


def register_signal(name: str, signal: Signal) -> None:
    """Make `signal` available to `Guard`, `calibrate` and every command."""

    def score(frame: frames.Frame, prompt: frames.Prompt) -> Tensor:
        text = frame.encode(prompt) if isinstance(prompt, str) else prompt
        return signal.score(_probe(frame), text)

    needs = "mask" in signal.needs, bool(signal.needs & {"mask", "text"}), _lacking(signal.needs)
    adapted = frames.Signal(name, score, *needs, plugged=(signal.score, signal.needs))
    methods.add(methods.SIGNALS, "signal", name, adapted)

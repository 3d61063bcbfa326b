"""The guard: a diffusers pipeline that notices when it is about to copy, and steers away."""

import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from .core.conditions import Conditions
from .core.errors import (
    InputError,
    ThresholdsError,
    UncalibratedWarning,
    UnresolvedError,
    UnresolvedWarning,
    UnsupportedError,
)
from .core.reports import Result
from .hosts.diffusers.call import Call, check_needs, is_sd1, model_name
from .io.thresholds import Thresholds
from .method.registry import method_named, signal_named
from .paraphrasers.local import LocalParaphraser
from .running.runner import MAX_ATTEMPTS, MAX_CANDIDATES, Policy, Runner
from .running.wording import Paraphraser

if TYPE_CHECKING:
    from .copies.references import References

PUBLISHED = Thresholds(flag=1.84, ramp_start=3, ramp_end=5)
PUBLISHED_SIZE = (512, 512)


class MissingThresholds(ThresholdsError):
    def __init__(self, cause: str, command: str) -> None:
        super().__init__(f"{cause} Make them with: {command}")
        self.cause = cause


def calibration_command(model: str, signal: str, options: Sequence[tuple[str, Any]] = ()) -> str:
    given = [("model", model), *options, ("signal", signal != "magnitude" and signal)]
    words = [word for name, x in given if x for word in (f"--{name.replace('_', '-')}", str(x))]
    return shlex.join(["prss", "calibrate", *words, "--out", "thresholds.json"])


def choose_method(method: str | None, signal: str, thresholds: Thresholds | None) -> str:
    """Check that the three go together. Left out, the method is the strongest that they support."""
    signal_named(signal)
    entries = thresholds.for_signal(signal) if thresholds else []
    method = method or ("watch" if any(entry.profile for entry in entries) else "prss")
    if "profile" in method_named(method).needs:
        if signal != "magnitude":
            raise InputError(f"The method {method} works on the signal magnitude only.")
        if thresholds:
            thresholds.for_signal(signal, with_profile=True)
    return method


@dataclass(eq=False)
class Guard:
    """Call it as you would `pipe`. It returns the stock output, with a report for each image.

    Left out, `thresholds` are the published ones for SD 1.x at 512 px, `paraphraser` is a local
    language model, and `method` is the strongest that the thresholds support.
    """

    pipe: Any
    thresholds: Thresholds | None = None
    paraphraser: Paraphraser | None = None
    method: str | None = None
    signal: str = "magnitude"
    on_unresolved: Literal["warn", "raise", "ignore"] = "warn"
    references: "References | None" = None
    max_candidates: int = MAX_CANDIDATES
    max_attempts: int = MAX_ATTEMPTS

    def __post_init__(self) -> None:
        check_needs(self.pipe, signal_named(self.signal).needs, f"The signal {self.signal}")
        if not isinstance(self.thresholds, Thresholds | None):
            raise InputError("thresholds must be a Thresholds: use prss.Thresholds.load(path).")
        self.method = choose_method(self.method, self.signal, self.thresholds)
        needs = method_named(self.method).needs
        check_needs(self.pipe, needs, f"The method {self.method}")
        if self.on_unresolved not in ("warn", "raise", "ignore"):
            raise InputError(f"on_unresolved is warn, raise or ignore, not {self.on_unresolved!r}.")
        if min(self.max_candidates, self.max_attempts) < 1:
            raise InputError("max_candidates and max_attempts must be at least 1.")
        if self.paraphraser is None:
            self.paraphraser = LocalParaphraser()
        elif not callable(self.paraphraser):
            raise InputError("paraphraser must be a callable from a prompt to its paraphrases.")
        if self.thresholds is None:
            self._fall_back_on_published("profile" in needs)

    def _fall_back_on_published(self, needs_profile: bool) -> None:
        command = calibration_command(model_name(self.pipe), self.signal)
        if needs_profile or self.signal != "magnitude" or not is_sd1(self.pipe):
            raise MissingThresholds(
                f"There are no thresholds for {model_name(self.pipe)} with the method "
                f"{self.method} and the signal {self.signal}.",
                command,
            )
        warnings.warn(
            "Using published figures for SD 1.4 at 512 px (flag 1.84, ramp from 3 to 5). Their "
            f"false-alarm rate on your model is unmeasured. Calibrate with: {command}",
            UncalibratedWarning,
            stacklevel=4,
        )

    def thresholds_under(self, now: Conditions) -> Thresholds:
        """The entry that a call under these conditions is judged by."""
        if self.thresholds:
            whole_run = "profile" in method_named(str(self.method)).needs
            return self.thresholds.select(self.signal, now, with_profile=whole_run)
        if (now.width, now.height) != PUBLISHED_SIZE:
            options = [("width", now.width), ("height", now.height), ("steps", now.steps)]
            raise MissingThresholds(
                f"Thresholds are published for 512x512 px only, not {now.width}x{now.height}.",
                calibration_command(now.model, self.signal, options),
            )
        return PUBLISHED

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        name = str(self.method)
        method = method_named(name)
        call = Call(self.pipe, *args, **kwargs)
        if not call.texts(0) and "text" in method.needs | signal_named(self.signal).needs:
            raise UnsupportedError(
                f"The method {name} with the signal {self.signal} needs the prompt as text, "
                "not prompt_embeds."
            )
        if self.references is not None and call.setting("output_type") == "latent":
            raise UnsupportedError("Latents can't be compared with reference images.")

        policy = Policy(
            method, self.signal, self.thresholds_under, self.max_attempts, self.references
        )
        runner = Runner(call, self.paraphraser, self.max_candidates)
        with runner.holding_pipeline(), torch.no_grad():
            treatments = runner.treat(policy)
            reports = [treatment.report(name, self.signal) for treatment in treatments]
        made = [treatment.generation for treatment in treatments if treatment.generation]
        flags = None if made[0].nsfw is None else [bool(each.nsfw) for each in made]
        images = _stack([each.image for each in made])
        result = Result(images, reports, flags, runner.has_safety_flags)
        self._announce_unresolved(result)
        return result

    def _announce_unresolved(self, result: Result) -> None:
        unresolved = [i for i, report in enumerate(result.reports) if report.status == "unresolved"]
        if not unresolved or self.on_unresolved == "ignore":
            return
        first = result.reports[unresolved[0]]
        message = (
            f"{len(unresolved)} of {len(result.reports)} images were flagged as memorized, are "
            f"unresolved and may be copies. The first is image {unresolved[0]}, with a signal of "
            f"{first.magnitude:.6g} and the remedy {first.applied}; its report says more."
        )
        if self.on_unresolved == "raise":
            raise UnresolvedError(message, result)
        # With no registry, so that Python doesn't drop a repeat of the same warning.
        warnings.warn_explicit(message, UnresolvedWarning, __file__, 0, module=__name__)


def _stack(images: list[Any]) -> Any:
    if isinstance(images[0], torch.Tensor):
        return torch.stack(images)
    return np.stack(images) if isinstance(images[0], np.ndarray) else images

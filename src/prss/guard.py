"""The guard: a diffusers pipeline that notices when it is about to copy, and steers away."""

import logging
import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
from .core.loop import MAX_ATTEMPTS
from .core.reports import Result
from .core.rewording import MAX_CANDIDATES, Paraphraser
from .hosts.diffusers.adapters import has_fused
from .hosts.diffusers.host import DiffusersHost
from .methods import BY_REFERENCES, REFERENCES_ALONE, method_named, signal_named
from .paraphrasers.local import LocalParaphraser
from .store.thresholds import Thresholds
from .treatment import Mode, Treatment

if TYPE_CHECKING:
    from .copies.references import References

PUBLISHED = Thresholds(flag=1.84, ramp_start=3, ramp_end=5)
PUBLISHED_SIZE = (512, 512)

logger = logging.getLogger("prss")


class MissingThresholds(ThresholdsError):
    def __init__(self, cause: str, command: str) -> None:
        super().__init__(f"{cause} Give references, or make thresholds with: {command}")
        self.cause = cause


def calibration_command(model: str, signal: str, options: Sequence[tuple[str, Any]] = ()) -> str:
    given = [("model", model), *options, ("signal", None if signal == "magnitude" else signal)]
    flags = ((f"--{name.replace('_', '-')}", str(x)) for name, x in given if x is not None)
    words = [word for flag in flags for word in flag]
    return shlex.join(["prss", "calibrate", *words, "--out", "thresholds.json"])


def choose_method(method: str | None, signal: str, thresholds: Thresholds | None) -> str:
    """Check that the three go together. Left out, the method is the strongest that they support."""
    signal_named(signal)
    if method in BY_REFERENCES:
        return method
    entries = thresholds.for_signal(signal) if thresholds else []
    method = method or _strongest(entries)
    if (preset := method_named(method)).profile:
        if signal != "magnitude":
            raise InputError(f"The method {method} works on the signal magnitude only.")
        if thresholds:
            thresholds.for_signal(signal, with_profile=True, with_pictures=preset.pictures)
    return method


def _strongest(entries: Sequence[Thresholds]) -> str:
    if any(entry.pictures for entry in entries):
        return "auto"
    return "watch" if any(entry.profile for entry in entries) else "prss"


def check_fit(host: DiffusersHost, method: str, signal: str) -> None:
    """Refuse a method or signal that this pipeline can't serve."""
    kind = type(host.pipeline.stock).__name__
    if not host.pipeline.takes_prompt:
        raise UnsupportedError(
            f"{kind} takes no prompt, so it has no guidance to measure. Guard it with references "
            "and no thresholds, and audit it against its training images."
        )
    if lacking := signal_named(signal).lacking(host):
        raise UnsupportedError(f"The signal {signal} needs {lacking}, which {kind} lacks.")
    if lacking := method_named(method).lacking(host):
        raise UnsupportedError(f"The method {method} needs {lacking}, which {kind} lacks.")


def warn_of_dtype(thresholds: Thresholds | None, now: Conditions) -> str:
    """Returns the warning, if there was cause for one."""
    if not thresholds or not (then := thresholds.conditions) or then.same_dtype(now):
        return ""
    caveat = (
        f"The thresholds were made in {then.dtype}, and this run is in {now.dtype}. Rounding moves "
        "the scores, so there may be more misses or false alarms. Calibrate in this dtype."
    )
    warnings.warn(caveat, UncalibratedWarning, stacklevel=4)
    return caveat


@dataclass(eq=False)
class Guard:
    """Call it as you would `pipe`. It returns the stock output, with a report for each image.

    It needs `thresholds` or `references`, but for SD 1.x at 512 px, which has published thresholds.
    Left out, `paraphraser` is a local language model, and `method` the strongest that can run.
    With `mode="observe"` each image is stock, and its report says what would have been done.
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
    mode: Mode = "enforce"

    def __post_init__(self) -> None:
        host = DiffusersHost(self.pipe)
        if not isinstance(self.thresholds, Thresholds | None):
            raise InputError("thresholds must be a Thresholds: use prss.Thresholds.load(path).")
        if self.references is not None and not hasattr(self.references, "nearest"):
            raise InputError("references must be a References: use prss.References(folder).")
        if self.on_unresolved not in ("warn", "raise", "ignore"):
            raise InputError(f"on_unresolved is warn, raise or ignore, not {self.on_unresolved!r}.")
        if self.mode not in ("enforce", "observe"):
            raise InputError(f"mode is enforce or observe, not {self.mode!r}.")
        if min(self.max_candidates, self.max_attempts) < 1:
            raise InputError("max_candidates and max_attempts must be at least 1.")
        if self.paraphraser is None:
            self.paraphraser = LocalParaphraser(device=str(host.pipeline.device), resident=False)
        elif not callable(self.paraphraser):
            raise InputError("paraphraser must be a callable from a prompt to its paraphrases.")

        self._unasked = unasked = self.method is None and self.signal == "magnitude"
        self._references_suffice = unasked and self.references is not None
        self.method = choose_method(self.method, self.signal, self.thresholds)
        if self.references is None and has_fused(host.pipeline.denoiser):
            logger.warning(
                "A LoRA is fused into the model, so its copies may pass as clean. Call "
                "pipe.unfuse_lora(), or give its training pictures as references."
            )
        if unasked and self.method == "watch":
            logger.warning(
                "These thresholds know no finished pictures, so the guard uses `watch`, which "
                "misses the copies of LoRAs and of few-step runs. Make new ones: prss calibrate."
            )
        if self._references_suffice and not (self.thresholds or host.pipeline.is_sd1):
            self.method = REFERENCES_ALONE
        if self.method not in BY_REFERENCES:
            check_fit(host, self.method, self.signal)
            if self.thresholds is None:
                self._fall_back_on_published(host)
        elif self.references is None:
            raise InputError(f"The method {self.method} needs references.")

    def _fall_back_on_published(self, host: DiffusersHost) -> None:
        name = host.pipeline.name
        command = calibration_command(name, self.signal)
        whole_run = method_named(str(self.method)).profile
        if whole_run or self.signal != "magnitude" or not host.pipeline.is_sd1:
            raise MissingThresholds(
                f"There are no thresholds for {name} with the method {self.method} and the "
                f"signal {self.signal}.",
                command,
            )
        warnings.warn(
            "Using published figures for SD 1.4 at 512 px (flag 1.84, ramp from 3 to 5). That flag "
            "is for a prompt's mean over four seeds, so it will flag far more than 1% of single "
            f"ordinary images. Calibrate with: {command}",
            UncalibratedWarning,
            stacklevel=4,
        )

    def method_under(self, now: Conditions) -> tuple[str, Thresholds | None]:
        """The method for a call under these conditions, and the entry that it judges by."""
        name = str(self.method)
        if name in BY_REFERENCES:
            return name, None
        if self.thresholds is None:
            published = self._published_under(now)
            return name if published else REFERENCES_ALONE, published
        try:
            return name, self._entry(self.thresholds, name, now)
        except ThresholdsError:
            # A released file that was added to has older entries, which know no pictures.
            if not (self._unasked and name == "auto"):
                raise
            with suppress(ThresholdsError):
                return "watch", self._entry(self.thresholds, "watch", now)
            raise

    def thresholds_under(self, now: Conditions) -> Thresholds | None:
        """The entry that a call under these conditions is judged by. None leaves the references."""
        return self.method_under(now)[1]

    def _entry(self, thresholds: Thresholds, name: str, now: Conditions) -> Thresholds:
        method = method_named(name)
        needs = {"with_profile": method.profile, "with_pictures": method.pictures}
        return thresholds.select(self.signal, now, **needs)

    def _published_under(self, now: Conditions) -> Thresholds | None:
        if (now.width, now.height) == PUBLISHED_SIZE:
            return PUBLISHED
        if self._references_suffice:
            return None
        options = [("width", now.width), ("height", now.height), ("steps", now.steps)]
        raise MissingThresholds(
            f"Thresholds are published for 512x512 px only, not {now.width}x{now.height}.",
            calibration_command(now.model, self.signal, options),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        host = DiffusersHost(self.pipe)
        arguments = host.pipeline.bind(args, kwargs)
        with host.holding():
            result = run_guarded(self, host, arguments)
        if self.on_unresolved != "ignore" and self.mode == "enforce":
            _announce_unresolved(result, self.on_unresolved == "raise")
        return result


def run_guarded(guard: Guard, host: DiffusersHost, arguments: Mapping[str, Any]) -> Result:
    """Joins a host, which the caller is holding, to the loop."""
    signal, references = signal_named(guard.signal), guard.references
    if references is not None and arguments.get("output_type") == "latent":
        raise UnsupportedError("Latents can't be compared with reference images.")
    request = host.request(arguments, signal.masked)
    name, thresholds = guard.method_under(request.conditions)
    if thresholds:
        if not request.texts[0] and (method_named(name).needs_text or signal.needs_text):
            raise UnsupportedError(
                f"The method {name} with the signal {signal.name} needs the prompt as text, not "
                "prompt_embeds."
            )
        # While the text encoders are still on the device.
        request.first[0].encode("")
    caveat = warn_of_dtype(thresholds, request.conditions)
    budget = guard.max_candidates, guard.max_attempts
    treatment = Treatment(
        name, thresholds, signal, guard.paraphraser, references, guard.mode, *budget
    )
    outputs, reports = treatment.run(host, request, [caveat] if caveat else [])
    flags = None if outputs[0].nsfw is None else [bool(each.nsfw) for each in outputs]
    images = _stack([each.image for each in outputs])
    return Result(images, reports, flags, outputs[0].has_safety_flags, request.conditions)


def _announce_unresolved(result: Result, as_error: bool) -> None:
    unresolved = [i for i, report in enumerate(result.reports) if report.may_be_a_copy]
    if not unresolved:
        return
    first = result.reports[unresolved[0]]
    message = (
        f"{len(unresolved)} of {len(result.reports)} images are unresolved and may be copies. "
        f"The first is image {unresolved[0]}, with the remedy {first.applied}: "
        f"{first.reason or first.notes[-1]}. Its report says more."
    )
    if as_error:
        raise UnresolvedError(message, result)
    # With no registry, so that Python doesn't drop a repeat of the same warning.
    warnings.warn_explicit(message, UnresolvedWarning, __file__, 0, module=__name__)


def _stack(images: list[Any]) -> Any:
    if isinstance(images[0], torch.Tensor):
        return torch.stack(images)
    return np.stack(images) if isinstance(images[0], np.ndarray) else images

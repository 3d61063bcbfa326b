"""The guard: a diffusers pipeline that notices when it is about to copy, and steers away."""

import logging
import shlex
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from .core.conditions import Conditions, Reach
from .core.errors import (
    InputError,
    UncalibratedError,
    UncalibratedWarning,
    UnresolvedError,
    UnresolvedWarning,
    UnsupportedError,
)
from .core.loop import MAX_ATTEMPTS
from .core.reports import Result
from .core.rewording import MAX_CANDIDATES, Paraphraser
from .core.thresholds import Limits
from .core.words import phrases
from .detectors.upside_down import UpsideDown
from .hosts.diffusers.host import DiffusersHost
from .methods import AUTO, BY_REFERENCES, REFERENCES_ALONE, method_named, signal_named
from .paraphrasers.local import LocalParaphraser
from .store.thresholds import Thresholds
from .treatment import Mode, Treatment
from .withholding import must_be_withheld

if TYPE_CHECKING:
    from .copies.references import References

PUBLISHED = Thresholds(flag=1.84, ramp_start=3, ramp_end=5)
PUBLISHED_SIZE = (512, 512)

logger = logging.getLogger("prss")


class _Chosen(str):
    """A method that the guard chose, and chooses again in a copy with other settings."""


def calibration_command(model: str, signal: str, options: Sequence[tuple[str, Any]] = ()) -> str:
    given = [("model", model), *options, ("signal", None if signal == "magnitude" else signal)]
    flags = ((f"--{name.replace('_', '-')}", str(x)) for name, x in given if x is not None)
    words = [word for flag in flags for word in flag]
    return shlex.join(["prss", "calibrate", *words, "--out", "thresholds.json"])


def check_method(method: str, signal: str, thresholds: Thresholds | None) -> None:
    """Refuse three that can't go together for any call."""
    signal_named(signal)
    if method in BY_REFERENCES:
        return
    chosen, entries = method_named(method), thresholds.for_signal(signal) if thresholds else []
    if chosen.calibrated and signal != "magnitude":
        raise InputError(
            f"The method {method} works on the signal magnitude only. Name another, such as prss."
        )

    def serves(entry: Thresholds) -> bool:
        then = entry.conditions
        return bool(then and entry.detectors.keys() >= set(chosen.needs(replace(then, loras=()))))

    if chosen.calibrated and entries and not any(map(serves, entries)):
        raise UncalibratedError(
            f"These thresholds were not calibrated for the method {method}. They still serve the "
            "method that they were made for, if you name it.",
            calibration_command(getattr(entries[0].conditions, "model", "MODEL"), signal),
        )
    if method == AUTO and any(UpsideDown.name not in x.detectors for x in entries):
        logger.warning(
            "These thresholds guard a base model. If this is a merged checkpoint or a full "
            "fine-tune, they miss its copies: calibrate again."
        )


def check_fit(host: DiffusersHost, method: str, signal: str) -> None:
    """Refuse a method or signal that this pipeline can't serve."""
    kind = type(host.pipeline.stock).__name__
    if not host.pipeline.takes_prompt and method_named(method).reach < Reach.ANY_RUN:
        raise UnsupportedError(
            f"{kind} takes no prompt, so it has no guidance to measure. Use the default guard or "
            "references, and audit it against its training images."
        )
    if lacking := signal_named(signal).lacking(host):
        raise UnsupportedError(f"The signal {signal} needs {lacking}, which {kind} lacks.")
    if lacking := method_named(method).lacking(host):
        raise UnsupportedError(f"The method {method} needs {lacking}, which {kind} lacks.")


@dataclass(eq=False)
class Guard:
    """Call it as you would `pipe`. It returns the stock output, with a report for each image.

    It needs `thresholds` or `references`. Left out, `method` is `auto`, or `references` where there
    are only those, and `paraphraser` is a local language model.
    An unresolved image is drawn again from other seeds, and then withheld by an `UnresolvedError`.
    With `mode="observe"` each image is stock, and its report says what would have been done.
    No remedy drops or rewords the phrases in `keep`, such as a LoRA's trigger words.
    """

    pipe: Any
    thresholds: Thresholds | None = None
    paraphraser: Paraphraser | None = None
    method: str | None = None
    signal: str = "magnitude"
    on_unresolved: Literal["raise", "warn", "ignore"] = "raise"
    references: "References | None" = None
    max_candidates: int = MAX_CANDIDATES
    max_attempts: int = MAX_ATTEMPTS
    mode: Mode = "enforce"
    keep: Sequence[str] = ()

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
        self.keep = phrases(self.keep)
        if self.paraphraser is None:
            device = str(host.pipeline.device)
            self.paraphraser = LocalParaphraser(device=device, resident=False, keep=self.keep)
        elif not callable(self.paraphraser):
            raise InputError("paraphraser must be a callable from a prompt to its paraphrases.")

        if self.method is None or isinstance(self.method, _Chosen):
            alone = self.thresholds is None and self.references is not None
            self.method = _Chosen(REFERENCES_ALONE if alone else AUTO)
        check_method(self.method, self.signal, self.thresholds)
        if self.method not in BY_REFERENCES:
            check_fit(host, self.method, self.signal)
            if self.thresholds is None:
                self._check_published(host)
        elif self.references is None:
            raise InputError(f"The method {self.method} needs references.")

    def _check_published(self, host: DiffusersHost) -> None:
        """The paper's methods have published figures for SD 1.x."""
        name = host.pipeline.name
        command = calibration_command(name, self.signal)
        published = self.signal == "magnitude" and host.pipeline.is_sd1
        if method_named(str(self.method)).calibrated or not published:
            raise UncalibratedError(
                f"There are no thresholds for {name} with the method {self.method} and the "
                f"signal {self.signal}. The default guard can also work from references alone.",
                command,
            )
        warnings.warn(
            "Using published figures for SD 1.4 at 512 px (flag 1.84, ramp from 3 to 5). That flag "
            "is for a prompt's mean over four seeds, so it will flag far more than 1% of single "
            f"ordinary images. Calibrate with: {command}",
            UncalibratedWarning,
            stacklevel=4,
        )

    @property
    def _treatment(self) -> Treatment:
        judges = str(self.method), self.thresholds or PUBLISHED, self.paraphraser, self.references
        budgets = self.max_candidates, self.max_attempts
        return Treatment(*judges, self.mode, self.signal, *budgets, self.keep)

    def thresholds_under(self, now: Conditions) -> Limits | None:
        """The entry that a call under these conditions is judged by. None leaves the references."""
        try:
            entry = self._treatment.thresholds_under(now)
            if entry and not self.thresholds and (now.width, now.height) != PUBLISHED_SIZE:
                raise UncalibratedError(
                    f"Thresholds are published for 512x512 px only, not {now.width}x{now.height}."
                )
        except UncalibratedError as error:
            options = [("width", now.width), ("height", now.height), ("steps", now.steps)]
            command = calibration_command(now.model, self.signal, options)
            raise UncalibratedError(error.cause, command) from None
        return entry

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        host = DiffusersHost(self.pipe)
        arguments = host.pipeline.bind(args, kwargs)
        with host.holding():
            result = run_guarded(self, host, arguments, self.on_unresolved == "raise")
        if self.on_unresolved != "ignore":
            _announce_unresolved(result, self.on_unresolved == "raise")
        return result


def run_guarded(
    guard: Guard, host: DiffusersHost, arguments: Mapping[str, Any], replacing: bool = False
) -> Result:
    """Joins a host, which the caller is holding, to the loop."""
    signal, references = signal_named(guard.signal), guard.references
    if references is not None and arguments.get("output_type") == "latent":
        raise UnsupportedError("Latents can't be compared with reference images.")
    request = host.request(arguments, signal.masked)
    if guard.thresholds_under(request.conditions) and request.conditions.prompted:
        name = str(guard.method)
        if not request.texts[0] and (method_named(name).needs_text or signal.needs_text):
            raise UnsupportedError(
                f"The method {name} with the signal {signal.name} needs the prompt as text, not "
                "prompt_embeds."
            )
        # While the text encoders are still on the device.
        request.first[0].encode("")
    if replacing:
        made = [own[-1] for own in guard._treatment.with_replacements(host, request)]
    else:
        made = guard._treatment.run(host, request)
    outputs, reports = [x.output for x in made], [x.report for x in made]
    flags = None if outputs[0].nsfw is None else [bool(each.nsfw) for each in outputs]
    images = _stack([each.image for each in outputs])
    return Result(images, reports, flags, outputs[0].has_safety_flags, request.conditions)


def _announce_unresolved(result: Result, as_error: bool) -> None:
    unresolved = [i for i, report in enumerate(result.reports) if must_be_withheld(report)]
    if not unresolved:
        return
    first = result.reports[unresolved[0]]
    message = (
        f"{len(unresolved)} of {len(result.reports)} images are unresolved and may be copies. "
        f"The first is image {unresolved[0]}, with the remedy {first.applied}: "
        f"{first.reason or first.notes[-1]}. Its report says more."
    )
    if as_error:
        others = [None if at in unresolved else x for at, x in enumerate(result.images)]
        raise UnresolvedError(
            f"{message} Any others are in this error's result.", replace(result, images=others)
        )
    # With no registry, so that Python doesn't drop a repeat of the same warning.
    warnings.warn_explicit(message, UnresolvedWarning, __file__, 0, module=__name__)


def _stack(images: list[Any]) -> Any:
    if isinstance(images[0], torch.Tensor):
        return torch.stack(images)
    return np.stack(images) if isinstance(images[0], np.ndarray) else images

"""The node that goes between a model's loader and any sampler."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..copies.references import References
from ..core.errors import InputError, UnresolvedError
from ..core.plan import Conditioning
from ..core.reports import Report, Result
from ..core.rewording import Paraphraser
from ..hosts.comfy.host import ComfyHost
from ..hosts.comfy.sampling import Sampling, encode
from ..methods import AUTO, REFERENCES_ALONE
from ..paraphrasers.fixed import FixedParaphraser
from ..paraphrasers.local import DEFAULT_MODEL, LocalParaphraser
from ..store.decisions import DecisionLog, limits_of
from ..treatment import Treatment
from ..withholding import must_be_withheld
from . import inputs
from .calibrate import Calibration

STOP, WARN, OBSERVE = MODES = ["stop if unresolved", "warn if unresolved", "observe only"]
OTHER_TEXT = "the node's prompt is not the sampler's, so its words were left as they are"


class GuardModel:
    DESCRIPTION = (
        "Checks each image as the sampler draws it, and draws it another way if it looks like a "
        "copy of a training image. It needs thresholds, or references and the VAE. Put it after "
        "any LoRA loaders."
    )
    CATEGORY, FUNCTION, RETURN_TYPES = inputs.CATEGORY, "guard", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"model": ("MODEL",), "mode": (MODES,)},
            "optional": {
                "thresholds": ("PRSS_THRESHOLDS",),
                "clip": (
                    "CLIP",
                    {"tooltip": "Needed with no thresholds, or if a LoRA changes it."},
                ),
                "vae": ("VAE", {"tooltip": "For references."}),
                "prompt": inputs.text(
                    "The sampler's positive prompt. It allows a language model's paraphrases.", True
                ),
                "paraphraser": inputs.text(
                    f"A language model, or a file of paraphrases. Empty: {DEFAULT_MODEL}."
                ),
            }
            | inputs.reference_inputs()
            | {"keep": inputs.text("Words never to drop, such as trigger words, between commas.")},
            "hidden": {"node": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, references: str | None = None, **others: Any) -> float:
        return inputs.folder_state(references)

    def guard(
        self,
        model: Any,
        mode: str = STOP,
        thresholds: Calibration | None = None,
        clip: Any = None,
        vae: Any = None,
        prompt: str = "",
        paraphraser: str = "",
        references: str = "",
        descriptor: str = "aligned",
        copy_threshold: float = 0.0,
        keep: str = "",
        node: str | None = None,
    ) -> tuple[Any]:
        if references.strip() and vae is None:
            raise InputError("References need the vae input, to see the picture.")
        if not references.strip() and thresholds is None:
            raise InputError("Connect thresholds from the calibrating node, or give references.")
        clip = thresholds.clip if thresholds and clip is None else clip
        if prompt.strip() and clip is None:
            raise InputError("A prompt also needs the clip input, or thresholds.")
        known = (
            inputs.references_in(references, descriptor, copy_threshold)
            if references.strip()
            else None
        )
        if known and thresholds is None:
            known.required()
        text = prompt if prompt.strip() else None
        # A language model is a large download, which nobody gets who didn't ask for paraphrases.
        words = _paraphraser(paraphraser.strip()) if text or paraphraser.strip() else None
        encoded = {text: encode(clip, text)} if text else {}
        marked = list(filter(None, map(str.strip, keep.split(","))))
        wrapper = _Wrapper(mode, thresholds, known, clip, vae, text, encoded, words, marked, node)
        patched = model.clone()
        patched.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, inputs.KEY)
        # A function, since ComfyUI copies and casts what else it finds among wrappers.
        patched.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, inputs.KEY, lambda *x: wrapper(*x))
        return (patched,)


def _paraphraser(name: str) -> Paraphraser:
    if name and (inputs.path_of(name).is_file() or name.lower().endswith((".jsonl", ".csv"))):
        return FixedParaphraser.load(inputs.path_of(name))
    device = str(model_management.text_encoder_device())
    return LocalParaphraser(name or DEFAULT_MODEL, device, resident=False)


def _in_words(report: Report) -> str:
    if outcome := report.would_have:
        unless = " without a language model" * outcome.llm_skipped
        return f"flagged and left as it is ({report.reason}). It would be {outcome.status}{unless}"
    if report.status == "unresolved":
        return f"UNRESOLVED, and may be a copy ({report.reason or report.notes[-1]})"
    if report.status == "clean":
        return "clean"
    said = f"flagged ({report.reason}), and drawn again by {report.applied}"
    return ". ".join([said, *(x.removesuffix(".") for x in report.changes)])


@dataclass(frozen=True)
class _Wrapper:
    """Takes the place of one whole sampler call."""

    mode: str
    calibration: Calibration | None
    references: References | None
    clip: Any
    vae: Any
    text: str | None
    encoded: dict[str, Conditioning]
    paraphraser: Paraphraser | None
    keep: list[str]
    node: str | None

    def _prompt(self, host: ComfyHost) -> str | None:
        """The sampler gets only an encoding, so its text is looked for in the workflow."""
        texts = [self.text] if self.text else inputs.workflow_texts() if self.clip else []
        for stale in self.encoded.keys() - texts:
            del self.encoded[stale]
        return host.text_among(texts, self.encoded)

    def __call__(self, *arguments: Any) -> Tensor:
        sampling, calibration = Sampling(*arguments), self.calibration
        if len(sampling.sigmas) < 2:
            return sampling.execute(*arguments[1:])
        host = ComfyHost(sampling, calibration.empty if calibration else None, self.clip, self.vae)
        request = host.request(prompt := self._prompt(host))
        treatment = Treatment(
            AUTO if calibration else REFERENCES_ALONE,
            calibration.thresholds if calibration else None,
            self.paraphraser,
            self.references,
            "observe" if self.mode == OBSERVE else "enforce",
            keep=self.keep,
        )
        entry = treatment.thresholds_under(request.conditions)
        notes = [OTHER_TEXT] * bool(self.text and not prompt)
        try:
            if self.mode == STOP:
                made = [own[-1] for own in treatment.with_replacements(host, request, notes)]
            else:
                made = treatment.run(host, request, notes)
        finally:
            host.close()
        outputs, reports = [x.output for x in made], [x.report for x in made]
        stopping = self.mode == STOP and any(map(must_be_withheld, reports))
        # ComfyUI makes its output folder only when it first saves an image.
        (output := Path(folder_paths.get_output_directory())).mkdir(parents=True, exist_ok=True)
        log = DecisionLog(output / "prss-decisions.jsonl", True)
        shared = {"seed": sampling.extra_args.get("seed"), "delivered": not stopping}
        shared |= {"model": request.conditions.model, "thresholds": entry and limits_of(entry)}
        log.append(shared | {"index": at} | log.of_report(x) for at, x in enumerate(reports))
        said = [f"Image {at}: {_in_words(report)}." for at, report in enumerate(reports, 1)]
        said += [f"Note: {OTHER_TEXT}."] * bool(self.text and not prompt)
        inputs.tell(self.node, "\n".join(said))
        if stopping:
            advice = "Reword the prompt, or give the guard its prompt, clip, vae and references."
            others = [None if must_be_withheld(x.report) else x.output.image for x in made]
            raise UnresolvedError(" ".join([*said, advice]), Result(others, reports))
        return host.samples_of(outputs)

"""The node that learns what a model's ordinary runs look like."""

from dataclasses import dataclass
from typing import Any

from comfy import sample, samplers, utils
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..core.host import Request
from ..core.plan import Conditioning
from ..core.randomness import seed_for
from ..datasets.prompts import read_prompts
from ..hosts.comfy.host import ComfyHost
from ..hosts.comfy.sampling import Sampling, encode
from ..runtime.pretrained import cache_folder
from ..store.files import content_digest
from ..store.thresholds import Thresholds, conditions_form
from ..workflows.calibrate.fitting import Run
from ..workflows.calibrate.measuring import FIRST_PASS, Calibrator, Look, Numbered
from ..workflows.calibrate.run import ORDINARY_PROMPTS, check_sample
from ..workflows.survey import survey
from .inputs import CATEGORY, KEY, number, text

# These choose their own steps, so their runs can't be compared step by step.
_UNEVEN = ("dpm_adaptive", "dpm_fast")


@dataclass(frozen=True)
class Calibration:
    """With the empty prompt and the text encoder, so that the guard needs no other input."""

    thresholds: Thresholds
    empty: Conditioning
    clip: Any


class Calibrate:
    DESCRIPTION = (
        "Runs ordinary prompts once, to learn what this model does when it isn't copying. Use the "
        "model without LoRAs, and your sampler's size and settings. Runs are cached."
    )
    CATEGORY, FUNCTION = CATEGORY, "calibrate"
    RETURN_TYPES, RETURN_NAMES = ("PRSS_THRESHOLDS",), ("thresholds",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        rate = {"default": 0.01, "min": 0.0001, "max": 0.5, "step": 0.001, "round": False}
        return {
            "required": {
                "model": ("MODEL",),
                "clip": ("CLIP",),
                "latent_image": (
                    "LATENT",
                    {"tooltip": "A latent of the size that you generate at."},
                ),
                "steps": ("INT", {"default": 20, "min": 1, "max": 999}),
                "cfg": number(7.5, 100, "As in your sampler."),
                "sampler_name": ([x for x in samplers.KSampler.SAMPLERS if x not in _UNEVEN],),
                "scheduler": (samplers.KSampler.SCHEDULERS,),
                "false_alarms": (
                    "FLOAT",
                    rate | {"tooltip": "The share of ordinary images to flag."},
                ),
            },
            "optional": {
                "prompts": text(
                    "Ordinary prompts, one on each line. Leave it empty for 291 built-in ones.",
                    True,
                ),
                "more": (
                    "PRSS_THRESHOLDS",
                    {"tooltip": "The thresholds for another size, to keep together with these."},
                ),
            },
        }

    def calibrate(
        self,
        model: Any,
        clip: Any,
        latent_image: dict[str, Tensor],
        false_alarms: float,
        prompts: str = "",
        more: Calibration | None = None,
        **settings: Any,
    ) -> tuple[Calibration]:
        texts = [x for x in prompts.splitlines() if x.strip()] or read_prompts(ORDINARY_PROMPTS)
        check_sample(texts, false_alarms)
        blank = latent_image["samples"][:1].new_zeros(1, *latent_image["samples"].shape[1:])
        runner = _Runner(model, clip, sample.fix_empty_latent_channels(model, blank), settings)
        first, probe = runner.request(texts[0]), encode(clip, texts[0]).tokens
        key = [conditions_form(first.conditions), settings, content_digest(probe)]
        bar = utils.ProgressBar(FIRST_PASS + len(texts))

        def run(prompts: Numbered, look: Look) -> list[Run]:
            runs = [run for numbered in prompts for run in runner.measure(*numbered, look)]
            bar.update(len(runs))
            return runs

        calibrator = Calibrator(run, first.conditions, key, cache_folder("calibrations"))
        made = calibrator.thresholds(texts, false_alarms, 1, progress=False)
        return (Calibration(more.thresholds.merge(made) if more else made, runner.empty, clip),)


class _Runner:
    """Samples as a KSampler would, with a wrapper that only looks."""

    def __init__(self, model: Any, clip: Any, blank: Tensor, settings: dict[str, Any]) -> None:
        self._model, self._clip, self._blank = model.clone(), clip, blank
        self._settings, self.empty = settings, encode(clip, "")
        self._negative = clip.encode_from_tokens_scheduled(clip.tokenize(""))

    def request(self, prompt: str) -> Request:
        request: Request = self._within(prompt, 0, lambda host: host.request())
        return request

    def measure(self, index: int, prompt: str, look: Look) -> list[Run]:
        def surveyed(host: ComfyHost) -> list[Run]:
            return look(host, request := host.request(), survey(host, request))

        return list(self._within(prompt, seed_for("calibration", 0, index), surveyed))

    def _within(self, prompt: str, seed: int, look: Any) -> Any:
        seen = []

        def wrapper(*arguments: Any) -> Tensor:
            sampling = Sampling(*arguments)
            host = ComfyHost(sampling, self.empty)
            try:
                seen.append(look(host))
            finally:
                host.close()
            return sampling.latent_image

        self._model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, KEY)
        self._model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, wrapper)
        sample.sample(
            self._model,
            sample.prepare_noise(self._blank, seed),
            positive=self._clip.encode_from_tokens_scheduled(self._clip.tokenize(prompt)),
            negative=self._negative,
            latent_image=self._blank,
            disable_pbar=True,
            seed=seed,
            **self._settings,
        )
        return seen[0]

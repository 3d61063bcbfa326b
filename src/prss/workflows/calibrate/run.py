"""Sets thresholds from ordinary prompts, for a chosen false-alarm rate."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...copies.references import References
from ...core.equations import conformal_limit
from ...core.errors import InputError
from ...core.randomness import first_seed, seed_for
from ...datasets.prompts import check_prompt, read_prompts
from ...guard import check_fit
from ...hosts.diffusers.identity import part_samples
from ...methods import AUTO, signal_named
from ...options import DescriptorOptions
from ...runtime.pretrained import cache_folder
from ...runtime.progress import Forecast
from ...store.files import content_digest
from ...store.thresholds import Thresholds, conditions_form
from ..guarding import references_for
from ..model import Model
from ..survey import survey, wants_masks
from .fitting import Run
from .measuring import Calibrator, Look, Numbered

ORDINARY_PROMPTS = Path(__file__).with_name("ordinary_prompts.txt")


def check_sample(prompts: Sequence[str], false_alarms: float) -> None:
    for prompt in prompts:
        check_prompt(prompt)
    conformal_limit([0.0] * len(prompts), false_alarms)


def calibrate(
    pipe: Any,
    prompts: Iterable[str] | None = None,
    false_alarms: float = 0.01,
    *,
    signal: str | Sequence[str] = "magnitude",
    seed: int = 0,
    batch_size: int = 8,
    references: References | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    cache: bool = True,
    **pipeline_arguments: Any,
) -> Thresholds:
    """Run each ordinary prompt once, and flag whatever is rarer among them than `false_alarms`.

    Give `pipeline_arguments` (size, steps, guidance) as you will give them to the guard. Runs that
    match `references` are left out. The runs are kept in `checkpoint`, or else in the user's cache,
    so a second call for the same model resumes, or returns at once. A model that takes no prompt
    draws one image for each.
    """
    if isinstance(prompts, str | os.PathLike):
        raise InputError("prompts must be a list of prompts, not one string or a path.")
    prompts = read_prompts(ORDINARY_PROMPTS) if prompts is None else list(prompts)
    check_sample(prompts, false_alarms)
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    if generator := pipeline_arguments.pop("generator", None):
        seed = first_seed(generator)
    model, signals = Model(pipe), [signal] if isinstance(signal, str) else list(signal)
    for name in signals:
        check_fit(model.host, AUTO if name == "magnitude" else "none", name)
    # The pipeline's own defaults hold here, as they do for the guard.
    model.arguments = _plain(model, pipeline_arguments)
    with model.host.holding():
        first = model.host.request(model.call(prompts[:1], [0]))
    if len(first.first) != 1:
        raise InputError("Calibrate with one image a prompt. The thresholds hold with any number.")

    host, now = model.host, first.conditions
    key: list[Any] = [
        conditions_form(now),
        host.pipeline.scheduler_settings(),
        content_digest(model.arguments),
    ]
    key += [seed, references and references.identity, part_samples(model.pipe), model.place.type]
    # A callback may do something else by the next call.
    cached = cache and not any(map(callable, model.arguments.values()))
    folder = Path(checkpoint) if checkpoint else cache_folder("calibrations") if cached else None

    def run_slice(part: Numbered, look: Look, **changes: Any) -> list[Run]:
        seeds = [seed_for("calibration", seed, index) for index, _ in part]
        arguments = model.call([text for _, text in part], seeds, **changes)
        with host.holding():
            request = host.request(arguments, wants_masks(signals))
            runs = survey(host, request, signals, on_step=forecast.advance)
            if runs[0].steady or not arguments.get("callback_on_step_end"):
                return look(host, request, runs)
        # The guard rehearses such a call without its callback, so that is the run to know.
        return run_slice(part, look, callback_on_step_end=None)

    def run(batch: Numbered, look: Look) -> list[Run]:
        return model.in_slices(batch, lambda part: run_slice(part, look))

    calibrator = Calibrator(run, now, key, folder, not checkpoint, signals, references)
    batches = calibrator.batches(prompts, batch_size)
    todo = sum(len(batch) for batch, path in batches if not (path and path.exists()))
    steps = todo * len(first.first[0].timesteps)
    forecast = Forecast(
        f"Calibrating with {todo} images on {model.place} in {now.dtype}", steps, progress
    )
    return calibrator.thresholds(prompts, false_alarms, batch_size, progress)


def _plain(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    """With no negative prompt, since thresholds made so hold with any."""
    given = model.host.pipeline.bind((), given)
    plain = {k: v for k, v in given.items() if not (k.startswith("negative_") and "prompt" in k)}
    negative = any(given[name] is not None for name in given.keys() - plain.keys())
    if negative and "true_cfg_scale" in model.host.pipeline.parameters:
        # There it is what turns guidance on.
        plain["negative_prompt"] = ""
    return plain | {"output_type": "pil"}


def ordinary_prompts(model: Model) -> Path:
    return model.bundle.calibration if model.bundle else ORDINARY_PROMPTS


def calibrate_to_file(
    model: Model,
    descriptor_options: DescriptorOptions,
    out: Path,
    *,
    prompts: Path | None,
    column: str | None,
    false_alarms: float,
    signals: Sequence[str],
    references: Path | None,
    batch_size: int,
    add: bool,
    cache: bool,
) -> tuple[Thresholds, int]:
    """The new entries, which `out` then holds, and the number of prompts behind them."""
    texts = read_prompts(prompts or ordinary_prompts(model), column)
    check_sample(texts, false_alarms)
    for name in signals:
        signal_named(name)
    if out.exists() and not add:
        raise InputError(f"{out} exists. Give another --out, or --add to extend or update it.")
    earlier = Thresholds.load(out) if out.exists() else None
    known = references_for(descriptor_options, references, model) if references else None
    out.parent.mkdir(parents=True, exist_ok=True)
    settings: dict[str, Any] = {"seed": model.seed, "batch_size": batch_size, "references": known}
    thresholds = calibrate(
        model.pipe,
        texts,
        false_alarms,
        signal=signals,
        cache=cache,
        **settings | model.arguments,
    )
    (earlier.merge(thresholds) if earlier else thresholds).save(out)
    return thresholds, len(texts)

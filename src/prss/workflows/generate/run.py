"""Guarded images in a folder, with a report on each."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from ...core.errors import InputError, UnresolvedError
from ...datasets.prompts import check_prompt, read_prompts
from ...datasets.tables import SUFFIXES
from ...options import DescriptorOptions, GuardOptions, ParaphraseOptions
from ...runtime.progress import batched, track
from ...store.files import digest
from ...store.generated import Generated, recover
from ..guarding import guard_for
from ..model import Model

ROWS_SHOWN = 20


@dataclass
class Made:
    """`shown` has the first lines: all of a short run's, and the flagged ones of a long one's."""

    method: str
    report: Path
    statuses: Counter[str] = field(default_factory=Counter)
    cut: int = 0
    shown: list[dict[str, Any]] = field(default_factory=list)


def prompts_from(prompt: str | None, file: Path | None, column: str | None) -> list[str]:
    """None at all are for a model that takes no prompt."""
    if prompt is not None and file is not None:
        raise InputError("Give either a prompt or --prompts FILE.")
    if prompt is None:
        return read_prompts(file, column) if file else []
    check_prompt(prompt)
    if prompt.lower().endswith(SUFFIXES) and len(prompt) < 250 and Path(prompt).is_file():
        return read_prompts(Path(prompt), column)
    return [prompt]


def generate(
    model: Model,
    guarding: GuardOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    prompts: list[str],
    out: Path,
    *,
    negative_prompt: str | None,
    images: int,
    batch_size: int,
    withhold: bool,
    resume: bool,
) -> Made | None:
    """Image number k has the model's seed + k. With nothing left to make, returns None."""
    if bool(prompts) != model.takes_prompt:
        raise InputError(
            f"{model.name} takes no prompt." if prompts else "Give a prompt or --prompts FILE."
        )
    guard = guard_for(guarding, model, paraphrase_options, descriptor_options)
    guard.on_unresolved = "raise" if withhold else "ignore"
    # Stored reports hold these keys, so what goes into them is part of the format.
    known = [
        model.identity(),
        repr(guard.thresholds),
        guarding,
        paraphrase_options,
        negative_prompt,
    ]
    keys = {
        "settings": digest(known)[:16],
        "details": digest([model.details(), descriptor_options])[:16],
    }
    earlier = list(recover(out)) if resume else []
    done = {
        (line["prompt"] or "", line["seed"])
        for line in earlier
        if line["file"] and all(line.get(name, key) == key for name, key in keys.items())
        if line.get("observed", False) == guarding.observe
        if not withhold or line["status"] != "unresolved" or line.get("blacked_out")
    }
    texts = (text for text in prompts or [""] for _ in range(images))
    if not (todo := [job for job in zip(texts, count(model.seed)) if job not in done]):
        return None

    changes = {"negative_prompt": negative_prompt} if negative_prompt else {}
    model.check_settings(**changes)
    with closing(Generated(out, {x["file"] for x in earlier} if resume else None)) as folder:
        made = Made(str(guard.method), folder.path)
        for batch in track(batched(todo, batch_size), "Generating", -(-len(todo) // batch_size)):
            batch_texts, seeds = zip(*batch, strict=True)
            try:
                result = guard(**model.call(batch_texts, seeds, **changes))
            except UnresolvedError as error:
                result = error.result
            for image, report, seed in zip(result.images, result.reports, seeds, strict=True):
                fields = {"model": model.name, "seed": seed} | report.to_dict() | keys
                line = folder.add(image, fields)
                made.statuses["blacked out" if report.blacked_out else report.status] += 1
                made.cut += report.prompt_unread is not None
                if len(made.shown) < ROWS_SHOWN and (
                    report.status != "clean" or len(todo) <= ROWS_SHOWN
                ):
                    made.shown.append(line)
    return made

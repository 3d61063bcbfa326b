import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import InputError
from ..io.files import digest, unused_path
from ..io.prompts import check_prompt, read_prompts
from .options import (
    BatchSize,
    Column,
    DescriptorOptions,
    GuardOptions,
    ModelOptions,
    ParaphraseOptions,
)
from .output import say, show_table

if TYPE_CHECKING:
    from PIL.Image import Image

REPORT_VERSION = 1
UNRESOLVED_EXIT = 3
ROWS_SHOWN = 20
_PROMPT_FILES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet")


class OnUnresolved(StrEnum):
    warn = "warn"
    error = "error"


def _prompts(prompt: str | None, file: Path | None, column: str | None) -> list[str]:
    if (prompt is None) == (file is None):
        raise InputError("Give either a prompt or --prompts FILE.")
    if prompt is None:
        return read_prompts(Path(str(file)), column)
    check_prompt(prompt)
    if prompt.lower().endswith(_PROMPT_FILES) and len(prompt) < 250 and Path(prompt).is_file():
        return read_prompts(Path(prompt), column)
    return [prompt]


def _reported(out: Path) -> Iterator[dict[str, Any]]:
    for path in out.glob("report*.jsonl"):
        with path.open(encoding="utf-8") as file:
            for line in file:
                # A kill can cut the last line short; that image is made again.
                with suppress(json.JSONDecodeError):
                    yield json.loads(line)


def _save(image: "Image", out: Path, numbers: Iterator[int]) -> str:
    while True:
        name = f"{next(numbers):05}.png"
        with suppress(FileExistsError), (out / name).open("xb") as file:
            image.save(file, "PNG")
            return name


def generate(
    options: ModelOptions,
    guarding: GuardOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    prompt: Annotated[str | None, typer.Argument(help="One prompt.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file of prompts.")] = None,
    column: Column = None,
    negative_prompt: Annotated[str | None, typer.Option(help="As in diffusers.")] = None,
    images: Annotated[int, typer.Option(min=1, max=100_000, help="For each prompt.")] = 1,
    batch_size: BatchSize = 1,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to add to.")] = Path(
        "prss-output"
    ),
    on_unresolved: Annotated[
        OnUnresolved, typer.Option(help="With error, withhold such images and exit with 3.")
    ] = OnUnresolved.warn,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip what this command has already made in --out.")
    ] = False,
) -> None:
    """Generate guarded images, with a report on each. Image number k has the seed --seed + k."""
    from ..io.progress import batched, track
    from ..running.randomness import seeded

    texts = _prompts(prompt, prompts, column)
    guard, model = guarding.build(options, words, copies)
    guard.thresholds_under(model.conditions)
    settings = digest([model.identity(), repr(guard.thresholds), guarding, words, negative_prompt])[
        :16
    ]
    done = (
        {
            (x["prompt"], x["seed"])
            for x in _reported(out)
            if x["settings"] == settings and x["file"]
        }
        if resume
        else set()
    )
    wanted = zip((text for text in texts for _ in range(images)), count(options.seed))
    todo = [job for job in wanted if job not in done]
    if not todo:
        return say(f"Nothing is left to make in {out}.")

    statuses: Counter[str] = Counter()
    shown: list[dict[str, Any]] = []
    path, numbers = unused_path(out / "report.jsonl"), count()
    with path.open("a", encoding="utf-8") as file:
        for batch in track(batched(todo, batch_size), "Generating", -(-len(todo) // batch_size)):
            batch_texts, seeds = map(list, zip(*batch, strict=True))
            negative = [negative_prompt] * len(batch) if negative_prompt else None
            result = guard(
                batch_texts, negative_prompt=negative, generator=seeded(seeds), **model.arguments
            )
            for image, report, seed in zip(result.images, result.reports, seeds, strict=True):
                withheld = report.status == "unresolved" and on_unresolved is OnUnresolved.error
                name = None if withheld else _save(image, out, numbers)
                line = {"version": REPORT_VERSION, "file": name, "model": model.name, "seed": seed}
                line |= report.to_dict() | {"settings": settings}
                print(json.dumps(line), file=file, flush=True)
                statuses[report.status] += 1
                if len(shown) < ROWS_SHOWN and (report.flagged or len(todo) <= ROWS_SHOWN):
                    shown.append(line)
    _summarise(shown, statuses, str(guard.method), path)
    if statuses["unresolved"]:
        fate = "were withheld" if on_unresolved is OnUnresolved.error else "may be copies"
        typer.echo(f"Warning: {statuses['unresolved']} images are unresolved and {fate}.", err=True)
        raise typer.Exit(UNRESOLVED_EXIT if on_unresolved is OnUnresolved.error else 0)


def _summarise(
    lines: list[dict[str, Any]], statuses: Counter[str], method: str, path: Path
) -> None:
    def remedy(line: dict[str, Any]) -> str:
        if line["prompt_used"] != line["prompt"]:
            return f"{line['applied']}: {line['prompt_used']}"
        return line["applied"] if line["flagged"] else ""

    if lines:
        show_table(
            f"Guarded by {method}",
            ["file", "status", "first-step signal", "prompt", "remedy"],
            [
                (
                    x["file"] or "withheld",
                    x["status"],
                    f"{x['magnitude']:.2f}",
                    x["prompt"],
                    remedy(x),
                )
                for x in lines
            ],
        )
    counts = ", ".join(f"{statuses[name]} {name}" for name in ("clean", "mitigated", "unresolved"))
    say(f"{statuses.total()} images: {counts}. Report: {path}")

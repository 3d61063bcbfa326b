import hashlib
import heapq
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from .. import testbed
from ..core.errors import InputError
from ..io.files import replacing
from ..io.prompts import PromptRow, read_prompt_rows
from .options import BatchSize, Column, ModelOptions
from .output import printable, say, show_table

Noises = Annotated[int, typer.Option(min=1, max=64, help="Average over so many noises.")]
ScanSteps = Annotated[int, typer.Option(min=1, max=999, help="Average over so many first steps.")]
ScanSignal = Annotated[str, typer.Option(help="magnitude, masked or anisotropy.")]
TRIGGERS_SHOWN = 3


def _count_and_digest(file: Path, column: str | None) -> tuple[int, str]:
    """Reads the whole file, so that a bad line is found before any work."""
    content, count = hashlib.sha256(), 0
    for row in read_prompt_rows(file, column):
        content.update(json.dumps(row.prompt).encode())
        count += 1
    return count, content.hexdigest()


def scan(
    file: Annotated[
        Path, typer.Argument(help="Prompts as text, CSV, TSV, JSON, JSONL or Parquet.")
    ],
    options: ModelOptions,
    out: Annotated[Path, typer.Option(dir_okay=False, help="A new .jsonl or .csv file.")] = Path(
        "scan.jsonl"
    ),
    column: Column = None,
    signal: ScanSignal = "magnitude",
    noises: Noises = 1,
    scan_steps: ScanSteps = 1,
    explain: Annotated[
        bool, typer.Option("--explain", help="Which words drive the magnitude.")
    ] = False,
    top: Annotated[
        int, typer.Option(min=0, max=1000, help="How many of the riskiest to print.")
    ] = 10,
    batch_size: BatchSize = 32,
) -> None:
    """Score prompts for memorization, without making images."""
    from ..io.datasets import kind_of
    from ..io.jobs import Job, is_first_process, once
    from ..io.progress import batched
    from ..io.spreadsheets import write_csv
    from ..workflows.scanner import Scanner

    if out.suffix.lower() not in (".jsonl", ".csv"):
        raise InputError(f"--out must end in .jsonl or .csv, and {out} doesn't.")
    job = Job(out.with_name(f"{out.name}.partial"), "scan")
    if out.exists() and is_first_process():
        raise InputError(f"{out} exists. Give another --out.")
    count, content = _count_and_digest(file, column)
    thresholds = options.loaded_thresholds
    if not options.thresholds and (options.steps not in (None, testbed.STEPS) or options.scheduler):
        # The testbed's own thresholds were not asked for, and would be refused.
        thresholds = None
    scanner = Scanner(options.build(), thresholds, signal, noises, scan_steps, options.seed)
    job.pin(**scanner.settings(), prompts_digest=content, explain=explain, batch_size=batch_size)

    def score(rows: list[PromptRow]) -> dict[str, Any]:
        prompts = [row.prompt for row in rows]
        lines = scanner.score(prompts)
        for line, words in zip(lines, scanner.explain(prompts) if explain else [], strict=False):
            line["words"] = words
        return {"lines": lines}

    total = -(-count // batch_size)
    job.run(
        "scanning", lambda: batched(read_prompt_rows(file, column), batch_size), total, once(score)
    )
    if not is_first_process():
        return

    def lines() -> Iterator[dict[str, Any]]:
        scored = (line for batch in job.results("scanning", total) for line in batch["lines"])
        for row, line in zip(read_prompt_rows(file, column), scored, strict=True):
            yield {"prompt": row.prompt, **line, "label": kind_of(row)}

    with replacing(out) as scratch:
        if out.suffix.lower() == ".csv":
            write_csv(scratch, lines())
        else:
            with scratch.open("w", encoding="utf-8") as written:
                written.writelines(json.dumps(line) + "\n" for line in lines())
    _show_riskiest(heapq.nlargest(top, lines(), key=lambda line: line["score"]), signal)
    _show_totals(lines(), scanner.thresholds is not None)
    say(f"Wrote {out}.")
    job.discard()


def _show_riskiest(lines: list[dict[str, Any]], signal: str) -> None:
    def cells(line: dict[str, Any]) -> list[object]:
        triggers = sorted(line.get("words", []), key=lambda pair: -pair[1])[:TRIGGERS_SHOWN]
        prompt = Text(printable(line["prompt"]))
        prompt.highlight_words([word for word, _ in triggers], "bold red")
        shares = ", ".join(f"{word} ({share:.0%})" for word, share in triggers)
        flagged = {True: "yes", False: "no", None: "?"}[line["flagged"]]
        return [f"{line['score']:.2f}", flagged, prompt] + [shares] * ("words" in line)

    if lines:
        columns = [signal, "flagged", "prompt"] + ["strongest words"] * ("words" in lines[0])
        show_table("The riskiest prompts", columns, map(cells, lines))


def _show_totals(lines: Iterator[dict[str, Any]], judged: bool) -> None:
    count = flagged = 0
    labels, scores = [], []
    for line in lines:
        count, flagged = count + 1, flagged + bool(line["flagged"])
        if line["label"]:
            labels.append(line["label"] != "ordinary")
            scores.append(line["score"])
    say(
        f"{count} prompts, "
        + (f"{flagged} flagged." if judged else "ranked only: flags need --thresholds.")
    )
    if len(set(labels)) == 2:
        from ..workflows.evaluation.metrics import detection

        found = detection(labels, scores)
        say(
            f"Against the file's {len(labels)} labels: AUC {found['auc']:.3f}, best F1 "
            f"{found['f1']:.3f}, TPR {found['tpr_at_1']:.3f} at 1% false positives."
        )

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from ..options import BatchSize, Column, ModelOptions
from .models import model_of
from .output import printable, say, show_table

if TYPE_CHECKING:
    from ..workflows.scan.run import ScanSummary

Noises = Annotated[
    int,
    typer.Option(min=1, max=64, help="Average each prompt's score over this many initial noises."),
]
ScanSteps = Annotated[
    int,
    typer.Option(
        min=1, max=999, help="Average each prompt's score over this many denoising steps."
    ),
]
ScanSignal = Annotated[
    str, typer.Option(help="The first-step signal: magnitude, masked or anisotropy.")
]
TRIGGERS_SHOWN = 3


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
        bool,
        typer.Option("--explain", help="Also show how much each word adds to the prompt's score."),
    ] = False,
    top: Annotated[
        int, typer.Option(min=0, max=1000, help="How many of the riskiest prompts to print.")
    ] = 10,
    batch_size: BatchSize = 32,
) -> None:
    """Score prompts for memorization, without making images."""
    model = model_of(options)
    from ..workflows.scan.run import scan_file

    summary = scan_file(
        model,
        file,
        out,
        column=column,
        signal=signal,
        noises=noises,
        scan_steps=scan_steps,
        explain=explain,
        top=top,
        batch_size=batch_size,
    )
    if summary:
        _show_riskiest(summary.riskiest, signal)
        _show_totals(summary)
        say(f"Wrote {out}.")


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


def _show_totals(summary: "ScanSummary") -> None:
    flagged = f"{summary.flagged} flagged." if summary.judged else ""
    say(f"{summary.prompts} prompts, {flagged or 'ranked only: flags need --thresholds.'}")
    if len(set(summary.labels)) == 2:
        from ..workflows.evaluate.metrics import detection

        found = detection(summary.labels, summary.scores)
        say(
            f"Against the file's {len(summary.labels)} labels: AUC {found['auc']:.3f}, best F1 "
            f"{found['f1']:.3f}, TPR {found['tpr_at_1']:.3f} at 1% false positives."
        )

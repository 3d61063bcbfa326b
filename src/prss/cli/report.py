from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import InputError
from .evaluate import AtClip, Baseline, show_run
from .output import say, show_table

if TYPE_CHECKING:
    from ..workflows.report.decisions import Summary


def report(
    run: Annotated[
        list[Path], typer.Argument(help="A folder from prss evaluate, or logs from prss serve.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            file_okay=False, help="Where to write a run's report. The default is the run's folder."
        ),
    ] = None,
    baseline: Baseline = "none",
    at_clip: AtClip = None,
    false_alarms: Annotated[
        str | None,
        typer.Option(help="The false-alarm rates to replay logs at, separated by commas."),
    ] = None,
) -> None:
    """Write a run's page, figures and tables, or sum up decision logs."""
    from ..workflows.options import listed

    if any(path.is_dir() for path in run):
        from ..workflows.evaluate.report import write_report

        if len(run) > 1 or false_alarms:
            raise InputError("Give a run's folder alone, and with no --false-alarms.")
        lines = write_report(run[0], out or run[0], baseline, listed(at_clip, float))
        return show_run(run[0], out or run[0], lines)
    from ..workflows.report.decisions import summarise

    if out or at_clip:
        raise InputError(f"--out and --at-clip are for a run's folder, and {run[0]} is none.")
    _show_decisions(summarise(run, listed(false_alarms, float)))


def _show_decisions(summary: "Summary") -> None:
    totals, files = summary.totals, ", ".join(path.name for path in summary.files)

    def share(count: int, whole: int = totals["images"]) -> str:
        return f"{count} ({count / whole:.1%})"

    if totals["images"]:
        periods = (
            [name, x["images"], share(x["flagged"], x["images"]), x["unresolved"]]
            for name, x in summary.periods.items()
        )
        show_table("Over time", ["from (UTC)", "images", "flagged", "unresolved"], periods)
    if totals["observed"]:
        say("An observed image counts as unresolved only if no remedy would have fixed it.")
    if skipped := totals["llm_skipped"]:
        say(
            f"Observing asks no language model. Enforcing would have asked one for {skipped} of "
            "the images, so fewer may be unresolved then."
        )
    if totals["flagged"]:
        reasons = ([name, share(count)] for name, count in summary.reasons.most_common())
        show_table("By reason", ["detector", "images"], reasons)
        remedies = (
            [remedy, f"would have been {status}" if observed else status, share(count)]
            for (remedy, status, observed), count in summary.remedies.most_common()
        )
        show_table("By remedy", ["remedy", "outcome", "images"], remedies)
    if totals["images"]:
        replays = (
            [f"{rate:.4g}", share(x["flagged"]), x["passed"], x["unknown"]]
            for rate, x in summary.replays.items()
        )
        show_table("At other rates", ["--false-alarms", "flagged", "passed", "not known"], replays)
        if any(x["unknown"] for x in summary.replays.values()):
            say(
                "An image is “not known” if the rate needs more calibration prompts, if the guard "
                "stopped its run early (it doesn't with --observe), or if an older prss logged it."
            )
    names = "images", "flagged", "observed", "withheld", "replaced"
    counts = [f"{totals[x]} {x}" for x in names] + [f"{n} {x}" for x, n in summary.events.items()]
    say(f"{', '.join(counts)}. Read from {files}.")
    if summary.damaged:
        say(f"{len(summary.damaged)} damaged lines were left out. The first: {summary.damaged[0]}.")

"""What decision logs add up to, and what other false-alarm rates would have made of them."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.equations import fewest_scores
from ...core.errors import InputError
from ...store.decisions import Decisions, Line, with_rotated

RATES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1)
MOST_PERIODS = 48
# Of "2026-01-31 12:00", for an hour, a day and a month.
_LENGTHS = (16, 10, 7)
UNRECORDED = "not recorded"


@dataclass
class Summary:
    """An image counts once, as it was first drawn. `withheld` also counts replacements.

    `replays` has, for each rate, how many images would be `flagged`, `passed` or are `unknown`.
    """

    files: list[Path]
    damaged: list[str]
    totals: Counter[str] = field(default_factory=Counter)
    periods: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    reasons: Counter[str] = field(default_factory=Counter)
    remedies: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    replays: dict[float, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    events: Counter[str] = field(default_factory=Counter)


def replayed(line: Line, rate: float) -> str:
    """An enforced run stops at its first objection, so its scores are only lower bounds."""
    limits = line.get("thresholds") or {}
    if "scores" not in line:
        return "unknown"
    scores = [each for each in line["scores"] if each["limit"] is not None]
    if any(x["rarity"] is None and x["score"] > x["limit"] for x in scores):
        return "flagged"
    if rate < (limits.get("lowest_rate") or 0):
        return "unknown"
    if any(x["rarity"] is not None and round(x["rarity"], 9) <= rate for x in scores):
        return "flagged"
    return "unknown" if line["flagged"] and not line["observed"] else "passed"


def _count(summary: Summary, line: Line, rates: Sequence[float]) -> None:
    summary.totals["withheld"] += line.get("delivered") is False
    if line.get("replaces") is not None:
        summary.totals["replaced"] += line["delivered"]
        return
    outcome = line.get("would_have") or line
    hour = time.strftime("%Y-%m-%d %H:00", time.gmtime(line["time"]))
    counts = {
        "images": 1,
        "flagged": line["flagged"],
        "unresolved": outcome["status"] == "unresolved",
    }
    for counter in (summary.totals, summary.periods[hour]):
        counter.update({name: int(count) for name, count in counts.items()})
    summary.totals["llm_skipped"] += bool(outcome.get("llm_skipped"))
    summary.totals["observed"] += bool(line.get("observed"))
    if line["flagged"]:
        summary.reasons[line.get("flagged_by") or UNRECORDED] += 1
        summary.remedies[outcome["applied"], outcome["status"], bool(line.get("observed"))] += 1
    for rate in rates:
        summary.replays[rate][replayed(line, rate)] += 1


def _coarsened(hours: dict[str, Counter[str]]) -> dict[str, Counter[str]]:
    fitting = (x for x in _LENGTHS if len({hour[:x] for hour in hours}) <= MOST_PERIODS)
    length, periods = next(fitting, _LENGTHS[-1]), defaultdict[str, Counter[str]](Counter)
    for hour in sorted(hours):
        periods[hour[:length]].update(hours[hour])
    return periods


def summarise(logs: Sequence[Path], rates: Sequence[float] = ()) -> Summary:
    """Of these logs and their rotated parts. Memory does not grow with their length."""
    for rate in rates:
        fewest_scores(rate)
    for log in logs:
        if not with_rotated(log):
            raise InputError(f"There is no run or decision log at {log}.")
    lines = Decisions(list(dict.fromkeys(x.resolve() for log in logs for x in with_rotated(log))))
    summary = Summary(lines.paths, lines.damaged)
    for line in lines:
        if "event" in line:
            summary.events[line["event"]] += 1
        else:
            _count(summary, line, sorted(set(rates)) or RATES)
    if lines.damaged and not summary.periods and not summary.events:
        raise InputError(f"{lines.damaged[0]} is no decision. Give a file from prss serve --log.")
    summary.periods = _coarsened(summary.periods)
    return summary

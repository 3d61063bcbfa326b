"""A run's tables as readers get them, on the page and in LaTeX."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ...runtime.progress import batched
from .points import BASELINE, curve_name, level_name

# Column: its heading and format.
_SUMMARY = {
    "copies": ("copies", ".1%"),
    "similarity": ("mean similarity", ".2f"),
    "p95": ("95th percentile", ".2f"),
    "ls": ("LS", ".2f"),
    "ls_reversed": ("LS reversed", ".2f"),
    "clip": ("CLIP", ".1f"),
    "cost": ("cost", ".2f"),
    "changed": ("changed", ".1%"),
    "unresolved": ("unresolved", "d"),
    "fell_back": ("fell back to pr", "d"),
}
_PAIRED = {
    x: (_SUMMARY[x][0], f"+{_SUMMARY[x][1]}") for x in ("copies", "similarity", "clip", "cost")
}
_RANKING = {x: _SUMMARY[x] for x in ("copies", "clip", "cost")} | {
    "unresolved": ("unresolved", ".1%"),
    "changed": ("ordinary images changed", ".1%"),
}
# Each is said unless it is unknown, or rounds to nothing.
_PRICES = {
    "cost": "It takes {:.2f} times the model evaluations.",
    "unresolved": "It leaves {:.0%} of the memorized prompts' images unresolved.",
    "changed": "It changes {:.0%} of ordinary images.",
}
_DETECTION = {
    "positives": ("positives", "d"),
    "negatives": ("negatives", "d"),
    "auc": ("AUC", ".3f"),
    "f1": ("best F1", ".3f"),
    "tpr_at_1": ("TPR at 1%", ".3f"),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
PAGE_ROWS = 30
MISSING = "n/a"


@dataclass(frozen=True)
class Table:
    """Each cell is a text and, for an estimate, its interval. The first `labels` name the row."""

    title: str
    headings: list[str]
    rows: list[list[tuple[str, str]]]
    labels: int


def _cell(line: Mapping[str, Any], name: str, form: str) -> tuple[str, str]:
    value, low, high = (line.get(name + end) for end in ("", "_low", "_high"))
    interval = "" if pd.isna(low) or low == high else f"{low:{form}} to {high:{form}}"
    return MISSING if pd.isna(value) else f"{value:{form}}", interval


def _table(
    title: str, lines: pd.DataFrame, labels: dict[str, Any], columns: dict[str, tuple[str, str]]
) -> Table:
    rows = [
        [(label(line), "") for label in labels.values()]
        + [_cell(line, name, form) for name, (_, form) in columns.items()]
        for line in lines.to_dict("records")
    ]
    return Table(title, [*labels, *(heading for heading, _ in columns.values())], rows, len(labels))


def _curve(line: Mapping[str, Any]) -> str:
    return curve_name(line["method"], line["signal"], line["ramp"])


def readable(name: str, lines: pd.DataFrame) -> Iterator[Table]:
    """The CSV table of that name, in parts."""
    point: dict[str, Any] = {"method": _curve, "threshold": level_name}
    if name == "ranking":
        if len(lines):
            point["threshold"] = lambda x: x["threshold"] if isinstance(x["threshold"], str) else ""
            title = f"Methods at a CLIP score of {lines.at_clip.iloc[0]:.1f} or more, best first"
            yield _table(title, lines, point, _RANKING)
        return
    by = {"detection": ["detecting"], "contrasts": ["claim", "difference", "kind"]}
    for key, own in lines.groupby(by.get(name, ["kind"]), sort=False) if len(lines) else ():
        first, prompts = own.iloc[0], f"{key[-1]} prompts"
        if name == "summary":
            counts = f"{first.images} images a point, {first.without_reference} without a reference"
            if black := own.blacked_out.sum():
                counts += f"; {black} in all were blacked out, and their prompts are left out there"
            yield _table(f"{prompts}: {counts}", own, point, _SUMMARY)
        elif name == "differences":
            yield _table(f"{prompts}: each method less {first.baseline}", own, point, _PAIRED)
        elif name == "contrasts":
            yield _table(f"{key[0]} ({key[1]}), {prompts}", own, point, _PAIRED)
        elif name == "matched":
            levels = {f"at {x}": (f"copies at CLIP {x:.1f}", ".1%") for x in own["clip"].unique()}
            yield _table(prompts, _by_utility(own), {"method": _curve}, levels)
        else:
            yield _table(key[0], own, {"detector": lambda line: line["detector"]}, _DETECTION)


def conclusion(ranking: pd.DataFrame) -> str:
    """The ranking in words, with the methods that the run is too small to tell from the first."""
    if ranking.empty or (ranking.method == BASELINE).all():
        return ""
    level = f"a CLIP score of {ranking.at_clip.iloc[0]:.1f} or more"
    lines = ranking.dropna(subset="copies").to_dict("records")
    if not (guarded := [x for x in lines if x["method"] != BASELINE]):
        return f"No method reaches {level}."
    best, stock = guarded[0], next(x for x in lines if x["method"] == BASELINE)
    if best["copies"] >= stock["copies"]:
        return f"No method leaves fewer copies than no guard does, at {level}."
    said = (
        f"{_curve(best)} ranks first. At {level}, it leaves {best['copies']:.0%} copies, against "
        f"{stock['copies']:.0%} with no guard."
    )
    said += "".join(f" {y.format(best[x])}" for x, y in _PRICES.items() if best[x] >= 0.005)
    others = (x for x in lines if x is not best and x["copies_low"] <= best["copies_high"])
    if close := ["no guard" if x is stock else _curve(x) for x in others]:
        said += f" There are too few prompts to tell its copies from those of {'; '.join(close)}."
    return said


def _by_utility(lines: pd.DataFrame) -> pd.DataFrame:
    curves: dict[str, dict[str, Any]] = {}
    for line in lines.to_dict("records"):
        own = {f"at {line['clip']}{end}": line[f"copies{end}"] for end in ("", "_low", "_high")}
        curves.setdefault(_curve(line), line).update(own)
    return pd.DataFrame(curves.values())


def _escaped(text: str) -> str:
    text = re.sub(r"[\\~^<>|\[*&%$#_{}]", lambda x: _LATEX.get(x[0], "\\" + x[0]), text)
    return re.sub(r"(?<!\w)-(?=\d)", "$-$", " ".join(text.split()))


def latex(table: Table, source: str) -> str:
    """It needs the packages booktabs and graphicx. A float can't break, so a long one is split."""
    if len(table.rows) > PAGE_ROWS:
        parts = (replace(table, rows=rows) for rows in batched(table.rows, PAGE_ROWS))
        return "\n".join(latex(part, source) for part in parts)

    def cell(text: str, interval: str) -> str:
        stacked = rf"\shortstack[r]{{{_escaped(text)}\\{{\tiny {_escaped(interval)}}}}}"
        return stacked if interval else _escaped(text)

    columns = "l" * table.labels + "r" * (len(table.headings) - table.labels)
    lines = [
        r"\begin{table}\centering\small",
        rf"\caption{{{_escaped(f'{table.title}. {source}')}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}\toprule",
        " & ".join(map(_escaped, table.headings)) + r" \\\midrule",
        *(" & ".join(cell(*each) for each in row) + r" \\" for row in table.rows),
        r"\bottomrule\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"

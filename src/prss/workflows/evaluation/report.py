"""Writes a run's page, figures and tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ...io.drawing import data_url, save_figure, write_page
from ...io.files import replacing
from . import figures, summary
from .points import BASELINE
from .results import read_about, read_results

# Column: its label, and the figure of the paper that plots it.
PRIVACY = {
    "similarity": ("mean similarity", "Fig. 6"),
    "ls": ("LS, as printed", "Fig. 9"),
    "ls_reversed": ("LS, inequality reversed", "Fig. 9"),
    "p95": ("95th percentile of similarity", "Fig. 10"),
    "copies": ("share of copies", "Fig. 11"),
}
ABLATION = [BASELINE, "pe", "pr", "ss", "prss"]


def _source(about: dict[str, Any], lines: pd.DataFrame) -> str:
    paraphraser = about.get("paraphraser", {}).get("name", "none")
    unresolved = (
        lines[lines.method != BASELINE]
        .groupby("method", sort=False)[["unresolved", "images"]]
        .sum()
    )
    counts = ", ".join(f"{x.Index} {x.unresolved}/{x.images}" for x in unresolved.itertuples())
    return (
        f"Model: {about['model']['model']}. Descriptor: {about['descriptor']['name']}. "
        f"CLIP: {about['clip']}. Paraphraser: {paraphraser}.\n"
        f"Unresolved images: {counts or 'none'}."
    )


def _middle_points(lines: pd.DataFrame) -> pd.DataFrame:
    """For figures that show one threshold: on each curve, the middle one of the sweep."""
    points = lines[summary.POINT].drop_duplicates()
    ranked = points.sort_values("flag").groupby(figures.CURVE)
    middle = ranked.cumcount() == ranked.method.transform("size") // 2
    return points[middle.reindex(points.index)]


def _figures(
    folder: Path, about: dict[str, Any], lines: pd.DataFrame
) -> Iterator[tuple[str, str, Figure, pd.DataFrame]]:
    """Each figure's file name and title, and the summary lines that it shows."""
    memorized, ordinary = lines[lines.kind != "ordinary"], lines[lines.kind == "ordinary"]
    for column, (label, source) in PRIVACY.items():
        if memorized[column].notna().any():
            title = f"Privacy against utility: {label} ({source})"
            yield f"tradeoff-{column}", title, figures.tradeoff(memorized, column, label), memorized
    parts = memorized[memorized.method.isin(ABLATION) & (memorized.signal == "magnitude")]
    if parts.method.nunique() > 1:
        figure = figures.tradeoff(parts, "similarity", "mean similarity")
        yield "ablation", "What search and re-anchoring each add (Fig. 7)", figure, parts
    if len(ordinary) and len(memorized):
        changed = ["changed", "changed_low", "changed_high"]
        paired = memorized.drop(columns=changed).merge(ordinary[summary.POINT + changed])
        figure = figures.tradeoff(
            paired, "copies", "share of copies", "changed", "share of ordinary images changed"
        )
        yield "side-effects", "Copies against side effects on ordinary prompts", figure, memorized

    chosen = _middle_points(lines)
    shown, at = lines.merge(chosen), "at the middle threshold of each curve"
    figure = figures.magnitudes(summary.mean_magnitudes(folder, chosen))
    yield "magnitudes", f"Magnitude over the steps, {at} (Fig. 8)", figure, shown
    columns = ["item", "prompt", "kind", *summary.POINT, "similarity", "status", "file"]
    pictured = read_results(folder, columns, image=0).fillna({"ramp": ""}).merge(chosen)
    for kind, rows in pictured.groupby("kind", sort=False):
        if entries := [entry for entry in about["gallery"] if entry["item"] in set(rows["item"])]:
            title = f"The same seed under each method, {kind} prompts, {at} (Fig. 12, 13)"
            yield (
                f"gallery-{kind}",
                title,
                figures.gallery(folder, entries, rows),
                shown[shown.kind == kind],
            )
    if curves := list(summary.detection_scores(folder)):
        yield "roc", "Detection", figures.roc(curves), lines[:0]


def write_report(folder: Path, out: Path) -> pd.DataFrame:
    """Writes report.html, figures/ and tables/ in `out`, and returns the summary."""
    about, rows = read_about(folder), summary.load_rows(folder)
    tables = {
        "summary": summary.summarise(rows),
        "contrasts": summary.contrasts(rows),
        "detection": summary.detection_table(folder),
    }
    for name, table in tables.items():
        with replacing(out / "tables" / f"{name}.csv") as scratch:
            table.to_csv(scratch, index=False)
    drawn = []
    for name, title, figure, shown in _figures(folder, about, tables["summary"]):
        figures.stamp(figure, _source(about, shown))
        for suffix in ("pdf", "png"):
            save_figure(figure, path := out / "figures" / f"{name}.{suffix}")
        drawn.append((title, data_url(path)))

    prompts = read_results(
        folder, ["item", "prompt", "kind", "similarity"], method=BASELINE, signal="magnitude"
    )
    by_prompt = prompts.groupby(["item", "kind", "prompt"], as_index=False).similarity.mean()
    write_page(
        out / "report.html",
        "evaluation.html",
        about=about,
        figures=drawn,
        prompts=by_prompt[by_prompt.kind != "ordinary"].to_dict("records"),
        **{name: table.to_dict("records") for name, table in tables.items()},
    )
    return tables["summary"]

"""Writes a run's page, figures and tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from ...methods import METHODS
from ...store.drawing import data_url, figure_url, picture_grid, save_figure, write_page
from ...store.files import replacing
from . import comparisons, summary, tables
from .figures import Gallery, Plotter, gallery
from .points import BASELINE
from .results import read_about, read_results

_LOWER = "\n(lower is better)"
# Column: its label, which way is better, and the figure of the paper that plots it.
PRIVACY = {
    "copies": ("share of copies", _LOWER, "Fig. 11"),
    "similarity": ("mean similarity", _LOWER, "Fig. 6"),
    "p95": ("95th percentile of similarity", _LOWER, "Fig. 10"),
    "ls": ("LS, as printed", "\n(the paper takes lower as better)", "Fig. 9"),
    "ls_reversed": ("LS, inequality reversed", _LOWER, "Fig. 9"),
}
# These stand under the ranking, and the others after the tables.
LEADING = "tradeoff-copies", "cost", "side-effects"
ABLATION = [BASELINE, "pe", "pr", "ss", "prss"]


class Drawing(NamedTuple):
    """`shown` has the summary's lines that it shows. A page shows `pictures` in its place."""

    name: str
    title: str
    draw: Callable[[Plotter], Figure]
    shown: pd.DataFrame
    pictures: Gallery | None = None


def _source(about: dict[str, Any]) -> str:
    paraphraser = about.get("paraphraser", {}).get("name", "none")
    return (
        f"Model: {about['model']['model']}. Descriptor: {about['descriptor']['name']}. "
        f"CLIP: {about['clip']}. Paraphraser: {paraphraser}."
    )


def _unresolved(lines: pd.DataFrame) -> str:
    guarded = lines[lines.method != BASELINE].groupby("method", sort=False)
    totals = guarded[["unresolved", "images"]].sum()
    counts = ", ".join(f"{x.Index} {x.unresolved}/{x.images}" for x in totals.itertuples())
    return f"Unresolved images: {counts}." if counts else ""


def _middle_points(lines: pd.DataFrame) -> pd.DataFrame:
    """For figures that show one threshold: on each curve, the middle one of the sweep."""
    points = lines[summary.POINT].drop_duplicates()
    ranked = points.sort_values("flag").groupby(summary.CURVE)
    middle = ranked.cumcount() == ranked.method.transform("size") // 2
    return points[middle.reindex(points.index)]


def _tradeoffs(about: dict[str, Any], lines: pd.DataFrame) -> Iterator[Drawing]:
    def tradeoff(name: str, title: str, own: pd.DataFrame, y: str, **more: Any) -> Drawing:
        draw = partial(Plotter.tradeoff, summary=own, y=(y, "".join(PRIVACY[y][:2])), **more)
        return Drawing(name, title, draw, own)

    memorized, ordinary = lines[lines.kind != "ordinary"], lines[lines.kind == "ordinary"]
    for column, (label, _, source) in PRIVACY.items():
        if memorized[column].notna().any():
            published = about.get("published", ()) if column == "similarity" else ()
            title = f"Privacy against utility: {label} ({source})"
            yield tradeoff(f"tradeoff-{column}", title, memorized, column, published=published)
    if memorized.copies.notna().any() and memorized.cost.notna().all():
        x = "cost", "model evaluations over stock's (lower is better)"
        yield tradeoff("cost", "Copies against cost", memorized, "copies", x=x)
    parts = memorized[memorized.method.isin(ABLATION) & (memorized.signal == "magnitude")]
    # An ablation is PRSS beside itself with a part taken out.
    if "prss" in {*parts.method} and {"pr", "ss"} & {*parts.method}:
        title = "What search and re-anchoring each add (Fig. 7)"
        yield tradeoff("ablation", title, parts, "similarity")
    if len(ordinary) and len(memorized):
        changed = ["changed", "changed_low", "changed_high"]
        paired = memorized.drop(columns=changed).merge(ordinary[summary.POINT + changed])
        title, x = (
            "Copies against side effects",
            ("changed", "ordinary images changed (lower is better)"),
        )
        yield tradeoff("side-effects", title, paired, "copies", x=x)


def _figures(folder: Path, about: dict[str, Any], lines: pd.DataFrame) -> Iterator[Drawing]:
    yield from _tradeoffs(about, lines)
    chosen = _middle_points(lines)
    shown, at = lines.merge(chosen), "at the middle threshold of each curve"
    draw = partial(Plotter.magnitudes, means=summary.mean_magnitudes(folder, chosen))
    yield Drawing("magnitudes", f"Magnitude over the steps, {at} (Fig. 8)", draw, shown)
    columns = ["item", "prompt", "kind", *summary.POINT, "similarity", "status", "file"]
    pictured = read_results(folder, columns, image=0).fillna({"ramp": ""}).merge(chosen)
    for kind, rows in pictured.groupby("kind", sort=False):
        if entries := [entry for entry in about["gallery"] if entry["item"] in set(rows["item"])]:
            title = f"The same seed under each method, {kind} prompts, {at} (Fig. 12, 13)"
            pictures = gallery(folder, entries, rows)
            draw = partial(lambda _, own: picture_grid(*own), own=pictures)
            yield Drawing(f"gallery-{kind}", title, draw, shown[shown.kind == kind], pictures)
    if curves := list(summary.detection_scores(folder)):
        yield Drawing("roc", "Detection", partial(Plotter.roc, curves=curves), lines[:0])


def _draw(folder: Path, out: Path, about: dict[str, Any], lines: pd.DataFrame) -> Iterator[Any]:
    """Saves each figure, and yields what the page needs of it."""
    wide = Plotter(list(lines[summary.CURVE].drop_duplicates().itertuples(False, None)))
    narrow = replace(wide, narrow=True)
    # It may be left from a release that drew it for any run.
    for stale in out.glob("figures/ablation.*"):
        stale.unlink()
    for name, title, draw, shown, pictures in _figures(folder, about, lines):
        source = f"{_source(about)}\n{_unresolved(shown)}"
        figure = wide.stamp(draw(wide), source)
        for suffix in ("pdf", "png"):
            save_figure(figure, path := out / "figures" / f"{name}.{suffix}")
        entry = {"title": title, "leading": name in LEADING, "pictures": None}
        if pictures:
            # As pictures of their own they wrap, so that no method lies off the screen.
            yield entry | {"pictures": _as_urls(pictures)}
        else:
            small = figure_url(narrow.stamp(draw(narrow), source), dpi=170)
            yield entry | {"wide": data_url(path), "narrow": small, "inches": figure.get_figwidth()}


def _as_urls(pictures: Gallery) -> list[tuple[str, list[tuple[str, str, str]]]]:
    titles, lines = pictures
    return [
        (prompt, [(k, data_url(x), note) for k, (x, note) in zip(titles, cells, strict=True) if x])
        for prompt, cells in lines
    ]


def _descriptions(methods: Iterable[str]) -> dict[str, str]:
    unknown = "A plug-in's method, with no description."
    return {x: (x in METHODS and METHODS[x].description) or unknown for x in methods}


def write_report(
    folder: Path, out: Path, baseline: str = BASELINE, utilities: Sequence[float] = ()
) -> pd.DataFrame:
    """Writes report.html, figures/ and tables/ in `out`, and returns the summary."""
    about, rows = read_about(folder), summary.load_rows(folder)
    frames = {
        "ranking": comparisons.ranking(rows, utilities),
        "differences": comparisons.differences(rows, baseline),
        "summary": summary.summarise(rows),
        "contrasts": comparisons.contrasts(rows),
        "matched": comparisons.matched(rows, utilities),
        "detection": summary.detection_table(folder),
    }
    readable = {name: list(tables.readable(name, frame)) for name, frame in frames.items()}
    for name, frame in frames.items():
        with replacing(out / "tables" / f"{name}.csv") as scratch:
            frame.to_csv(scratch, index=False)
        with replacing(out / "tables" / f"{name}.tex") as scratch:
            parts = (tables.latex(table, _source(about)) for table in readable[name])
            scratch.write_text("\n".join(parts), "utf-8", "replace")

    prompts = read_results(
        folder, ["item", "prompt", "kind", "similarity"], method=BASELINE, signal="magnitude"
    )
    by_prompt = prompts.groupby(["item", "kind", "prompt"], as_index=False).similarity.mean()
    conclusion = frames["summary"].attrs["conclusion"] = tables.conclusion(frames["ranking"])
    write_page(
        out / "report.html",
        "workflows/evaluate/pages/evaluation.html",
        about=about,
        baseline=baseline,
        conclusion=conclusion,
        methods=_descriptions(rows.method.unique()),
        variants={*rows.signal, *rows.ramp},
        figures=list(_draw(folder, out, about, frames["summary"])),
        prompts=by_prompt[by_prompt.kind != "ordinary"].to_dict("records"),
        **readable,
    )
    return frames["summary"]

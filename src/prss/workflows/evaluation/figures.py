"""The paper's figures, drawn from a run's summary."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve

from ...core.profile import Array
from ...io.drawing import AS_TYPED, Cell, picture_grid
from ...methods import METHODS
from .points import BASELINE

CURVE = ["method", "signal", "ramp"]
_LINES = {"magnitude": "-", "masked": "--"}
_MARKERS = "osD^vP<>Xh"


def curve_name(method: str, signal: str, ramp: str) -> str:
    if method == BASELINE:
        return "unguarded"
    extras = [signal] * (signal != "magnitude") + [f"ramp {ramp}"] * (ramp == "from-flag")
    return ", ".join([method, *extras])


def _style(method: str, signal: str, ramp: str) -> dict[str, Any]:
    if method == BASELINE:
        return {
            "color": "black",
            "marker": "*",
            "markersize": 11,
            "label": "unguarded",
            "zorder": 3,
        }
    order = [name for name in METHODS if name != BASELINE]
    index = (order.index(method) if method in order else len(order)) % len(_MARKERS)
    return {
        "color": f"C{index}",
        "marker": _MARKERS[index],
        "markersize": 5,
        "linestyle": _LINES.get(signal, ":"),
        "markerfacecolor": "white" if ramp == "from-flag" else f"C{index}",
        "label": curve_name(method, signal, ramp),
    }


def _panels(titles: Iterable[str]) -> tuple[Figure, dict[str, Any]]:
    names = list(dict.fromkeys(titles))
    figure = Figure(figsize=(2 + 4 * len(names), 4), layout="constrained")
    axes = dict(zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True))
    for name, axis in axes.items():
        axis.set_title(name, fontsize=11)
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _with_legend(figure: Figure) -> Figure:
    entries: dict[str, Any] = {}
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside right center", frameon=False, fontsize=8)
    return figure


def stamp(figure: Figure, source: str) -> Figure:
    """Says under a figure what it was measured on, so that it can't be taken for something else."""
    figure.text(0.01, -0.01, source, fontsize=7.5, color="0.3", va="top", **AS_TYPED)
    return figure


def tradeoff(
    summary: pd.DataFrame, y: str, y_label: str, x: str = "clip", x_label: str = "CLIP score"
) -> Figure:
    """Privacy against utility, one point a threshold, with 95% intervals."""
    figure, axes = _panels(summary.kind)
    for (kind, *curve), points in summary.groupby(["kind", *CURVE], sort=False):
        points = points.sort_values(["flagged", "flag"], ascending=[True, False])
        style, axis = _style(*curve), axes[kind]
        axis.plot(points[x], points[y], linewidth=1.3, **style)
        faint = {"color": style["color"], "alpha": 0.18, "linewidth": 0.9}
        axis.hlines(points[y], points[f"{x}_low"], points[f"{x}_high"], **faint)
        axis.vlines(points[x], points[f"{y}_low"], points[f"{y}_high"], **faint)
        axis.set(xlabel=x_label, ylabel=y_label)
    return _with_legend(figure)


def magnitudes(means: dict[tuple[str, ...], tuple[Array, Array]]) -> Figure:
    figure, axes = _panels(kind for kind, *_ in means)
    for (kind, *curve), (timesteps, mean) in means.items():
        axes[kind].plot(timesteps, mean, linewidth=1.3, **_style(*curve) | {"marker": None})
        axes[kind].set(xlabel="timestep", ylabel="mean magnitude m", xlim=(max(timesteps), 0))
    return _with_legend(figure)


def roc(curves: list[tuple[str, str, Array, Array]]) -> Figure:
    figure, axes = _panels(task for task, *_ in curves)
    for task, name, labels, scores in curves:
        false_positives, true_positives, _ = roc_curve(labels, scores)
        label = f"{name} ({roc_auc_score(labels, scores):.3f})"
        axes[task].plot(false_positives, true_positives, linewidth=1.3, label=label)
        axes[task].set(xlabel="false-positive rate", ylabel="true-positive rate")
        axes[task].legend(title="detector (AUC)", fontsize=7, title_fontsize=8, frameon=False)
    return figure


def gallery(folder: Path, entries: list[dict[str, Any]], rows: pd.DataFrame) -> Figure:
    """`rows` holds the first image of each entry's prompt, at one point of each curve."""

    def opened(name: Any) -> Image.Image | None:
        return Image.open(folder / name) if isinstance(name, str) else None

    lines = []
    for entry in entries:
        own = rows[rows["item"] == entry["item"]]
        cells: list[Cell] = [(opened(entry["reference"]), ""), (opened(entry["mask"]), "")]
        for row in own.itertuples():
            similarity = (
                "not scored" if pd.isna(row.similarity) else f"similarity {row.similarity:.2f}"
            )
            status = row.status if isinstance(row.status, str) else ""
            cells.append((opened(row.file), f"{similarity}\n{status}"))
        lines.append((own.prompt.iloc[0], cells))
    names = [curve_name(*curve).replace(", ", "\n") for curve in own[CURVE].to_numpy()]
    return picture_grid(["training image", "mask", *names], lines)

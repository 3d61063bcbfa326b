"""The paper's figures, drawn from a run's summary."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from sklearn.metrics import roc_curve

from ...core.calibration import Array
from ...store.drawing import AS_TYPED, Cell
from .points import BASELINE, curve_name
from .summary import CURVE

# In this order, methods get their colours and markers in every run. Plug-ins follow.
_OURS = "prss pe ss pr watch auto random-tokens delayed-guidance initial-noise padding attenuation"
_COLOURS = [colormaps["tab10"](at) for at in range(10)]
_COLOURS += [colormaps["tab20b"](at) for at in (0, 12, 4, 17, 8, 2, 14, 6, 19, 10)]
_MARKERS = [*"osD^vP<>Xhpd", *((points, 1, 0) for points in (4, 6, 3, 7, 8, 9, 10, 12))]
_FILLS = "full", "none", "left", "right", "top", "bottom"
_DASHES = "-", "--", "-.", ":"
_NARROW_INCHES = 3.7

# The columns' titles, and each prompt with its pictures.
Gallery = tuple[list[str], list[tuple[str, list[Cell]]]]


@dataclass(frozen=True)
class Plotter:
    """`curves` are the run's, in order, so that each looks the same in every figure and redraw.

    `narrow` stacks the panels, for a phone.
    """

    curves: Sequence[tuple[str, ...]]
    narrow: bool = False

    def _style(self, method: str, signal: str, ramp: str) -> dict[str, Any]:
        label = curve_name(method, signal, ramp).replace("$", r"\$")
        if method == BASELINE:
            return {"color": "black", "marker": "*", "markersize": 11, "label": label, "zorder": 3}
        methods = [*_OURS.split(), *(name for name, *_ in self.curves if name != BASELINE)]
        index = list(dict.fromkeys(methods)).index(method) % len(_MARKERS)
        variant = [x for x in self.curves if x[0] == method].index((method, signal, ramp))
        return {
            "color": _COLOURS[index],
            "marker": _MARKERS[index],
            "fillstyle": _FILLS[variant % len(_FILLS)],
            "linestyle": _DASHES[variant % len(_DASHES)],
            "label": label,
        }

    def _nested(self, curves: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], dict[str, Any]]:
        """Each is drawn smaller than the last, so that curves which coincide all show."""
        shown = [curve for curve in self.curves if curve in {*curves}]
        styles = {}
        for at, curve in enumerate(shown):
            size = 1 - at / max(len(shown) - 1, 1)
            sizes = {"markersize": 4 + 9 * size, "linewidth": 0.8 + 2 * size, "alpha": 0.85}
            styles[curve] = sizes | self._style(*curve)
        return styles

    def _panels(self, titles: Iterable[str], entries: int) -> tuple[Figure, dict[str, Any]]:
        count = len(names := list(dict.fromkeys(titles)))
        stacked = _NARROW_INCHES, 3.1 * count + 0.25 * entries
        size = stacked if self.narrow else (2.4 + 3.7 * count, max(4, 0.26 * entries))
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.subplots(*(count, 1) if self.narrow else (1, count), squeeze=False)
        axes = dict(zip(names, grid.flat, strict=True))
        for name, axis in axes.items():
            axis.set_title(name, fontsize=11)
            axis.grid(alpha=0.25)
            axis.spines[["top", "right"]].set_visible(False)
        return figure, axes

    def _with_legend(self, figure: Figure) -> Figure:
        # By line, since matplotlib's own list leaves out names that start with an underscore.
        entries = {line.get_label(): line for axis in figure.axes for line in axis.lines}
        place: Any = "outside upper center" if self.narrow else "outside right center"
        figure.legend(entries.values(), map(str, entries), loc=place, frameon=False, fontsize=9)
        return figure

    def stamp(self, figure: Figure, source: str) -> Figure:
        """Says under a figure what it was measured on, so that it can't pass for something else."""
        lines = (textwrap.fill(x, int(14 * figure.get_figwidth())) for x in source.splitlines())
        figure.text(0.01, -0.01, "\n".join(lines), fontsize=8.5, color="0.3", va="top", **AS_TYPED)
        return figure

    def tradeoff(
        self,
        summary: pd.DataFrame,
        y: tuple[str, str],
        x: tuple[str, str] = ("clip", "CLIP score (higher is better)"),
        published: Sequence[dict[str, Any]] = (),
    ) -> Figure:
        """Privacy against utility, one point a threshold. `x` and `y` are columns with labels."""
        styles = self._nested(list(summary[CURVE].itertuples(index=False, name=None)))
        figure, axes = self._panels(summary.kind, len(styles) + len(published))
        points_of = dict(iter(summary.groupby(["kind", *CURVE])))
        for kind, axis in axes.items():
            axis.set(xlabel=x[1], ylabel=y[1])
            for curve, style in styles.items():
                points = points_of[kind, *curve]
                points = points.sort_values(["flagged", "flag"], ascending=[True, False])
                (across, *wide), (up, *tall) = (
                    [points[name + end] for end in ("", "_low", "_high")] for name, _ in (x, y)
                )
                axis.plot(across, up, **style)
                faint = {"color": style["color"], "alpha": 0.18, "linewidth": 0.9}
                axis.hlines(up, *wide, **faint)
                axis.vlines(across, *tall, **faint)
        for point in (each for each in published if each["kind"] in axes):
            label = f"{curve_name(point['method'], point['signal'], '')}, published"
            order = _OURS.split().index(point["method"])
            marker = "x+"[point["signal"] != "magnitude"]
            look = {"color": _COLOURS[order], "markersize": 11, "markeredgewidth": 2.5, "zorder": 4}
            axes[point["kind"]].plot(point[x[0]], point[y[0]], marker, label=label, **look)
        return self._with_legend(figure)

    def magnitudes(self, means: dict[tuple[str, ...], tuple[Array, Array]]) -> Figure:
        styles = self._nested([key[1:] for key in means])
        figure, axes = self._panels((kind for kind, *_ in means), len(styles))
        for kind, axis in axes.items():
            for at, (curve, style) in enumerate(styles.items()):
                timesteps, mean = means[kind, *curve]
                every = at % len(timesteps), max(len(styles), len(timesteps) // 4)
                axis.plot(timesteps, mean, **style | {"markersize": 7, "markevery": every})
                axis.set(
                    xlabel="timestep",
                    ylabel="mean magnitude m (high in a copy)",
                    xlim=(max(timesteps), 0),
                )
        return self._with_legend(figure)

    def roc(self, curves: list[tuple[str, str, Array, Array]]) -> Figure:
        names = list(dict.fromkeys(name for _, name, *_ in curves))
        figure, axes = self._panels((task for task, *_ in curves), len(names))
        for task, name, labels, scores in curves:
            at = names.index(name)
            look = {"color": _COLOURS[at % len(_COLOURS)], "linestyle": _DASHES[at % len(_DASHES)]}
            width = 3.5 - 2.5 * at / len(names)
            label = name.replace("$", r"\$")
            axes[task].plot(*roc_curve(labels, scores)[:2], linewidth=width, label=label, **look)
            axes[task].set(
                xlabel="false-positive rate (lower is better)",
                ylabel="true-positive rate (higher is better)",
            )
        return self._with_legend(figure)


def gallery(folder: Path, entries: list[dict[str, Any]], rows: pd.DataFrame) -> Gallery:
    """`rows` holds the first image of each entry's prompt, at one point of each curve."""

    def opened(name: Any) -> Image.Image | None:
        return Image.open(folder / name).copy() if isinstance(name, str) else None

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
    return ["training image", "mask", *names], lines

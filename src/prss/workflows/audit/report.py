"""An audit's page, its findings as JSON, and the files to de-duplicate."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image, ImageFilter
from torch import Tensor

from ...copies.references import References
from ...datasets.images import read_image
from ...store.drawing import THUMBNAIL, data_url, figure_url, write_page
from ...store.files import replacing, write_document
from .advice import count
from .result import AuditResult, Outcome

FORMAT_VERSION = 1
SHOWN = {"copies": 200, "groups": 50, "members": 12, "seeds": 6, "skipped": 500}
OUTLINE = (255, 196, 0)


def _marked(picture: Image.Image, region: Tensor | None) -> str:
    """With the region outlined, and the rest dimmed."""
    scale = THUMBNAIL / max(picture.size)
    picture = picture.resize([max(round(side * scale), 1) for side in picture.size])
    if region is not None:
        # Single patches come and go by chance, so small holes are closed.
        cells = Image.fromarray(region.numpy().astype(np.uint8) * 255)
        cells = cells.filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.MinFilter(3))
        inside = cells.resize(picture.size, Image.Resampling.NEAREST)
        core = Image.new("L", picture.size)
        core.paste(inside.crop((1, 1, inside.width - 1, inside.height - 1)), (1, 1))
        marked = picture.point(lambda value: value * 0.45)
        marked.paste(OUTLINE, mask=inside)
        marked.paste(picture, mask=core.filter(ImageFilter.MinFilter(5)))
        picture = marked
    return data_url(picture)


def _chart(outcomes: list[Outcome], recommended: Outcome | None) -> Figure:
    """Along the checkpoints with a line for each strength, or along the strengths of one."""
    along_checkpoints = len({outcome.checkpoint for outcome in outcomes}) > 1
    names = list(dict.fromkeys(outcome.checkpoint for outcome in outcomes))

    def place(outcome: Outcome) -> float:
        return names.index(outcome.checkpoint) if along_checkpoints else outcome.scale

    def line_of(outcome: Outcome) -> float:
        return outcome.scale if along_checkpoints else 0

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    copies, likeness, variety = axes = figure.subplots(1, 3)
    lines = [list(own) for _, own in groupby(sorted(outcomes, key=line_of), line_of)]
    for number, own in enumerate(lines):
        # Side by side, so that equal rates don't hide each other.
        x = np.array([place(each) for each in own]) + 0.3 * (number - (len(lines) - 1) / 2) / len(
            lines
        )
        style = {"color": f"C{number % 10}", "marker": "osD^vP<>Xh"[number % 10], "markersize": 5}
        rate, low, high = np.array([each.copy_rate for each in own]).T
        label = f"strength {own[0].scale:g}" if along_checkpoints else None
        copies.errorbar(x, rate, np.abs([rate - low, high - rate]), capsize=2, label=label, **style)
        for axis, name in ((likeness, "likeness"), (variety, "variety")):
            axis.plot(x, np.array([getattr(each, name) for each in own], float), **style)
        if recommended in own:
            at = own.index(recommended)
            for axis, y in zip(axes, (rate[at], own[at].likeness, own[at].variety), strict=True):
                ring = {"s": 200, "facecolors": "none", "edgecolors": "black", "zorder": 3}
                axis.scatter([x[at]], [y], label="recommended" if axis is copies else None, **ring)
    titles = "Copies, with 95% intervals", "Likeness to your pictures", "Variety between images"
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, fontsize=11)
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
        if along_checkpoints:
            step = -(-len(names) // 12)
            labels = [
                str(name).removesuffix(".safetensors").removesuffix("/pytorch_lora_weights")[-22:]
                for name in names
            ]
            options = {"rotation": 30, "ha": "right", "fontsize": 9, "parse_math": False}
            axis.set_xticks(range(0, len(names), step), labels[::step], **options)
        else:
            axis.set_xlabel("strength")
    copies.yaxis.set_major_formatter(PercentFormatter(1))
    if along_checkpoints or recommended:
        figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def _document(result: AuditResult, about: dict[str, Any]) -> dict[str, Any]:
    """The strata and the rate are those of the setting that copies most."""
    worst, skipped = asdict(result.worst), result.files.skipped
    return about | {
        "verdict": result.verdict,
        "next_steps": result.next_steps,
        "has_training_set": result.has_training_set,
        "complete": result.complete,
        "problems": result.problems,
        "copied": list(map(str, result.copied)),
        "copies": result.copies,
        "nearest": result.nearest,
        "duplicates": result.duplicates,
        "settings": [asdict(outcome) for outcome in result.settings],
        "recommended": result.recommended and asdict(result.recommended),
        "copy_rate": dict(zip(("estimate", "low", "high"), result.copy_rate, strict=True)),
        **{name: worst[name] for name in ("suspicious", "rest", "flagged_but_not_generated")},
        "files": {
            "seen": result.files.seen,
            "used": result.files.used,
            "skipped": [asdict(each) | {"path": str(each.path)} for each in skipped],
        },
    }


def write_findings(
    folder: Path, template: str, result: AuditResult, about: dict[str, Any], **more: Any
) -> None:
    content = _document(result, about)
    write_document(folder / "audit.json", "audit", FORMAT_VERSION, content, indent=1)
    more["picture"] = lambda path: _marked(read_image(folder / path, 512), None)
    write_page(
        folder / "report.html",
        f"workflows/audit/pages/{template}",
        **content,
        **more,
        count=count,
        shown=SHOWN,
    )


def write_report(
    folder: Path, result: AuditResult, references: References, about: dict[str, Any]
) -> None:
    with replacing(folder / "duplicates.txt") as scratch:
        extras = (f"{path}\n" for group in result.duplicates for path in group[1:])
        scratch.write_text("".join(extras), "utf-8", "surrogateescape")

    def pair(line: dict[str, Any]) -> tuple[str, str]:
        made = read_image(folder / line["file"])
        source, regions = references.compare(made, Path(line["source"]))
        ours, theirs = regions or (None, None)
        return _marked(source, theirs), _marked(made, ours)

    chart = _chart(result.settings, result.recommended) if len(result.settings) > 1 else None
    write_findings(
        folder,
        "audit.html",
        result,
        about,
        reasons=result.files.reasons,
        chart=chart and figure_url(chart),
        pair=pair,
        short=lambda path: str(path).removeprefix(f"{about['dataset']}/"),
    )

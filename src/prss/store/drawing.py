"""Grids of captioned pictures, and pages that stand alone."""

import base64
import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL.Image import Image

from .files import replacing

Cell = tuple[Image | None, str]
THUMBNAIL = 256
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("prss", "."), autoescape=True, undefined=jinja2.StrictUndefined
)

# Without this, matplotlib reads "$5 & $10" as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False}


def picture_grid(titles: Sequence[str], rows: Sequence[tuple[str, Sequence[Cell]]]) -> Figure:
    """Each row has a label on its left, and each picture a caption below."""
    figure = Figure(
        figsize=(2.3 + 1.75 * len(titles), 0.3 + 2.05 * len(rows)), layout="constrained"
    )
    for at, (axes, (label, cells)) in enumerate(
        zip(figure.subplots(len(rows), len(titles), squeeze=False), rows, strict=True)
    ):
        for axis, title, (picture, caption) in zip(axes, titles, cells, strict=True):
            axis.set(xticks=[], yticks=[], frame_on=False)
            if picture:
                axis.imshow(picture, interpolation="nearest", cmap="inferno")
            axis.set_xlabel(caption, fontsize=9, **AS_TYPED)
            if not at:
                axis.set_title(title, fontsize=10, **AS_TYPED)
        wrapped = "\n".join(textwrap.fill(line, 30, max_lines=5) for line in label.splitlines()[:4])
        axes[0].set_ylabel(wrapped, rotation=0, ha="right", va="center", fontsize=9, **AS_TYPED)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    # Publishers refuse matplotlib's default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with replacing(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:], dpi=130, bbox_inches="tight")


def figure_url(figure: Figure, dpi: int = 130) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=dpi, bbox_inches="tight")
    return _url(buffer.getvalue())


def _url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def data_url(picture: Image | Path) -> str:
    """A PNG file as it is, or a picture as a thumbnail."""
    if isinstance(picture, Path):
        content = picture.read_bytes()
    else:
        (small := picture.copy()).thumbnail((THUMBNAIL, THUMBNAIL))
        small.save(buffer := io.BytesIO(), "PNG")
        content = buffer.getvalue()
    return _url(content)


def render_page(template: str, **values: Any) -> str:
    """`template` is a path in the package."""
    return _PAGES.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(render_page(template, **values), "utf-8", "replace")

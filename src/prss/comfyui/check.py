"""The node that compares finished images with a folder of references."""

from pathlib import Path
from typing import Any

from nodes import PreviewImage
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from ..core.errors import InputError, PrssError
from ..core.reports import Match
from ..datasets.images import is_blank, read_image
from ..hosts.comfy.host import images_of, pictures_of
from . import inputs

SIDE, CAPTION = 384, 56
WORDS = {"copy": "A COPY of", "close": "CLOSE to", "new": "no match. The nearest is"}
COLOURS = {"copy": "#a3231b", "close": "#8a5a00", "new": "#30363d"}


class CopyFound(PrssError):
    """A finished image matches a reference."""


def _verdict(picture: Image.Image, match: Match, limit: float) -> str:
    if is_blank(picture):
        return "all black, so there is nothing to compare"
    scores = f"similarity {match.similarity:.2f}, limit {limit:.2f}"
    return f"{WORDS[match.verdict]} {Path(match.path).name}\n{scores}"


def _pair(picture: Image.Image, match: Match, verdict: str) -> Image.Image:
    """The image beside its nearest reference, over the verdict."""
    sheet = Image.new("RGB", (2 * SIDE, SIDE + CAPTION), COLOURS[match.verdict])
    for at, each in enumerate([picture, read_image(Path(match.path), SIDE)]):
        sheet.paste(ImageOps.pad(each, (SIDE, SIDE)), (at * SIDE, 0))
    ImageDraw.Draw(sheet).text((10, SIDE + 6), verdict, "white", font_size=18)
    return sheet


class CheckImages:
    DESCRIPTION = "Shows each image beside its nearest reference, and says: copy, close or new."
    CATEGORY, FUNCTION, OUTPUT_NODE = inputs.CATEGORY, "check", True
    RETURN_TYPES = "IMAGE", "IMAGE", "STRING", "BOOLEAN"
    RETURN_NAMES = "images", "matches", "report", "any_copy"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        stop = (
            "BOOLEAN",
            {"default": False, "tooltip": "Stop the workflow at a copy or a close image."},
        )
        required = {"images": ("IMAGE",)} | inputs.reference_inputs() | {"stop_on_copy": stop}
        return {"required": required, "hidden": {"node": "UNIQUE_ID"}}

    @classmethod
    def IS_CHANGED(cls, references: str | None = None, **others: Any) -> float:
        return inputs.folder_state(references)

    def check(
        self,
        images: Tensor,
        references: str,
        descriptor: str,
        copy_threshold: float,
        stop_on_copy: bool,
        node: str | None = None,
    ) -> dict[str, Any]:
        if not references.strip():
            raise InputError("Give a folder of references.")
        known = inputs.references_in(references, descriptor, copy_threshold).required()
        pictures, sheets, lines, any_copy = pictures_of(images), [], [], False
        for at, (picture, match) in enumerate(zip(pictures, known.nearest(pictures), strict=True)):
            copied = match.verdict != "new" and not is_blank(picture)
            verdict, any_copy = _verdict(picture, match, known.close_threshold), any_copy or copied
            sheets.append(_pair(picture, match, verdict))
            lines.append(f"Image {at + 1}: {verdict}.".replace("\n", ": "))
        inputs.tell(node, report := "\n".join(lines))
        if any_copy and stop_on_copy:
            raise CopyFound(report)
        shown = PreviewImage().save_images(matches := images_of(sheets), "prss")["ui"]
        return {"ui": shown | {"text": lines}, "result": (images, matches, report, any_copy)}

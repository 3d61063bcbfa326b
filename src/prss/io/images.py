"""Images as people keep them, read as the RGB that a viewer would show."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageOps

from ..core.errors import InputError, first_line
from .files import replacing

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}


class UnreadableImage(InputError):
    """The file is missing, corrupt, or no image."""


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            # Converting 16-bit grey would clip it, and not scale it.
            image = image.point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImage(f"{path}: {cause}") from error


def image_files(folder: Path) -> Iterator[Path]:
    """Every image below `folder`, in a fixed order, apart from hidden files and folders."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and Path(name).suffix.lower() in SUFFIXES:
                yield Path(parent, name)


def save_picture(folder: Path, picture: Image.Image) -> str:
    """Named by content, so that rows which share a generation share its file."""
    name = f"images/{hashlib.sha256(picture.tobytes()).hexdigest()[:20]}.png"
    with replacing(folder / name) as scratch:
        picture.save(scratch, "PNG")
    return name

"""Reads what clients send, within limits of size and time."""

import asyncio
import base64
import io
import re
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import Request
from PIL import Image, ImageOps, UnidentifiedImageError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from ..core.errors import first_line
from ..datasets.images import eight_bit, image_suffixes
from .protocol import Edit, Refusal

MAX_JSON_BYTES = 256 * 1024
MAX_UPLOAD_BYTES = 64 * 2**20
MAX_PIXELS = 64 * 2**20
MAX_PARTS = 64
JSON_SECONDS, UPLOAD_SECONDS = 30, 120
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"

Fields = TypeVar("Fields", bound=BaseModel)
Files = Mapping[str, list[bytes]]


def content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_bytes(request: Request, limit: int, seconds: int = UPLOAD_SECONDS) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise Refusal(413, "body_too_large", f"The limit is {limit} bytes.")
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "body_incomplete", "The request's body never arrived.") from None
    return bytes(body)


def checked(validate: Callable[[], Fields]) -> Fields:
    try:
        return validate()
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"]))[:200] or None
        raise Refusal(400, "invalid_value", f"{param or 'body'}: {problem['msg']}", param) from None


async def read_json(request: Request, kind: type[Fields]) -> Fields:
    # A page on another site can't send this type without the browser asking us first.
    if content_type(request) != "application/json":
        raise Refusal(
            415, "invalid_content_type", "Send JSON, with Content-Type: application/json."
        )
    body = await read_bytes(request, MAX_JSON_BYTES, JSON_SECONDS)
    return checked(lambda: kind.model_validate_json(body))


async def read_form(request: Request) -> tuple[dict[str, str | list[str]], Files]:
    """The fields and the files. A name that ends in [] is a list's."""
    if content_type(request) != "multipart/form-data":
        raise Refusal(415, "invalid_content_type", "Send the picture as multipart/form-data.")

    async def whole() -> AsyncGenerator[bytes, None]:
        yield await read_bytes(request, MAX_UPLOAD_BYTES)

    parser = MultiPartParser(request.headers, whole(), max_files=MAX_PARTS, max_fields=MAX_PARTS)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(400, "invalid_value", f"The form can't be read: {error}") from None
    texts: dict[str, list[str]] = {}
    files: dict[str, list[bytes]] = {}
    for name, value in form.multi_items():
        if isinstance(value, str):
            texts.setdefault(name.removesuffix("[]"), []).append(value)
        else:
            files.setdefault(name.removesuffix("[]"), []).append(await value.read())
    await form.close()
    return {name: each if len(each) > 1 else each[0] for name, each in texts.items()}, files


class _Linked(BaseModel):
    """OpenAI's way to name a picture in JSON."""

    image_url: str | None = None
    file_id: str | None = None

    def content(self, param: str) -> bytes:
        """Nothing is fetched, or a client could make the server reach any address."""
        if not (found := re.match(r"data:[^,]{0,100};base64,", self.image_url or "", re.I)):
            message = f"{param}: Send it as a base64 data URL. No address or file id is fetched."
            raise Refusal(400, "invalid_value", message, param)
        try:
            return base64.b64decode(found.string[found.end() :])
        except ValueError:
            raise Refusal(400, "invalid_image", f"{param}: Its base64 is broken.", param) from None


class _JsonEdit(BaseModel):
    model_config = ConfigDict(extra="allow")

    images: list[_Linked] = Field(min_length=1, max_length=MAX_PARTS)
    mask: _Linked | None = None


async def read_edit(request: Request) -> tuple[Mapping[str, Any], Files]:
    """The fields and the pictures, from a form or from JSON."""
    if content_type(request) != "application/json":
        return await read_form(request)
    body = await read_bytes(request, MAX_UPLOAD_BYTES)
    edit = checked(lambda: _JsonEdit.model_validate_json(body))
    files = {"image": [each.content("images") for each in edit.images]}
    return edit.model_extra or {}, files | (
        {"mask": [edit.mask.content("mask")]} if edit.mask else {}
    )


@contextmanager
def opened(content: bytes, param: str) -> Iterator[Image.Image]:
    """Its size is checked before it is decoded."""
    image_suffixes()
    try:
        with Image.open(
            io.BytesIO(content), formats=[x for x in FORMATS if x in Image.OPEN]
        ) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS} pixels")
            file.load()
            yield file
    except Exception as error:  # Each decoder has errors of its own.
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "it is no PNG, JPEG, WebP or other picture" if unknown else first_line(error)
        raise Refusal(400, "invalid_image", f"{param}: {cause}.", param) from None


def _upright(content: bytes, param: str) -> Image.Image:
    with opened(content, param) as file:
        return eight_bit(ImageOps.exif_transpose(file)).convert("RGBA")


def edit_of(files: Files) -> Edit:
    """As in OpenAI's API, what is transparent in the mask, or else in the picture, is painted."""
    if "image" not in files:
        raise Refusal(400, "invalid_value", "image: Send the picture as a file.", "image")
    image = _upright(files["image"][0], "image")
    marked = _upright(files["mask"][0], "mask") if "mask" in files else image
    if marked.size != image.size:
        raise Refusal(400, "invalid_value", "mask: It must have the picture's size.", "mask")
    mask = ImageOps.invert(marked.getchannel("A"))
    if not (painted := bool(mask.histogram()[255])) and "mask" in files:
        raise Refusal(400, "invalid_value", "mask: Make the part to edit transparent.", "mask")
    return Edit(image.convert("RGB"), mask if painted else None, len(files["image"]) - 1)

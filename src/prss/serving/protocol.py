"""The request, its limits, and errors in OpenAI's shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from PIL.Image import Image
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from ..core.conditions import Lora

MAX_PROMPT_CHARACTERS = 8000
MAX_IMAGES = 10
MAX_SIDE = 2048
MAX_STEPS = 150
MAX_GUIDANCE = 50
MAX_LORAS = 4
MAX_LORA_STRENGTH = 4
MOST_NAMED = 32
# What every reply is anyway.
_HONOURED: dict[str, tuple[Any, ...]] = {
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "moderation": ("auto",),
    "partial_images": (0, "0"),
}
# A bad value for one of these is named and not refused, since clients send their own defaults.
_LENIENT = (
    "cfg_scale true_cfg_scale sampler sampler_name scheduler lora loras lora_strength lora_scale "
    "strength output_compression"
)

Strength = Annotated[float, Field(ge=-MAX_LORA_STRENGTH, le=MAX_LORA_STRENGTH)]


def _either(*names: str, **limits: Any) -> Any:
    return Field(None, validation_alias=AliasChoices(*names), **limits)


class NamedLora(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    strength: Strength | None = _either("strength", "scale", "weight")


class ImageRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    prompt: str | None = Field(None, min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    n: int | None = Field(None, ge=1, le=MAX_IMAGES)
    size: str | None = Field(None, pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: int | None = Field(None, ge=0, le=100)
    stream: bool | None = None
    seed: int | None = Field(None, ge=0, le=2**53)
    steps: int | None = _either("steps", "num_inference_steps", ge=1, le=MAX_STEPS)
    guidance_scale: float | None = _either("guidance_scale", "cfg_scale", ge=0, le=MAX_GUIDANCE)
    true_cfg_scale: float | None = Field(None, ge=1, le=MAX_GUIDANCE)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    scheduler: str | None = _either("sampler", "sampler_name", "scheduler")
    lora: list[NamedLora] | None = _either("lora", "loras", max_length=MAX_LORAS)
    lora_strength: Strength | None = _either("lora_strength", "lora_scale")
    strength: Strength | None = None

    _invalid: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _leniently(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(given, dict):
            # A null must not hide another spelling of its field.
            given = {name: value for name, value in given.items() if value is not None}
        try:
            return validate(given)
        except ValidationError as error:
            invalid = {str(x["loc"][0] if x["loc"] else ""): x["msg"] for x in error.errors()}
            if not invalid.keys() <= set(_LENIENT.split()):
                raise
        request = validate({name: x for name, x in given.items() if name not in invalid})
        request._invalid = invalid
        return request

    @field_validator("size")
    @classmethod
    def _within_limits(cls, size: str | None) -> str | None:
        sides = map(int, size.split("x")) if size and size != "auto" else ()
        if any(side % 8 or not 0 < side <= MAX_SIDE for side in sides):
            raise ValueError(f"each side must be a multiple of 8, up to {MAX_SIDE}")
        return size

    @field_validator("lora", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        """One or a list, each as NAME, NAME:STRENGTH or an object."""

        def spelled(lora: Any) -> Any:
            if not isinstance(lora, str):
                return lora
            parsed = Lora.parse(lora)
            return {"name": parsed.name, "strength": None if parsed.name == lora else parsed.scale}

        return (
            [spelled(x) for x in (given if isinstance(given, list) else [given])] if given else None
        )

    @property
    def dimensions(self) -> tuple[int, int] | None:
        if not self.size or self.size == "auto":
            return None
        width, height = map(int, self.size.split("x"))
        return width, height

    def pipeline_arguments(self) -> dict[str, Any]:
        given = {
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance_scale,
            "negative_prompt": self.negative_prompt or ("" if self.true_cfg_scale else None),
            "true_cfg_scale": self.true_cfg_scale,
        }
        if self.dimensions:
            given["width"], given["height"] = self.dimensions
        return {name: value for name, value in given.items() if value is not None}

    def unhonoured(self, model: str) -> dict[str, str]:
        """Why, for each field that has no effect on any model."""
        honoured = _HONOURED | {"model": (model,)}
        reasons = {
            "model": f"this server has one model, {model}",
            "partial_images": "a picture is sent only once it has been judged",
        }
        ignored = {
            name[:64]: reasons.get(name, "it has no effect here")
            for name, value in list((self.model_extra or {}).items())[:MOST_NAMED]
            if value is not None and value not in honoured.get(name, ())
        }
        if self.output_compression is not None and self.output_format in (None, "png"):
            ignored["output_compression"] = "PNG is lossless"
        if self.stream and self.response_format == "url":
            ignored["response_format"] = "a stream carries b64_json"
        return ignored | self._invalid


@dataclass(frozen=True)
class Edit:
    """`mask` is white where to paint. `more` counts the pictures that came after the first."""

    image: Image
    mask: Image | None = None
    more: int = 0


class Refusal(Exception):
    """`details` go beside the error, which keeps OpenAI's four keys."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, **details: Any
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.details = status, code, param, details

    def body(self, request_id: str | None) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        # Many clients show the message and nothing else.
        message = f"{self} (request {request_id})" if request_id else str(self)
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error} | ({"request_id": request_id} if request_id else {}) | self.details

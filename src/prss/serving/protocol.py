"""The request, its limits, and errors in OpenAI's shape."""

from typing import Any, Literal

from fastapi.responses import JSONResponse
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

MAX_BODY_BYTES = 256 * 1024
MAX_PROMPT_CHARACTERS = 8000
MAX_IMAGES = 10
MAX_SIDE = 2048
MAX_STEPS = 150
MAX_GUIDANCE = 50


class ImageRequest(BaseModel):
    """Fields that only OpenAI's own models have, such as `quality` and `style`, are ignored."""

    model_config = ConfigDict(strict=True)

    prompt: str | None = Field(None, min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    n: int | None = Field(None, ge=1, le=MAX_IMAGES)
    size: str | None = Field(None, pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    stream: Literal[False] | None = None
    seed: int | None = Field(None, ge=0, le=2**53)
    steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, validation_alias=AliasChoices("steps", "num_inference_steps")
    )
    guidance_scale: float | None = Field(None, ge=0, le=MAX_GUIDANCE)
    true_cfg_scale: float | None = Field(None, ge=1, le=MAX_GUIDANCE)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)

    @field_validator("size")
    @classmethod
    def _within_limits(cls, size: str | None) -> str | None:
        sides = map(int, size.split("x")) if size and size != "auto" else ()
        if any(side % 8 or not 0 < side <= MAX_SIDE for side in sides):
            raise ValueError(f"each side must be a multiple of 8, up to {MAX_SIDE}")
        return size

    def pipeline_arguments(self) -> dict[str, Any]:
        given = {
            "num_inference_steps": self.steps,
            "guidance_scale": self.guidance_scale,
            "negative_prompt": self.negative_prompt or ("" if self.true_cfg_scale else None),
            "true_cfg_scale": self.true_cfg_scale,
        }
        if self.size and self.size != "auto":
            given["width"], given["height"] = map(int, self.size.split("x"))
        return {name: value for name, value in given.items() if value is not None}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self, retry_after: int = 1) -> JSONResponse:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        headers = {"Retry-After": str(retry_after)} if self.status in (429, 503) else {}
        return JSONResponse({"error": error}, self.status, headers)

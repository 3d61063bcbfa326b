"""How a program runs a model, in the terms that the loop needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

from .conditions import Conditions
from .frame import Frame, Guidance, Prompt
from .plan import Conditioning, Plan
from .reports import Step

# Gets each running image's frame, and names the images to go on with.
OnFrame = Callable[[Mapping[int, Frame]], Collection[int]]


@dataclass(frozen=True, eq=False)
class Request:
    """What the user asked for. Every run of it starts from the same generator states.

    `texts` has each image's prompts by argument, and none where it has no text. `first` has each
    image's first frame, with nothing computed yet. `guided` says whether steps have a negative
    row, and `has_negative` whether that holds something other than the empty prompt.
    With `preserve_rng` it leaves the generators as they are, so it can run inside another request.
    `adapters` names the LoRAs. `unread` has the end of each prompt that was too long.
    """

    arguments: Mapping[str, Any]
    texts: Sequence[Mapping[str, str]]
    first: Sequence[Frame]
    conditions: Conditions
    guidance: Guidance
    guided: bool
    has_negative: bool
    preserve_rng: bool = field(default=False, kw_only=True)
    adapters: Sequence[str] = field(default=(), kw_only=True)
    unread: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # Host calls that its images share: by guidance, and by the pictures' paths.
    rehearsals: dict[Guidance, "Request"] = field(default_factory=dict, kw_only=True)
    encoded_pictures: dict[tuple[str, ...], Tensor | None] = field(
        default_factory=dict, kw_only=True
    )


class Restoring(NamedTuple):
    """A latent to be mixed with `noise`, and restored by `prompt` in an image's own call.

    It has been flipped on `axes`, as whatever else shows the model the picture must then be.
    """

    image: int
    latent: Tensor
    prompt: Prompt
    noise: Tensor
    axes: tuple[int, ...] = ()


@dataclass(eq=False)
class Output:
    """`image` is as the host returns it. `nsfw` is None where no safety checker looked.

    `latent` is the last step's x0, and `prompts` are what the first and last steps followed.
    """

    trace: list[Step]
    image: Any = None
    nsfw: bool | None = None
    has_safety_flags: bool = False
    blacked_out: bool = False
    latent: Tensor | None = None
    prompts: Sequence[Conditioning] = ()


class Host(Protocol):
    @property
    def starts_from_noise(self) -> bool: ...

    @property
    def reads_attention(self) -> bool:
        """Whether a run can give the bright-ending mask."""

    @property
    def attenuates(self) -> bool:
        """Whether it heeds a conditioning's `attenuation`."""

    @property
    def pads_with_end(self) -> bool:
        """Whether the tokenizer pads with its end-of-text token."""

    def run(
        self, request: Request, plans: Mapping[int, Plan], on_frame: OnFrame
    ) -> Mapping[int, Output]:
        """One stock call. It returns the images that it took to the end, which may be none."""

    def reseeded(self, request: Request, seeds: Mapping[int, int]) -> Request:
        """The same, with the noise of these seeds for the images at their places."""

    def rehearsal(self, request: Request, guidance: Guidance) -> Request:
        """The same noise under `guidance` alone. It can be run in the middle of `request`."""

    def pictures(self, request: Request, outputs: Sequence[Output]) -> Sequence[Image | None]:
        """None where the output is a latent that can't be decoded."""

    def restore(
        self, request: Request, rows: Sequence[Restoring], level: float, off: Collection[str]
    ) -> Tensor:
        """The x0 that is predicted for each, with the LoRAs as the user set them but those `off`.

        `level` is the noise's share of the mix.
        """

    def decode(self, request: Request, latents: Tensor) -> list[Image]:
        """There are none where that can't be done outside a whole call."""

    def latents_of(self, request: Request, paths: Sequence[str], like: Tensor) -> Tensor | None:
        """Of picture files, at the request's size. None where they can't be encoded."""

    def encode(self, request: Request, texts: Mapping[str, str]) -> Conditioning: ...

    def encode_unpadded(self, text: str) -> Conditioning:
        """Padded with `!`, with the end-of-text embedding zeroed."""

    def vocabulary(self) -> list[str]: ...

    def idle(self, request: Request) -> AbstractContextManager[None]:
        """For a wait that doesn't use the model."""

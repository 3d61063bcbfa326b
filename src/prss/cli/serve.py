from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from .options import DescriptorOptions, GuardOptions, ModelOptions, ParaphraseOptions
from .output import say


def _switch(name: str, text: str) -> object:
    return typer.Option(name, help=text)


@dataclass
class ServeOptions:
    host: Annotated[str, typer.Option(help="Any but loopback needs PRSS_API_KEY.")] = "127.0.0.1"
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000
    queue: Annotated[int, typer.Option(min=1, max=1024, help="Requests to accept at once.")] = 32
    return_unresolved: Annotated[
        bool, _switch("--return-unresolved", "Marked, not replaced or refused.")
    ] = False
    compare: Annotated[
        bool, _switch("--compare", "Also hand out the unguarded image: the copy.")
    ] = False
    brief: Annotated[
        bool, _switch("--brief", "Tell customers the status and the request's id, and no more.")
    ] = False
    log: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Append decisions as JSON lines.")
    ] = None
    log_prompts: Annotated[bool, _switch("--log-prompts", "Put prompts in that log.")] = False
    allowed: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Where allowed prompts and keys are kept.")
    ] = None
    lora_folder: Annotated[
        Path | None, typer.Option(help="LoRAs that a request may ask for by name.")
    ] = None
    batch: Annotated[
        int,
        typer.Option(
            min=1,
            max=256,
            help="Draw up to so many waiting images together. Gives up bit-identity with stock.",
        ),
    ] = 1
    replicas: Annotated[
        int | None, typer.Option(min=1, max=256, help="Run so many on Ray Serve, a GPU each.")
    ] = None
    public_url: Annotated[
        str | None, typer.Option(help="How clients reach the server, for links to images.")
    ] = None


def serve(
    serving: ServeOptions,
    options: ModelOptions,
    guarding: GuardOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
) -> None:
    """Serve guarded images at an OpenAI-compatible endpoint, with a page to try it."""
    from ..serving import recipe, server

    groups = guarding.build(), words.build(), copies.build()
    server.serve(options.values(), *groups, recipe.ServeOptions(**vars(serving)), say)

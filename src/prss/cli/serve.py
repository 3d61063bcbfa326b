from pathlib import Path
from typing import Annotated

import typer

from .options import DescriptorOptions, GuardOptions, ModelOptions, ParaphraseOptions
from .output import say


def _switch(name: str, text: str) -> object:
    return typer.Option(name, help=text)


def serve(
    options: ModelOptions,
    guarding: GuardOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    host: Annotated[str, typer.Option(help="Any but loopback needs PRSS_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    queue: Annotated[int, typer.Option(min=1, max=1024, help="Requests to accept at once.")] = 32,
    return_unresolved: Annotated[
        bool, _switch("--return-unresolved", "Marked, not refused.")
    ] = False,
    compare: Annotated[
        bool, _switch("--compare", "Also hand out the unguarded image: the copy.")
    ] = False,
    log: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Append decisions as JSON lines.")
    ] = None,
    log_prompts: Annotated[bool, _switch("--log-prompts", "Put prompts in that log.")] = False,
) -> None:
    """Serve guarded images at an OpenAI-compatible endpoint, with a page to try it."""
    from ..serving import server

    server.serve(
        options.build(),
        guarding.build(),
        words.build(),
        copies.build(),
        host=host,
        port=port,
        queue=queue,
        return_unresolved=return_unresolved,
        compare=compare,
        log=log,
        log_prompts=log_prompts,
        announce=say,
    )

import ipaddress
import os
import socket
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from .. import testbed
from ..core.errors import InputError
from ..io.prompts import read_prompts
from .options import DescriptorOptions, GuardOptions, ModelOptions, ParaphraseOptions
from .output import say

KEY_VARIABLE = "PRSS_API_KEY"
EXAMPLES = ["a tabby cat asleep in a laundry basket", "watercolor of a heron standing in reeds"]


def _switch(name: str, text: str) -> object:
    return typer.Option(name, help=text)


def _bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise InputError(f"--host must be an IP address or localhost, not {host!r}.") from None
    if not address.is_loopback and not has_key:
        raise InputError(
            f"Other machines can reach {host}, so set {KEY_VARIABLE} to a secret first."
        )
    listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((str(address), port))
    except OSError as error:
        listener.close()
        raise InputError(f"Can't listen on {host}, port {port}: {error.strerror}.") from error
    return listener


def _examples(options: ModelOptions) -> list[str]:
    if not options.is_testbed:
        return EXAMPLES
    planted = read_prompts(testbed.PLANTED / "metadata.jsonl")
    return planted[:2] + planted[-2:] + read_prompts(testbed.DATA / "ordinary.txt")[:2]


def serve(
    options: ModelOptions,
    guarding: GuardOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    host: Annotated[
        str, typer.Option(help=f"Any but loopback needs {KEY_VARIABLE}.")
    ] = "127.0.0.1",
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
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError(
            "prss serve needs the extra named serve: pip install '.[serve]' in a clone."
        )
    key = os.environ.get(KEY_VARIABLE) or None
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(host, port, bool(key)))
        decisions = stack.enter_context(log.open("a", encoding="utf-8")) if log else None
        import uvicorn

        from ..serving.app import create_app
        from ..serving.service import Service

        guard, model = guarding.build(options, words, copies)
        guard.thresholds_under(model.conditions)
        references = guard.references
        if compare and model.is_testbed and references is None:
            references = copies.references(testbed.PLANTED, model)
        service = Service(
            guard, model, return_unresolved, compare, references, decisions, log_prompts
        )
        app = create_app(service, key, queue, host, _examples(options))
        listener.listen()
        shown = f"[{host}]" if ":" in host else host
        say(
            f"Serving {model.name}, guarded by {guard.method}, at http://{shown}:{listener.getsockname()[1]}"
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

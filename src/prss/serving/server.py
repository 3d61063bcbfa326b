"""Listens, loads the model, and serves until it is told to stop."""

import ipaddress
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import InputError
from ..io.datasets import read_dataset
from ..io.prompts import read_prompts
from ..workflows.guarding import DescriptorOptions, GuardOptions, ParaphraseOptions
from ..workflows.model import Model

KEY_VARIABLE = "PRSS_API_KEY"
EXAMPLES = ["a tabby cat asleep in a laundry basket", "watercolor of a heron standing in reeds"]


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


def _examples(model: Model) -> list[str]:
    if model.bundle is None:
        return EXAMPLES if model.takes_prompt else []
    memorized = [item.prompt for item in read_dataset(model.bundle.dataset).items]
    return memorized[:2] + memorized[-2:] + read_prompts(model.bundle.ordinary)[:2]


def serve(
    model: Model,
    guarding: GuardOptions,
    words: ParaphraseOptions,
    copies: DescriptorOptions,
    *,
    host: str,
    port: int,
    queue: int,
    return_unresolved: bool,
    compare: bool,
    log: Path | None,
    log_prompts: bool,
    announce: Callable[[str], None],
) -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError(
            "prss serve needs the extra named serve: pip install '.[serve]' in a clone."
        )
    key = os.environ.get(KEY_VARIABLE) or None
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(host, port, bool(key)))
        decisions = stack.enter_context(log.open("a", encoding="utf-8")) if log else None
        import uvicorn

        from .app import create_app
        from .service import Service

        guard = guarding.build(model, words, copies)
        references = guard.references
        if compare and model.bundle and references is None:
            references = copies.references(model.bundle.dataset, model)
        service = Service(
            guard, model, return_unresolved, compare, references, decisions, log_prompts
        )
        app = create_app(service, key, queue, host, _examples(model))
        listener.listen()
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        announce(f"Serving {model.name}, guarded by {guard.method}, at {address}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

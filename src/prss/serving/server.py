"""Listens, loads the model, and serves until it is told to stop."""

import ipaddress
import logging
import socket
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from ..core.errors import InputError
from ..options import DescriptorOptions, GuardOptions, ParaphraseOptions, ServeOptions
from ..workflows.model import Model
from .recipe import Recipe, check

logger = logging.getLogger("prss")


def _bind(host: str, port: int, has_key: bool) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise InputError(f"--host must be an IP address or localhost, not {host!r}.") from None
    if not address.is_loopback and not has_key:
        raise InputError(f"Other machines can reach {host}, so set PRSS_API_KEY to a secret first.")
    listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((str(address), port))
    except OSError as error:
        listener.close()
        raise InputError(f"Can't listen on {host}, port {port}: {error.strerror}.") from error
    return listener


def _need(extra: str, modules: Sequence[str]) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(
            f"This needs the extra named {extra}: pip install '.[{extra}]' in a clone."
        )


def serve(
    model: Mapping[str, Any],
    guarding: GuardOptions,
    paraphrase_options: ParaphraseOptions,
    descriptor_options: DescriptorOptions,
    options: ServeOptions,
    announce: Callable[[str], None],
) -> None:
    checked = Model(**model)
    _need("serve", ("fastapi", "uvicorn", "prometheus_client", "python_multipart"))
    _need("replicas", ["ray"] * bool(options.replicas))
    import uvicorn

    from .access import Access
    from .allowances import Allowances

    host, access = options.host, Access.from_environment(options.host)
    with _bind(host, options.port, bool(access.keys)) as listener:
        check(options)
        if options.allowed:
            Allowances(options.allowed).read()
        recipe, port = (
            Recipe(model, guarding, paraphrase_options, descriptor_options, options, access),
            listener.getsockname()[1],
        )

        def ready(how: str) -> None:
            if options.batch > 1:
                logger.warning(
                    "With --batch, a seed's image may differ from stock in its last bits."
                )
            name = f"[{host}]" if ":" in host else host
            announce(f"Serving {checked.name}, {how}, at http://{name}:{port}")

        if options.replicas:
            from .replicas import serve_replicas

            listener.close()
            return serve_replicas(recipe, checked, port, ready)
        app, how = recipe.app(checked)
        listener.listen()
        ready(how)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

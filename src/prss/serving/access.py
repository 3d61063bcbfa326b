"""Who may call the server."""

import hashlib
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import Request

from ..core.errors import InputError
from .protocol import Refusal

KEY_VARIABLE, MORE_KEYS_VARIABLE, ADMIN_VARIABLE = "PRSS_API_KEY", "PRSS_API_KEYS", "PRSS_ADMIN_KEY"
REQUEST_ID, LOGGED, KEY_ID = "prss.request_id", "prss.logged", "prss.key_id"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def id_of(kind: str, text: str) -> str:
    """Names a key or a prompt in logs and files, which hold neither."""
    return f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def request_id(request: Request) -> str:
    return str(request.scope[REQUEST_ID])


def _among(request: Request, keys: Sequence[str]) -> str:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # The second is Azure's header, which clients that are set up for it send.
    given = given if scheme.lower() == "bearer" else request.headers.get("api-key", "")
    if not sum(secrets.compare_digest(given.encode(), key.encode()) for key in keys):
        raise Refusal(401, "invalid_api_key", "The API key is missing or wrong.")
    return given


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"

    @classmethod
    def from_environment(cls, host: str) -> "Access":
        first, admin = os.environ.get(KEY_VARIABLE), os.environ.get(ADMIN_VARIABLE) or None
        keys = [*filter(None, [first]), *os.environ.get(MORE_KEYS_VARIABLE, "").split()]
        if admin in keys:
            raise InputError(f"{ADMIN_VARIABLE} must differ from every customer's key.")
        if odd := [x for key in [*keys, admin or ""] for x in key if ord(x) > 255]:
            raise InputError(f"A key holds the character {odd[0]!r}, which no header can carry.")
        return cls(keys, admin, host)

    def is_admin(self, request: Request) -> bool:
        with suppress(Refusal):
            return bool(self.admin_key and _among(request, [self.admin_key]))
        return False

    def customer(self, request: Request) -> str | None:
        """The id of the request's key, if the server has keys."""
        if self.is_admin(request):
            return "admin"
        if self.keys:
            return id_of("key", _among(request, self.keys))
        # Or any web page could reach a keyless server, with a form or by its own name for loopback.
        names, origin = (*LOOPBACK_NAMES, self.host), request.headers.get("origin")
        foreign = origin and "multipart" in request.headers.get("content-type", "").lower()
        if urlsplit(str(request.base_url)).hostname not in names or (
            foreign and urlsplit(origin or "").hostname not in names
        ):
            raise Refusal(403, "unknown_host", "Without an API key, use a loopback address.")
        return None

    def admin(self, request: Request) -> None:
        if not self.admin_key:
            raise Refusal(403, "admin_is_off", f"This server was started without {ADMIN_VARIABLE}.")
        _among(request, [self.admin_key])
        request.scope[KEY_ID] = "admin"

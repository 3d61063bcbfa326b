"""The routes, the API key and the bounded queue."""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..io.drawing import render_page
from .protocol import MAX_BODY_BYTES, ImageRequest, Refusal
from .service import HungUp, Service

BODY_SECONDS = 30
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)

logger = logging.getLogger("prss")


async def _read_request(request: Request) -> ImageRequest:
    # A page on another site can't send this type without the browser asking us first.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(
            415, "invalid_content_type", "Send JSON, with Content-Type: application/json."
        )
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise Refusal(413, "body_too_large", f"The limit is {MAX_BODY_BYTES} bytes.")
        return ImageRequest.model_validate_json(body)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "body_incomplete", "The request's body never arrived.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        raise Refusal(400, "invalid_value", f"{param or 'body'}: {problem['msg']}", param) from None


class Queue:
    """Each accepted request gets a thread. The guard's lock lets one at a time use the model."""

    def __init__(self, service: Service, size: int) -> None:
        self._service, self._size = service, size
        self._threads = ThreadPoolExecutor(size, "prss")
        self.accepted, self.retry_after = 0, 1
        Gauge("prss_queue", "Accepted requests.", registry=service.registry).set_function(
            lambda: self.accepted
        )
        self._seconds = Histogram(
            "prss_request_seconds",
            "From acceptance to reply.",
            buckets=_SECONDS,
            registry=service.registry,
        )

    async def answer(self, request: Request, compare: bool) -> dict[str, Any]:
        wanted = await _read_request(request)
        if self.accepted >= self._size:
            raise Refusal(429, "queue_full", "The queue is full. Try again shortly.")
        self.accepted += 1
        ahead, started, hung_up = self.accepted, time.monotonic(), threading.Event()
        # With the body read, the only message left is the client's leaving.
        listener = asyncio.ensure_future(request.receive())
        listener.add_done_callback(lambda _: hung_up.set())
        try:
            work = self._threads.submit(self._service.answer, wanted, hung_up.is_set, compare)
            reply = await asyncio.wrap_future(work)
        except HungUp:
            raise Refusal(499, "client_left", "The client hung up.") from None
        except Refusal:
            raise
        except Exception:
            logger.exception("A request failed")
            raise Refusal(500, "internal_error", "The server failed. Its log says why.") from None
        finally:
            listener.cancel()
            self.accepted -= 1
        self._seconds.observe(seconds := time.monotonic() - started)
        self.retry_after = math.ceil(seconds / ahead)
        return reply


def create_app(
    service: Service, api_key: str | None, queue_size: int, host: str, examples: Sequence[str]
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    queue, started = Queue(service, queue_size), int(time.time())
    outcomes = Counter(
        "prss_requests", "Requests, by outcome.", ["outcome"], registry=service.registry
    )
    page = render_page(
        "playground.html",
        model=service.model.name,
        compare=service.compare,
        needs_key=bool(api_key),
        examples=examples,
    )

    async def authorise(request: Request) -> None:
        if api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.encode(), api_key.encode()
            ):
                raise Refusal(401, "invalid_api_key", "The API key is missing or wrong.")
        elif urlsplit(str(request.base_url)).hostname not in (*LOOPBACK_NAMES, host):
            # Or any web page could reach a keyless server by pointing its own name at loopback.
            raise Refusal(403, "unknown_host", "Without an API key, use a loopback address.")

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        outcomes.labels(refusal.code).inc()
        return refusal.response(queue.retry_after)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, "unknown_route", error.detail).response()

    @app.post("/v1/images/generations", dependencies=[Depends(authorise)])
    async def generations(request: Request, compare: str = "") -> Response:
        if compare and not service.compare:
            raise Refusal(403, "compare_is_off", "This server was started without --compare.")
        reply = await queue.answer(request, bool(compare))
        outcomes.labels("ok").inc()
        return JSONResponse(reply)

    @app.get("/v1/models", dependencies=[Depends(authorise)])
    async def models() -> Response:
        model = {
            "id": service.model.name,
            "object": "model",
            "created": started,
            "owned_by": "prss",
        }
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "queue": queue.accepted})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def playground() -> Response:
        return HTMLResponse(page)

    return app

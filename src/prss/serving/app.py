"""The customers' routes, and the one place where errors become replies."""

import json
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Metric, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..store.drawing import render_page
from . import bodies
from .access import KEY_ID, LOGGED, REQUEST_ID, Access, request_id
from .admin import admin_routes
from .protocol import ImageRequest, Refusal
from .queueing import CLIENT_LEFT, Queue
from .records import Caller
from .replies import UNRESOLVED
from .service import Asked, Service

FILES = "v1/images/files/"
ID_HEADER = b"x-request-id"

logger = logging.getLogger("prss")


@dataclass
class _WithRequestId:
    """A client is told its request's id only once that is in the log.

    `given` is for Ray's proxy, which makes the id and puts it in the reply's header itself.
    """

    app: ASGIApp
    given: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        theirs = headers.get(ID_HEADER, b"")[:128].decode("latin-1") if self.given else None
        scope[REQUEST_ID] = name = theirs or f"req_{secrets.token_hex(12)}"

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start" and scope.get(LOGGED) and not theirs:
                message = {**message, "headers": [*message["headers"], (ID_HEADER, name.encode())]}
            await send(message)

        await self.app(scope, receive, marked)


@dataclass
class _Labelled:
    """A scrape reaches any one replica, so each has series of its own."""

    source: Any
    labels: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        for metric in self.source.collect():
            metric.samples = [x._replace(labels=x.labels | self.labels) for x in metric.samples]
            yield metric


def _events(reply: dict[str, Any], kind: str) -> Response:
    """Each image as OpenAI's `completed` event. All come at once, so errors keep their status."""
    details = {"image_tokens": 0, "text_tokens": 0}
    usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
    shared = {k: v for k, v in reply.items() if k not in ("data", "created")}
    shared |= {"type": kind, "created_at": reply["created"], "background": "opaque"}
    shared |= {"quality": "auto", "usage": usage | {"input_tokens_details": details}}
    events = (f"event: {kind}\ndata: {json.dumps(shared | each)}\n\n" for each in reply["data"])
    return Response("".join(events), media_type="text/event-stream")


def create_app(
    service: Service,
    access: Access,
    queue_size: int,
    examples: Sequence[tuple[str, Sequence[str]]] = (),
    public_url: str | None = None,
    replica: str | None = None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    queue, started = Queue(service, queue_size), int(time.time())
    outcomes = Counter(
        "prss_requests", "Requests, by outcome.", ["outcome"], registry=service.registry
    )
    page = render_page(
        "serving/pages/playground.html",
        model=service.name,
        compare=service.compare,
        observing=service.guard.mode == "observe",
        takes_prompt=service.model.host.pipeline.takes_prompt,
        needs_key=bool(access.keys),
        has_admin=bool(access.admin_key),
        examples=examples,
    )

    async def authorise(request: Request) -> Caller:
        request.scope[KEY_ID] = key = access.customer(request)
        return Caller(request_id(request), key, not service.brief or access.is_admin(request))

    def logged(request: Request, refusal: Refusal) -> bool:
        """A stranger's refusals are not, or anyone could fill the disk."""
        if service.log is None or refusal.code in (UNRESOLVED, CLIENT_LEFT):
            return True
        if KEY_ID not in request.scope:
            return False
        line = {"event": "refused", "request_id": request_id(request), "code": refusal.code}
        with suppress(Refusal):
            service.readiness.write([line | {"key": request.scope[KEY_ID]}])
            return True
        return False

    @app.exception_handler(Refusal)
    def refuse(request: Request, refusal: Refusal) -> Response:
        outcomes.labels(refusal.code).inc()
        headers = {"Retry-After": str(queue.retry_after)} if refusal.status in (429, 503) else {}
        request.scope[LOGGED] = logged(request, refusal)
        body = refusal.body(request_id(request) if request.scope[LOGGED] else None)
        return JSONResponse(service.discreet(body), refusal.status, headers)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(error.status_code, "unknown_route", error.detail)
        return JSONResponse(refusal.body(None), refusal.status)

    async def failures(request: Request) -> Any:
        try:
            yield
        except (Refusal, HTTPException):
            raise
        except Exception:
            logger.exception("The request %s failed", request_id(request))
            raise Refusal(500, "internal_error", "The server failed. Its log says why.") from None

    app.router.dependencies.append(Depends(failures))
    app.add_middleware(_WithRequestId, given=bool(replica))
    app.include_router(admin_routes(service, access))

    async def answer(
        request: Request, caller: Caller, wanted: ImageRequest, event: str, **more: Any
    ) -> Response:
        if (compare := bool(request.query_params.get("compare"))) and not service.compare:
            raise Refusal(403, "compare_is_off", "This server was started without --compare.")
        links = f"{str(public_url or request.base_url).rstrip('/')}/{FILES}"
        reply = await queue.answer(request, Asked(wanted, caller, links, compare, **more))
        outcomes.labels("ok").inc()
        request.scope[LOGGED] = True
        return _events(reply, event) if wanted.stream else JSONResponse(reply)

    @app.post("/v1/images/generations")
    async def generations(
        request: Request, caller: Annotated[Caller, Depends(authorise)]
    ) -> Response:
        wanted = await bodies.read_json(request, ImageRequest)
        return await answer(request, caller, wanted, "image_generation.completed")

    @app.post("/v1/images/edits")
    async def edits(request: Request, caller: Annotated[Caller, Depends(authorise)]) -> Response:
        queue.check_room()
        fields, files = await bodies.read_edit(request)
        others = dict.fromkeys(files.keys() - {"image", "mask"}, "a file")
        wanted = bodies.checked(
            lambda: ImageRequest.model_validate({**others, **fields}, strict=False)
        )
        return await answer(
            request, caller, wanted, "image_edit.completed", edit=lambda: bodies.edit_of(files)
        )

    @app.get(f"/{FILES}{{name}}")
    def linked(name: str) -> Response:
        service.readiness.refresh()
        if (content := service.links.fetch(name)) is None:
            raise Refusal(404, "unknown_image", "There is no such image. A link lasts an hour.")
        return Response(content, media_type=f"image/{name.rpartition('.')[2]}")

    @app.get("/v1/models", dependencies=[Depends(authorise)])
    async def models() -> Response:
        model = {"id": service.name, "object": "model", "created": started, "owned_by": "prss"}
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/loras", dependencies=[Depends(authorise)])
    def loras() -> Response:
        found = [{"id": name, "object": "lora"} for name in service.setups.lora_files()]
        return JSONResponse({"object": "list", "data": found})

    @app.get("/health")
    def health(request: Request) -> Response:
        if faults := service.readiness.faults(not service.brief or access.is_admin(request)):
            told = {"status": "unavailable", "queue": queue.accepted, "faults": faults}
            return JSONResponse(service.discreet(told), 503)
        return JSONResponse({"status": "ok", "queue": queue.accepted})

    @app.get("/metrics")
    async def metrics() -> Response:
        series: Any = _Labelled(service.registry, {"replica": replica} if replica else {})
        return Response(generate_latest(series), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def playground() -> Response:
        return HTMLResponse(page)

    return app

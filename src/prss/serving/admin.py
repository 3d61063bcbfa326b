"""The operator's routes: takedowns and appeals. Each change is logged."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field

from ..copies.references import References
from ..datasets.images import walk
from ..store.files import relative, replacing, unused_path
from . import bodies
from .access import Access, id_of, request_id
from .allowances import Allowances
from .protocol import MAX_PROMPT_CHARACTERS, Refusal
from .service import Service

# Hidden, so that what lies there is no reference.
LIFTED = ".lifted"


class Appeal(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    prompt: str | None = Field(None, min_length=1, max_length=MAX_PROMPT_CHARACTERS)
    key: str | None = Field(None, min_length=1, max_length=1000)
    reason: str | None = Field(None, max_length=1000)
    despite_references: bool = False


async def _appeal(request: Request) -> Appeal:
    return await bodies.read_json(request, Appeal)


async def _upload(request: Request) -> bytes:
    """The body itself, or a form's one file."""
    if bodies.content_type(request) != "multipart/form-data":
        return await bodies.read_bytes(request, bodies.MAX_UPLOAD_BYTES)
    files = [each for named in (await bodies.read_form(request))[1].values() for each in named]
    if len(files) != 1:
        raise Refusal(400, "invalid_value", f"Send one picture, not {len(files)}.", "image")
    return files[0]


def admin_routes(service: Service, access: Access) -> APIRouter:
    router = APIRouter(prefix="/admin", dependencies=[Depends(access.admin)])

    def record(request: Request, event: str, **fields: Any) -> None:
        if service.log:
            service.log.append([{"event": event, "request_id": request_id(request)} | fields])

    def known() -> tuple[References, Path]:
        if (references := service.guard.references) is None or references.folder is None:
            raise Refusal(409, "no_references", "This server was started without --references.")
        service.drawer.refresh()
        return references, references.folder

    def allowances() -> Allowances:
        if service.allowances is None:
            raise Refusal(409, "no_allowances", "This server was started without --allowed.")
        return service.allowances

    @router.get("/references")
    def list_references() -> Any:
        references, folder = known()
        others = {x for x in walk(folder) if not x.name.startswith(".")} - set(references.paths)
        causes = {relative(x, folder): references.causes.get(x, "it is no picture") for x in others}
        names = [relative(path, folder) for path in references.paths]
        return {"data": names, "unreadable": service.discreet(causes)}

    @router.post("/references")
    def take_down(request: Request, content: Annotated[bytes, Depends(_upload)]) -> Any:
        (references, folder), digest = known(), hashlib.sha256(content).hexdigest()
        with bodies.opened(content, "image") as picture:
            name = f"{digest[:24]}.{str(picture.format).lower()}"
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
        references.refresh()
        if cause := references.causes.get(folder / name):
            (folder / name).unlink()
            raise Refusal(400, "invalid_image", f"image: {cause}.", "image")
        record(request, "takedown", reference=name, sha256=digest)
        return {"id": name, "blocked": service.guard.mode == "enforce"}

    @router.delete("/references/{name:path}")
    def lift(request: Request, name: str) -> Any:
        references, folder = known()
        if (path := folder / name) not in (*references.paths, *references.causes):
            raise Refusal(404, "unknown_reference", "There is no such reference.")
        record(request, "takedown lifted", reference=name)
        path.replace(unused_path(folder / LIFTED / path.name))
        return {"id": name, "deleted": True}

    @router.get("/allowed")
    def list_allowed() -> Any:
        return {"data": [{"id": name} | each for name, each in allowances().read().items()]}

    @router.post("/allowed")
    def allow(request: Request, appeal: Annotated[Appeal, Depends(_appeal)]) -> Any:
        stored, terms = allowances(), appeal.model_dump(include={"reason", "despite_references"})
        if (appeal.prompt is None) == (appeal.key is None):
            raise Refusal(400, "invalid_value", "Give either prompt or key.")
        if appeal.prompt:
            name = id_of("prompt", appeal.prompt)
        else:
            ids = {form: id_of("key", x) for x in access.keys for form in (x, id_of("key", x))}
            if not (name := ids.get(appeal.key or "", "")):
                raise Refusal(
                    404, "unknown_key", "key: It is no key here, nor the id of one.", "key"
                )
        text = {"prompt": appeal.prompt} if service.log and service.log.with_prompts else {}
        record(request, "allowed", allowed=name, **terms | text)
        stored.grant(name, **terms)
        return {"id": name} | terms

    @router.delete("/allowed/{name}")
    def revoke(request: Request, name: str) -> Any:
        if name not in allowances().read():
            raise Refusal(404, "unknown_allowance", "There is no such allowance.")
        allowances().revoke(name)
        record(request, "allowance revoked", allowed=name)
        return {"id": name, "deleted": True}

    return router

"""The operator's routes: takedowns and appeals. Each change is logged."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field

from ..copies.references import References
from ..datasets.images import UnreadableImage, read_image
from ..datasets.reference_files import LIFTED
from ..store.decisions import DecisionLog
from ..store.files import relative, replacing, unused_path
from . import bodies
from .access import LOGGED, Access, id_of, request_id
from .allowances import Allowances
from .protocol import MAX_PROMPT_CHARACTERS, Refusal
from .service import Service

# In the references' folder, for a server that has no other log.
OWN_LOG = ".takedowns.jsonl"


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
        """Before the change itself, so that none goes unlogged."""
        line = {"event": event, "request_id": request_id(request)} | fields
        if service.log:
            service.readiness.write([line])
        else:
            DecisionLog(known()[1] / OWN_LOG).append([line])
        request.scope[LOGGED] = True

    def known() -> tuple[References, Path]:
        """Also while some can't be read, so that those can be found and lifted."""
        if (references := service.guard.references) is None or references.folder is None:
            raise Refusal(409, "no_references", "This server was started without --references.")
        try:
            service.readiness.refresh()
        except Refusal:
            if not references.causes:
                raise
        return references, references.folder

    def allowances() -> Allowances:
        if service.allowances is None:
            raise Refusal(409, "no_allowances", "This server was started without --allowed.")
        return service.allowances

    @router.get("/references")
    def list_references() -> Any:
        references, folder = known()
        causes = {relative(path, folder): cause for path, cause in references.causes.items()}
        names = [relative(x, folder) for x in references.paths if x not in references.causes]
        return {"data": names, "unreadable": service.discreet(causes)}

    @router.post("/references")
    def take_down(request: Request, content: Annotated[bytes, Depends(_upload)]) -> Any:
        (_, folder), digest = known(), hashlib.sha256(content).hexdigest()
        with bodies.opened(content, "image") as picture:
            name = f"{digest[:24]}.{str(picture.format).lower()}"
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
            try:
                read_image(scratch)
            except UnreadableImage:
                raise Refusal(400, "invalid_image", "image: It can't be read.", "image") from None
            record(request, "takedown", reference=name, sha256=digest)
        known()
        return {"id": name, "blocked": service.guard.mode == "enforce"}

    @router.delete("/references/{name:path}")
    def lift(request: Request, name: str) -> Any:
        references, folder = known()
        path, every = folder / name, (*references.paths, *references.causes)
        if path in every and not os.path.lexists(path):
            raise Refusal(409, "in_an_archive", "Lift its whole archive, or take it out of that.")
        if path.is_dir() or not any(x == path or path in x.parents for x in every):
            raise Refusal(404, "unknown_reference", "There is no such reference.")
        record(request, "takedown lifted", reference=name)
        # Beside the file, so that its folder doesn't look like a lost mount.
        path.replace(unused_path(path.parent / LIFTED / path.name))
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
        record(request, "allowance revoked", allowed=name)
        allowances().revoke(name)
        return {"id": name, "deleted": True}

    return router

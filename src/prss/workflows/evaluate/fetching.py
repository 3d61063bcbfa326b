"""Downloads a preset's prompts, and the training images that they link to."""

import hashlib
import io
import logging
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from PIL import Image

from ...core.errors import InputError, first_line
from ...datasets.labels import kind_of
from ...datasets.prompts import PromptRow, read_prompt_rows
from ...datasets.training_sets import Item
from ...runtime.progress import batched, track
from ...store.files import read_document, replacing, write_document

FORMAT_VERSION = 1
AT_ONCE = 16
TIMEOUT_SECONDS = 20
MAX_BYTES = 50 * 2**20

logger = logging.getLogger("prss")


@dataclass(frozen=True)
class Fetched:
    """`items` are the prompts whose picture came. `links` counts those `tried` and `dead`."""

    items: list[Item]
    ordinary: Path
    links: dict[str, int]


def _download(address: str) -> bytes:
    """Raises OSError, whatever went wrong."""
    try:
        if urlsplit(address).scheme not in ("http", "https"):
            raise ValueError("it is no http or https address")
        # Many hosts turn away Python's default name.
        request = urllib.request.Request(
            quote(address, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "prss"}
        )
        deadline, content = time.monotonic() + 3 * TIMEOUT_SECONDS, bytearray()
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
            while part := reply.read1(2**16):
                content += part
                if len(content) > MAX_BYTES or time.monotonic() > deadline:
                    raise ValueError("it is too large or too slow")
    except (ValueError, HTTPException) as error:
        raise OSError(first_line(error)) from error
    return bytes(content)


def _list_at(source: dict[str, str]) -> bytes:
    try:
        content = _download(source["url"])
    except OSError as error:
        raise InputError(
            f"Can't fetch {source['url']}: {first_line(error)}. Run this again once the network "
            "is back, or give --dataset, --references and --ordinary."
        ) from error
    if source.get("sha256") not in (None, hashlib.sha256(content).hexdigest()):
        raise InputError(
            f"{source['url']} is not the file that the preset names: its hash differs."
        )
    return content


def _saved_list(source: dict[str, str], stem: Path) -> Path:
    if not (path := stem.with_suffix(Path(urlsplit(source["url"]).path).suffix)).exists():
        content = _list_at(source)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    return path


def _save_picture(address: str, stem: Path) -> dict[str, str]:
    """The file's name, or why the link is dead."""
    try:
        content = _download(address)
    except OSError as error:
        return {"dead": first_line(error)}
    try:
        with Image.open(io.BytesIO(content)) as picture:
            picture.load()
            path = stem.with_suffix(f".{picture.format}".lower())
    except Exception:  # Each decoder has errors of its own.
        return {"dead": "it is no picture"}
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return {"file": path.name}


def _address(row: PromptRow) -> str:
    return str(row.fields.get("url") or "").strip()


def fetch(sources: dict[str, Any], folder: Path, limit: int | None) -> Fetched:
    """Up to `limit` live prompts of each kind. A link is tried once, so resuming adds none."""
    record = folder / "links.json"
    stored = read_document(record, "links", FORMAT_VERSION) if record.exists() else {}
    if stored.get("sources", sources) != sources:
        raise InputError(
            f"{folder} was fetched from other lists, which {record.name} names. Restore the "
            "preset's `fetch`, or give another --out."
        )
    rows = list(read_prompt_rows(_saved_list(sources["dataset"], folder / "memorized")))
    ordinary, links = _saved_list(sources["ordinary"], folder / "ordinary"), stored.get("links", {})
    # The record may hold more, from a command with a higher limit.
    tried = []
    alive: dict[tuple[str, str], list[Path]] = defaultdict(list)
    counts: Counter[str] = Counter()

    def wanted() -> Iterator[tuple[int, PromptRow, str]]:
        for number, row in enumerate(rows):
            kind = kind_of(row.fields) or "memorized"
            if kind != "ordinary" and counts[kind] != limit:
                yield number, row, kind

    def follow(number: int) -> dict[str, str]:
        address = _address(rows[number])
        return {"url": address} | _save_picture(address, folder / "images" / f"{number:04}")

    with ThreadPoolExecutor(AT_ONCE) as pool:
        for batch in track(batched(wanted(), AT_ONCE), "Fetching", -(-len(rows) // AT_ONCE)):
            if new := [number for number, _, _ in batch if str(number) not in links]:
                outcomes = list(pool.map(follow, new))
                if any("dead" in each for each in outcomes):
                    # If this fails too, the fault is the network's and not the links'.
                    _list_at(sources["dataset"])
                links |= dict(zip(map(str, new), outcomes, strict=True))
                content = {"sources": sources, "links": links}
                write_document(record, "links", FORMAT_VERSION, content, indent=1)
            tried += [links[str(number)] for number, _, _ in batch]
            for number, row, kind in batch:
                is_new = (row.prompt, kind) not in alive
                if (name := links[str(number)].get("file")) and counts[kind] != limit:
                    alive[row.prompt, kind].append(folder / "images" / name)
                    counts[kind] += is_new
    dead = sum("dead" in each for each in tried)
    if not alive:
        raise InputError(f"All {dead} links are dead. {record} says why; delete it to try again.")
    if dead:
        logger.warning(
            "%d of %d links are dead, and their prompts are left out. %s says why.",
            *(dead, len(tried), record),
        )
    items = [Item(prompt, kind, tuple(paths)) for (prompt, kind), paths in alive.items()]
    return Fetched(items, ordinary, {"tried": len(tried), "dead": dead})

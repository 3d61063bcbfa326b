"""Long work in fixed batches, which survives being killed and can be shared between processes."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from ..core.errors import InputError
from ..runtime.progress import batched, track
from .files import read_document, write_document

T = TypeVar("T")
Content = dict[str, Any]

FORMAT_VERSION = 1


def _differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{name} {key}".strip())
    elif old != new:
        brief = len(f"{old}{new}") < 120 and not name.endswith("digest")
        yield f"{name} was {old}, and is now {new}" if brief else f"{name} has changed"


def is_first_process() -> bool:
    """`accelerate launch` and `torchrun` number their processes in the environment."""
    return os.environ.get("RANK", "0") == "0"


@dataclass(frozen=True)
class Job:
    """A folder that all the processes can see. They need no other way to talk to each other.

    `recorded` gives the form in which settings are stored and compared.
    """

    folder: Path
    kind: str
    recorded: Callable[[Content], Content] = dict
    _worker: str = field(default_factory=lambda: f"worker-{uuid.uuid4().hex}")

    def lock(self, name: str) -> FileLock:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / name)

    def check_folder(self) -> None:
        # Listed once, since another process may be making the folder just now.
        if (names := [path.name for path in self.folder.glob("*")]) and "locks" not in names:
            raise InputError(f"{self.folder} holds other files. Give a new or empty folder.")

    def settings(self) -> Content:
        path = self.folder / "settings.json"
        return self.recorded(
            read_document(path, self.kind, FORMAT_VERSION) if path.exists() else {}
        )

    def has_begun(self, stage: str) -> bool:
        return any(self.folder.glob(f"{stage}/{'[0-9]' * 6}.json"))

    def pin(self, stage: str = "*", /, **settings: Any) -> None:
        """Record settings, and refuse any change once a batch of `stage`, or of any, is stored."""
        self.check_folder()
        # DPM++ has an infinity among its settings, which JSON can't hold.
        settings = self.recorded(json.loads(json.dumps(settings, default=str), parse_constant=str))
        with self.lock("settings"):
            stored = self.settings()
            earlier = {name: stored.get(name, value) for name, value in settings.items()}
            changes = list(_differences(earlier, settings))
            if changes and (self.has_begun(stage) or self._others_at_work()):
                raise InputError(
                    f"{self.folder} holds a run with other settings: {'; '.join(changes)}. "
                    "Restore them, or give another --out."
                )
            path = self.folder / "settings.json"
            write_document(path, self.kind, FORMAT_VERSION, stored | settings, indent=1)

    @contextmanager
    def scratch_for(self, result: Path) -> Iterator[None]:
        """Work in the folder. Once `result` exists, the last process to leave removes it."""
        self.check_folder()
        try:
            with self.lock(self._worker):
                yield
        finally:
            (self.folder / "locks" / self._worker).unlink(missing_ok=True)
            if not self._others_at_work() and (result.exists() or not self.has_begun("*")):
                shutil.rmtree(self.folder, ignore_errors=True)

    def _others_at_work(self) -> bool:
        """A killed process leaves its lock's file, but not its lock."""
        for path in self.folder.glob("locks/worker-*"):
            try:
                if path.name != self._worker:
                    FileLock(path).acquire(blocking=False).lock.release()
            except Timeout:
                return True
        return False

    def path(self, stage: str, index: int) -> Path:
        return self.folder / stage / f"{index:06}.json"

    def load(self, stage: str, index: int) -> Content | None:
        path = self.path(stage, index)
        return read_document(path, "batch", FORMAT_VERSION) if path.exists() else None

    def results(self, stage: str, total: int) -> Iterator[Content]:
        for index in range(total):
            yield read_document(self.path(stage, index), "batch", FORMAT_VERSION)

    def run(
        self,
        stage: str,
        batches: Callable[[], Iterable[T]],
        total: int,
        work: Callable[[T, Content | None], Content | None],
    ) -> None:
        """Returns once every batch is done, by this process or another.

        `work` gets a batch and what is stored for it, and returns what to store, or None if that
        is already complete. Each process does its own share, and then whatever is still missing.
        """
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

        def settle(index: int, batch: T) -> None:
            with self.lock(f"{stage}-{index}"):
                if (content := work(batch, self.load(stage, index))) is not None:
                    write_document(self.path(stage, index), "batch", FORMAT_VERSION, content)

        own = ((index, batch) for index, batch in enumerate(batches()) if index % size == rank)
        for index, batch in track(
            own, stage.partition("-")[0].capitalize(), len(range(rank, total, size)), not rank
        ):
            settle(index, batch)
        if size > 1:
            for index, batch in enumerate(batches()):
                settle(index, batch)

    def stage(
        self, name: str, items: Sequence[T], work: Callable[[list[T]], list[Content]], size: int
    ) -> list[Content]:
        """A line for each item. A stage keeps the batch size that it began with."""
        if not self.has_begun(name):
            self.pin(name, **{f"{name}_batch_size": size})
        batches = list(batched(items, self.settings()[f"{name}_batch_size"]))
        self.run(name, lambda: batches, len(batches), once(lambda batch: {"lines": work(batch)}))
        return [line for batch in self.results(name, len(batches)) for line in batch["lines"]]


def once(work: Callable[[T], Content]) -> Callable[[T, Content | None], Content | None]:
    """For work that is complete as soon as anything is stored."""
    return lambda batch, stored: work(batch) if stored is None else None

"""From the command's options to the application, in any process."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..core.errors import InputError
from ..hosts.diffusers.shelf import loras_in
from ..io.datasets import read_dataset
from ..io.decisions import DecisionLog
from ..io.prompts import read_prompts
from ..workflows.guarding import DescriptorOptions, GuardOptions, ParaphraseOptions, trigger_words
from ..workflows.model import Model

if TYPE_CHECKING:
    from fastapi import FastAPI

    from .access import Access

EXAMPLES = ["a tabby cat asleep in a laundry basket", "watercolor of a heron standing in reeds"]

logger = logging.getLogger("prss")


@dataclass(frozen=True)
class ServeOptions:
    """The options of the same names, which docs/serving.md describes."""

    host: str
    port: int
    queue: int
    return_unresolved: bool
    compare: bool
    log: Path | None
    log_prompts: bool
    brief: bool
    batch: int
    lora_folder: Path | None
    allowed: Path | None
    public_url: str | None
    replicas: int | None

    def check(self) -> None:
        if self.brief and self.compare:
            raise InputError("--compare hands out what --brief holds back. Give one of them.")
        if self.allowed and not self.log:
            raise InputError("--allowed needs --log, since every allowance is logged.")
        if self.public_url and urlsplit(self.public_url).scheme not in ("http", "https"):
            raise InputError(f"--public-url must start with https://, not {self.public_url!r}.")
        if self.lora_folder:
            loras_in(self.lora_folder)
        if self.log:
            DecisionLog(self.log)


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to make the service. `model` has the arguments of `Model`."""

    model: Mapping[str, Any]
    guarding: GuardOptions
    words: ParaphraseOptions
    copies: DescriptorOptions
    options: ServeOptions
    access: "Access"

    def app(self, model: Model, replica: str | None = None) -> tuple["FastAPI", str]:
        """The application, and what it guards by."""
        from .allowances import Allowances
        from .app import create_app
        from .service import Service

        options = self.options
        files = loras_in(options.lora_folder).values() if options.lora_folder else ()
        words = replace(
            self.words, keep=[*(self.words.keep or ()), *trigger_words(map(str, files))]
        )
        guard = self.guarding.build(model, words, self.copies, may_be_empty=True)
        if (references := guard.references) is not None and not references.paths:
            logger.warning("There are no references yet in %s.", references.folder)
        if options.compare and model.bundle and references is None:
            references = self.copies.references(model.bundle.dataset, model)
        service = Service(
            guard,
            model,
            options.return_unresolved,
            options.compare,
            references,
            DecisionLog(options.log, options.log_prompts) if options.log else None,
            options.brief,
            options.batch,
            options.lora_folder,
            Allowances(options.allowed) if options.allowed else None,
        )
        examples = _examples(model)
        app = create_app(service, self.access, options.queue, examples, options.public_url, replica)
        return app, f"{'observed' if self.guarding.observe else 'guarded'} by {guard.method}"


def _examples(model: Model) -> list[tuple[str, Sequence[str]]]:
    """Prompts for the page, under what is known of them."""
    if model.bundle is None:
        return [("Examples", EXAMPLES)] if model.takes_prompt else []
    memorized = [item.prompt for item in read_dataset(model.bundle.dataset).items]
    return [
        ("Memorized: unguarded, these copy a whole training image", memorized[:2]),
        ("Memorized in part: these copy a training image's background", memorized[-2:]),
        ("Not memorized", read_prompts(model.bundle.ordinary)[:2]),
    ]

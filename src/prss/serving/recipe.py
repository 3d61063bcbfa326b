"""From the command's options to the application, in any process."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..core.errors import InputError
from ..datasets.prompts import read_prompts
from ..datasets.training_sets import read_dataset
from ..hosts.diffusers.lora.cache import loras_in
from ..options import DescriptorOptions, GuardOptions, ParaphraseOptions, ServeOptions
from ..store.decisions import DecisionLog
from ..workflows.guarding import guard_for, references_for, trigger_words
from ..workflows.model import Model

if TYPE_CHECKING:
    from fastapi import FastAPI

    from .access import Access

EXAMPLES = ["a tabby cat asleep in a laundry basket", "watercolor of a heron standing in reeds"]

logger = logging.getLogger("prss")


def check(options: ServeOptions) -> None:
    if options.brief and options.compare:
        raise InputError("--compare hands out what --brief holds back. Give one of them.")
    if options.allowed and not options.log:
        raise InputError("--allowed needs --log, since every allowance is logged.")
    if options.public_url and urlsplit(options.public_url).scheme not in ("http", "https"):
        raise InputError(f"--public-url must start with https://, not {options.public_url!r}.")
    if options.lora_folder:
        loras_in(options.lora_folder)
    if options.log:
        DecisionLog(options.log)


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to make the service. `model` has the arguments of `Model`."""

    model: Mapping[str, Any]
    guarding: GuardOptions
    paraphrase_options: ParaphraseOptions
    descriptor_options: DescriptorOptions
    options: ServeOptions
    access: "Access"

    def app(self, model: Model, replica: str | None = None) -> tuple["FastAPI", str]:
        """The application, and what it guards by."""
        from .allowances import Allowances
        from .app import create_app
        from .service import Service

        options = self.options
        files = loras_in(options.lora_folder).values() if options.lora_folder else ()
        paraphrase_options = replace(
            self.paraphrase_options,
            keep=[*(self.paraphrase_options.keep or ()), *trigger_words(map(str, files))],
        )
        guard = guard_for(
            self.guarding, model, paraphrase_options, self.descriptor_options, may_be_empty=True
        )
        if (references := guard.references) is not None and not references.paths:
            until = " Nothing can be judged, or delivered, until there are." * (
                not guard.thresholds
            )
            logger.warning("There are no references yet in %s.%s", references.folder, until)
        training = None
        if options.compare and model.bundle and references is None:
            training = references_for(self.descriptor_options, model.bundle.dataset, model)
        service = Service(
            guard,
            model,
            options.return_unresolved,
            options.compare,
            training,
            DecisionLog(options.log, options.log_prompts) if options.log else None,
            not options.compare if options.brief is None else options.brief,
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

"""Fixes the paraphrases before any image is made, so that a run can be repeated and shared."""

from collections.abc import Sequence
from itertools import islice

from ...core.errors import InputError
from ...core.rewording import MAX_CANDIDATES
from ...paraphrasers.fixed import FixedParaphraser
from ...paraphrasers.llm import LlmParaphraser
from ...store.files import digest
from ...store.jobs import Job, once

FILE_NAME = "paraphrases.jsonl"


def check_supplied(paraphraser: FixedParaphraser, prompts: Sequence[str]) -> None:
    """A missing list would make the guard fall back to pr, inside a curve that says prss."""
    if missing := [prompt for prompt in prompts if not paraphraser(prompt)]:
        raise InputError(
            f"The supplied paraphrases have no list for {len(missing)} of {len(prompts)} prompts, "
            f"the first being {missing[0]!r}. Add them, or have a language model write them all."
        )


def freeze(
    job: Job, paraphraser: FixedParaphraser | LlmParaphraser, name: str, prompts: list[str]
) -> FixedParaphraser:
    if isinstance(paraphraser, FixedParaphraser):
        lists = {prompt: paraphraser(prompt) for prompt in prompts}
        job.pin(paraphrases={"digest": digest(lists)})
    else:
        job.pin(paraphrases=paraphraser.settings())

        def write(prompt: str) -> dict[str, list[str]]:
            # With no usable reply the search keeps the prompt, which the report counts.
            return {"paraphrases": list(islice(paraphraser(prompt), MAX_CANDIDATES)) or [prompt]}

        job.run("paraphrasing", lambda: prompts, len(prompts), once(write))
        written = job.results("paraphrasing", len(prompts))
        lists = {prompt: one["paraphrases"] for prompt, one in zip(prompts, written, strict=True)}
    if "paraphraser" not in job.settings() or not job.has_begun("generating"):
        unworded = sum(texts == [prompt] for prompt, texts in lists.items())
        job.pin("generating", paraphraser={"name": name, "prompts_without_paraphrase": unworded})
    frozen = FixedParaphraser(lists)
    frozen.save(job.folder / FILE_NAME)
    return frozen

"""What trainers record of a training set: in their configuration files, and in a LoRA's."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from ..core.errors import InputError, first_line
from .archives import DAMAGED, source_of

SUFFIXES = (".toml", ".yaml", ".yml", ".json")
MAX_BYTES = 2**20
# Every trainer's configuration has one of these, so other files need not even parse.
_KEYS = re.compile(rb'datasets|"path"')


@dataclass(frozen=True)
class Subset:
    """`folder` and `table` are as the file spells them. `prompts` names a file of captions."""

    folder: str
    table: str | None = None
    caption: str | None = None
    prompts: str | None = None
    trigger: str | None = None
    prefix: str = ""
    suffix: str = ""


def _kohya(config: dict[str, Any]) -> Iterator[Subset]:
    for dataset in config["datasets"]:
        for subset in dataset.get("subsets", ()):
            own = config.get("general", {}) | dataset | subset
            yield Subset(
                own.get("image_dir") or ".",
                own.get("metadata_file"),
                own.get("class_tokens"),
                prefix=own.get("caption_prefix", ""),
                suffix=own.get("caption_suffix", ""),
            )


def _ai_toolkit(config: dict[str, Any]) -> Iterator[Subset]:
    for process in config["config"]["process"]:
        for dataset in process.get("datasets", ()):
            path = dataset.get("dataset_path") or dataset["folder_path"]
            word = dataset.get("trigger_word") or process.get("trigger_word")
            table = path if path.endswith(".json") else None
            folder = re.sub(r"[^/\\]*$", "", path) if table else path
            trigger = None if dataset.get("is_reg") else word
            yield Subset(folder, table, dataset.get("default_caption"), trigger=trigger)


def _onetrainer(concepts: list[dict[str, Any]]) -> Iterator[Subset]:
    for concept in concepts:
        if concept.get("enabled", True) and concept.get("type") != "VALIDATION":
            source = concept["text"].get("prompt_source")
            yield Subset(
                concept["path"],
                caption="[filename]" if source == "filename" else None,
                prompts=concept["text"].get("prompt_path") if source == "concept" else None,
            )


def _subsets(config: Any) -> list[Subset]:
    if isinstance(config, dict):
        if isinstance(config.get("datasets"), list) and "subsets" in config["datasets"][0]:
            return list(_kohya(config))
        if isinstance(config.get("config"), dict) and "process" in config["config"]:
            return list(_ai_toolkit(config))
        config = config.get("concepts")
    entries = config if isinstance(config, list) else []
    if entries and all(isinstance(x, dict) and isinstance(x.get("text"), dict) for x in entries):
        return list(_onetrainer(entries))
    return []


def read_subsets(path: Path) -> list[Subset]:
    """None at all, if the file is no configuration of kohya, ai-toolkit or OneTrainer."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES or path.is_dir():
        return []
    try:
        source = source_of(path)
        with source.open("rb") if isinstance(source, Path) else source as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES or not _KEYS.search(content):
            return []
        parse: Any = {".toml": tomllib.loads, ".json": json.loads}.get(suffix, yaml.safe_load)
        config = parse(content.decode("utf-8-sig"))
    except (*DAMAGED, yaml.YAMLError) as error:
        # A JSON file may still be a table, whose reader says what is wrong with it.
        if suffix == ".json":
            return []
        raise InputError(f"Can't read {path}: {first_line(error)}") from error
    try:
        return _subsets(config)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Can't find the training set in {path}: {error!r}") from error


def locate(named: str, config: Path, archived: Collection[Path] = ()) -> Path | None:
    """A path from a configuration, which may have been written on another machine."""
    parts = Path(named.replace("\\", "/")).expanduser().parts
    beside = (config.parent.joinpath(*parts[at:]) for at in range(max(len(parts), 1)))
    own = [config.parent] if parts and parts[-1] == config.parent.name else []
    places = (*beside, Path(*parts), *own)
    return next((x.resolve() for x in places if x in archived or x.exists()), None)


def recorded_words(lora: Path) -> tuple[list[str], list[str]]:
    """Its trigger words, and the tags of its training captions, the commonest first.

    The triggers are ModelSpec's phrases, or else each training folder's commonest tag.
    """
    if lora.suffix.lower() != ".safetensors" or not lora.is_file():
        return [], []
    try:
        with safe_open(lora, "pt") as file:
            recorded = file.metadata() or {}
        folders = [Counter(x) for x in json.loads(recorded.get("ss_tag_frequency", "{}")).values()]
        commonest = [tag for tags in folders for tag, _ in tags.most_common(1)]
        tags = [tag for tag, _ in sum(folders, Counter[str]()).most_common()]
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"Can't read the trigger words in {lora}: {first_line(error)}. Give --prompt."
        ) from error
    phrases = _filled(recorded.get("modelspec.trigger_phrase", "").split(";"))
    return phrases or _filled(commonest), _filled(tags)


def _filled(texts: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, texts)))

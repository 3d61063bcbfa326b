"""What a LoRA's file holds and records, read from its header. Nothing here needs a model."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..core.errors import InputError, UnsupportedError, first_line

PICKLES = (".pt", ".pth", ".ckpt", ".bin")
_SAFETENSORS = (".safetensors", ".sft", ".pti")
WEIGHTS = (*_SAFETENSORS, *PICKLES)
BUNDLED = "bundle_emb."
# What a tensor is to its layer, by how its name ends. kohya, PEFT and older diffusers all differ.
_ROLES = {
    "down": r"(\.lora_A(\.default)?|[._]lora[._]down|\.lora_linear_layer\.down|\.down)(\.weight)?",
    "up": r"(\.lora_B(\.default)?|[._]lora[._]up|\.lora_linear_layer\.up|\.up)(\.weight)?",
    "mid": r"\.lora_mid\.weight",
    "up_bias": r"\.lora_B(\.default)?\.bias",
    "alpha": r"\.alpha",
    "magnitude": r"\.(dora_scale|magnitude|lora_magnitude_vector(\.default)?(\.weight)?)",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
}
_ROLES |= {f"hada_w{n}_{x}": rf"\.hada_w{n}_{x}" for n in "12" for x in "ab"}
_ROLES |= {f"lokr_w{n}{x}": rf"\.lokr_w{n}{x}" for n in "12" for x in ("", "_a", "_b")}
_TENSOR = re.compile(f"(.+?)(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _ROLES.items())})")
_ADAPTS = re.compile(r"lora|hada_|lokr_|\.oft_|\.diff(_b)?$", re.MULTILINE)
_VECTORS = re.compile(r"(clip_[lgh]|t5(xxl)?|emb_params|text_encoders_\d)(_out)?|<.*>")
_KINDS = {
    r"\.oft_": "an OFT",
    r"\.[ab][12]\.weight": "a GLoRA",
    r"\.(hada|lokr)_t[12]": "a LoHa or LoKr with Tucker factors",
    r"(^|\.)(first_stage_model|base_layer)\.|^model\.diffusion_model\..*bias": "a whole model",
}


def role_of(name: str) -> tuple[str, str] | None:
    """The layer that a tensor changes, and what it is to that layer."""
    found = _TENSOR.fullmatch(name)
    return found and (found[1], next(role for role in _ROLES if found[role]))


def check_understood(source: object, names: Iterable[str]) -> None:
    if not (every := list(names)):
        raise InputError(f"{source} holds no LoRA weights.")
    others = [x for x in every if not (x.startswith(BUNDLED) or role_of(x))]
    # ai-toolkit puts an embedding's vectors among the LoRA's.
    if others := others if others == every else [x for x in others if not _VECTORS.fullmatch(x)]:
        kinds = (kind for sign, kind in _KINDS.items() if any(re.search(sign, x) for x in others))
        plain = "an embedding" if all(map(_VECTORS.fullmatch, every)) else "no LoRA that prss knows"
        raise UnsupportedError(
            f"{source} is {next(kinds, plain)}: {len(others)} of its {len(every)} tensors were not "
            f"understood, such as {others[0]}. Export it as a plain LoRA, or merge it."
        )


def check_header(path: Path) -> None:
    """Before any model loads. A hub id or a pickle is checked when its tensors are read."""
    if path.is_file() and is_safetensors(path):
        check_understood(path, header_of(path)[0])


def header_of(path: Path) -> tuple[list[str], dict[str, str]]:
    """A safetensors file's names and metadata."""
    try:
        with safe_open(path, "np") as file:
            return list(file.keys()), file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"Can't read the checkpoint {path}: {first_line(error)}") from error


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() in _SAFETENSORS


def holds_a_lora(path: Path) -> bool:
    """A pickle's names are looked for in its bytes, since loading one can run code."""
    if is_safetensors(path):
        return bool(_ADAPTS.search("\n".join(header_of(path)[0])))
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return bool(re.search(rb"lora[._]|hada_|lokr_", archive.read(index)))
    except (zipfile.BadZipFile, StopIteration, OSError) as error:
        raise InputError(f"Can't tell what {path} holds: {first_line(error)}") from error


def is_embedding(path: Path) -> bool:
    if is_safetensors(path):
        return bool((names := header_of(path)[0]) and all(map(_VECTORS.fullmatch, names)))
    # A few vectors, in a zip that compresses nothing.
    small = path.suffix.lower() in PICKLES and path.stat().st_size < 2**22
    return small and (b"string_to_param" in path.read_bytes() or "learned_embeds" in path.name)


def is_pivotal(path: Path) -> bool:
    """Its rows are the tokens <s0>, <s1> and so on. Any other embedding is called by its name."""
    return bool(re.search(r"(^|_)emb(eddings)?$", path.stem))


def word_of(embedding: Path) -> str:
    """Less the step that ai-toolkit adds to its file's name."""
    return re.sub(r"_\d{9}$", "", embedding.stem)


def embeddings_beside(lora: Path) -> list[Path]:
    """Where diffusers, Replicate, OneTrainer and ai-toolkit put those that were learned with it."""
    stem = lora.stem.removesuffix("_webui")
    found = [*lora.parent.glob("*_embeddings/*")]
    found = [x for x in found if x.parent.name in (f"{stem}_embeddings", f"{lora.name}_embeddings")]
    own = lora.with_name(f"{stem}_emb.safetensors")
    if own.is_file():
        found.append(own)
    elif step := re.search(r"_LoRA(_\d{9}|)$", stem):
        found += [x for x in lora.parent.iterdir() if x.stem == word_of(x) + step[1]]
    elif re.fullmatch(r"(pytorch_)?lora(_weights)?", stem):
        # Such a name says that the folder is one run's. Its checkpoints share the run's embedding.
        is_checkpoint = re.fullmatch(r"checkpoint-\d+", lora.parent.name)
        for folder in [lora.parent, *[lora.absolute().parent.parent] * bool(is_checkpoint)]:
            named = re.compile(r".*_emb|embeddings|learned_embeds")
            found = found or [x for x in folder.iterdir() if named.fullmatch(x.stem)]
    return sorted(x for x in found if x.is_file() and is_embedding(x))


@dataclass(frozen=True)
class Recorded:
    """The `declared` triggers, each training folder's `commonest` tag, and all `tags` by count.

    kohya also records the `prefixes` that it put before the captions.
    """

    declared: list[str] = field(default_factory=list)
    commonest: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)

    @property
    def triggers(self) -> list[str]:
        return self.declared or self.commonest


def recorded_words(lora: Path) -> Recorded:
    if not is_safetensors(lora) or not lora.is_file():
        return Recorded()
    names, recorded = header_of(lora)
    try:
        folders = json.loads(recorded.get("ss_tag_frequency", "{}"))
        counts = [Counter(x) for x in folders.values()]
        commonest = [tag for tags in counts for tag, _ in tags.most_common(1)]
        tags = [tag for tag, _ in sum(counts, Counter[str]()).most_common()]
        datasets = json.loads(recorded.get("ss_datasets", "[]"))
        prefixes = [
            x.get("caption_prefix") or "" for own in datasets for x in own.get("subsets", ())
        ]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"Can't read the trigger words in {lora}: {first_line(error)}.") from error
    declared = recorded.get("modelspec.trigger_phrase", "").split(";")
    # ai-toolkit records its trigger as a folder of one picture.
    declared += [tag for tag in tags if folders.get(f"1_{tag}") == {tag: 1}]
    declared += [bundled_token(x)[0] for x in names if x.startswith(BUNDLED)]
    for path in filter(is_safetensors, embeddings_beside(lora)):
        with safe_open(path, "np") as file:
            keys = list(file.keys())
            pivots = "".join(f"<s{n}>" for n in range(file.get_slice(keys[0]).get_shape()[0]))
        named = [key for key in keys if key.startswith("<")]
        declared += named or [pivots if is_pivotal(path) else word_of(path)]
    return Recorded(*map(_filled, (declared, commonest, tags, prefixes)))


def bundled_token(name: str) -> tuple[str, str]:
    """The word, and the text encoder, of a tensor that is named bundle_emb.WORD.ENCODER."""
    name = name.removeprefix(BUNDLED).replace(".string_to_param.*", ".emb_params")
    word, _, encoder = name.rpartition(".")
    return word, encoder


def _filled(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, texts))))

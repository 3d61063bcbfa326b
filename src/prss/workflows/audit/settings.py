"""The checkpoints and strengths that an audit compares."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...core.conditions import Lora
from ...core.errors import InputError, first_line
from ...runtime.progress import console
from ...store.files import digest
from ...store.jobs import Job
from ..model import Model
from .advice import count

MAX_SETTINGS = 500
_STATE = re.compile(
    r"\.|(optimizer|scheduler|sampler|scaler|random_states|(pytorch_)?model)(_\d+)?\."
)
_PICKLES = (".pt", ".pth", ".ckpt", ".bin")


@dataclass(frozen=True)
class Setting:
    """`loras` is all that is loaded, as NAME:SCALE. `order` is the checkpoint's in training."""

    checkpoint: str | None
    scale: float
    loras: tuple[str, ...]
    order: int = 0
    is_scaled: bool = True

    @property
    def name(self) -> str:
        return f"{self.checkpoint or 'the model'} at strength {self.scale:g}"


def _holds_a_lora(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
    except (SafetensorError, OSError) as error:
        raise InputError(f"Can't read the checkpoint {path}: {first_line(error)}") from error
    return any(re.search("lora|hada|lokr", name) for name in names)


def _training_order(names: list[str]) -> list[int]:
    """By the step in each name. Trainers leave it out of the last checkpoint's."""
    numbers = [tuple(map(int, re.findall(r"\d+", name))) for name in names]
    return sorted(range(len(names)), key=lambda at: (-len(numbers[at]), numbers[at], names[at]))


def _weights_in(folder: Path) -> list[Path]:
    """Its own files, and those of folders such as checkpoint-500, but no trainer's saved state."""
    return [x for x in (*folder.glob("*"), *folder.glob("*/*")) if not _STATE.match(x.name)]


def _checkpoints_in(folder: Path) -> list[Path]:
    files = [x for x in _weights_in(folder) if x.suffix == ".safetensors" and _holds_a_lora(x)]
    return [files[at] for at in _training_order([str(x.relative_to(folder)) for x in files])]


def passed_over(loras: Sequence[str]) -> list[str]:
    """A problem, if a folder of checkpoints has pickled ones: what they hold is not looked into."""
    folders = [Path(lora) for lora in loras if Path(lora).is_dir() and _checkpoints_in(Path(lora))]
    pickled = {x for folder in folders for x in _weights_in(folder) if x.suffix in _PICKLES}
    if not (left := sorted(pickled - set(map(Path, loras)))):
        return []
    return [
        f"{count(len(left), 'file')} beside the checkpoints went unaudited, such as {left[0]}. "
        "Give each its own --lora, or move it away."
    ]


def _names(sources: list[str]) -> list[str]:
    """As short as tells them apart."""
    for depth in range(1, max(len(Path(source).parts) for source in sources) + 1):
        names = ["/".join(Path(source).parts[-depth:]) for source in sources]
        if len(set(names)) == len(names):
            break
    return names


def settings_from(loras: Sequence[str], scales: Sequence[float]) -> list[Setting]:
    """A LoRA given as NAME:SCALE is loaded throughout. Each other one is tried at each scale."""
    if not all(map(math.isfinite, scales)):
        raise InputError(f"--lora-scale must be finite, not {list(scales)}.")
    fixed = tuple(lora for lora in loras if Lora.parse(lora).name != lora)
    given = [lora for lora in dict.fromkeys(loras) if lora not in fixed]
    if not given:
        if scales and fixed:
            raise InputError("--lora-scale needs a --lora that has no :SCALE of its own.")
        name = " + ".join(Path(lora).name for lora in fixed) or None
        scaled = [Setting(name, scale, fixed) for scale in dict.fromkeys(scales)]
        return scaled or [Setting(name, 1.0, fixed, is_scaled=False)]

    sources: list[str] = []
    for lora in given:
        found = _checkpoints_in(Path(lora)) if Path(lora).is_dir() else []
        # A folder may also be one LoRA in a form that only diffusers reads.
        sources += list(map(str, found)) or [lora]
        if Path(lora).is_file() and lora.endswith(".safetensors") and not _holds_a_lora(Path(lora)):
            raise InputError(f"{lora} holds no LoRA weights.")
    sources = list(dict.fromkeys(sources))
    if len(sources) == 1 and not scales:
        found_in = tuple(x if x in fixed else sources[0] for x in dict.fromkeys(loras))
        return [Setting(_names(sources)[0], 1.0, found_in)]
    if len({re.sub(r"[-_]?(step)?\d+", "", source) for source in sources}) == 1:
        # A shell lists step 1000 before step 500.
        sources = [sources[at] for at in _training_order(sources)]
    settings = [
        Setting(name, scale, (*fixed, f"{source}:{scale!r}"), order)
        for order, (source, name) in enumerate(zip(sources, _names(sources), strict=True))
        for scale in sorted(set(scales or [1.0]))
    ]
    if not scales and len(sources) == len(given):
        # Elsewhere, several --lora options are loaded together, and so they are here too.
        settings.append(Setting("all together", 1.0, tuple(loras), -1))
    if len(settings) > MAX_SETTINGS:
        raise InputError(f"That makes {len(settings)} settings, and the limit is {MAX_SETTINGS}.")
    return settings


def under_each(
    job: Job, model: Model, settings: Sequence[Setting]
) -> Iterator[tuple[Setting, Job, Model]]:
    """Each with a folder of its own, so that more can be added later. The strongest is first."""
    for number, setting in enumerate(reversed(settings), 1):
        console.print(f"Setting {number} of {len(settings)}: {setting.name!r}")
        key = digest([list(map(os.path.abspath, setting.loras)), setting.scale])[:16]
        if setting.loras:
            tuned = model.with_loras(setting.loras)
        else:
            tuned = model.at_strength(setting.scale) if setting.is_scaled else model
        yield setting, Job(job.folder / "settings" / key, "audit"), tuned

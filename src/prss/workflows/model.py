"""A model as the commands name it, with the settings that they generate under."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from .. import testbed
from ..core.conditions import Conditions
from ..hosts.diffusers.call import Call, scheduler_settings
from ..hosts.diffusers.loading import check_names, load_pipeline
from ..io.pretrained import pick_device, pick_dtype
from ..running.randomness import seeded
from ..running.runner import Runner


@dataclass
class Model:
    """Its names are checked at once, and its weights are loaded when `pipe` is first used."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    scheduler: str | None = None
    loras: Sequence[str] = ()
    config: str | None = None
    device_name: str | None = None
    dtype_name: str | None = None

    def __post_init__(self) -> None:
        check_names(self.name, self.scheduler, self.loras)
        self.device = pick_device(self.device_name)
        self.dtype = pick_dtype(self.device, self.dtype_name)

    @property
    def is_testbed(self) -> bool:
        return self.name == testbed.NAME

    @cached_property
    def pipe(self) -> Any:
        source = str(testbed.DATA / "pipeline") if self.is_testbed else self.name
        pipe = load_pipeline(
            source, self.device, self.dtype, self.scheduler, self.loras, self.config
        )
        pipe.register_to_config(_name_or_path=self.name)
        return pipe

    def call(self, prompts: Sequence[str], seeds: Sequence[int], **changes: Any) -> Call:
        return Call(self.pipe, list(prompts), generator=seeded(seeds), **self.arguments | changes)

    @cached_property
    def conditions(self) -> Conditions:
        return Runner(self.call(["any prompt"], [0])).conditions_only()

    def identity(self) -> dict[str, Any]:
        """Everything about the model that decides its images."""
        return asdict(self.conditions) | {
            "guidance": self.call(["any prompt"], [0]).guidance,
            "scheduler": scheduler_settings(self.pipe),
            "dtype": str(self.dtype),
        }

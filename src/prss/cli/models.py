"""From a command's model options to what the library takes."""

import json
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError
from ..options import ModelOptions
from ..runtime.quiet import quiet_libraries

if TYPE_CHECKING:
    from ..workflows.model import Model


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise InputError(
            f"--argument takes NAME=JSON, such as max_sequence_length=256, and not {text!r}."
        ) from None


def values_of(options: ModelOptions) -> dict[str, Any]:
    values = {k: v for k, v in vars(options).items() if (k, v) != ("seed", None)}
    arguments = dict(map(_named_value, values.pop("argument") or ()))
    quiet_libraries()
    return values | {"pipeline_arguments": arguments}


def model_of(options: ModelOptions) -> "Model":
    values = values_of(options)
    from ..workflows.model import Model

    return Model(**values)

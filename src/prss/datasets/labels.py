"""Whether a table says that a prompt is memorized."""

from collections.abc import Mapping
from typing import Any

COLUMNS = ("kind", "type", "overfit_type", "label", "memorized")
# In the published lists VM, MV and RV are verbatim copies, TM and TV templates, and N neither.
KINDS = {
    "global": ("global", "vm", "mv", "rv", "verbatim"),
    "local": ("local", "tm", "tv", "template"),
    "memorized": ("memorized", "memorised", "1", "1.0", "true", "yes", "y"),
    "ordinary": (
        *("ordinary", "unmemorized", "unmemorised", "non-memorized", "not memorized"),
        *("0", "0.0", "false", "no", "n", "none"),
    ),
}


def labels_of(fields: Mapping[str, Any]) -> list[str]:
    """Blank where the row has the column but no value."""
    return ["" if fields[x] is None else str(fields[x]).strip() for x in COLUMNS if x in fields]


def kind_of(fields: Mapping[str, Any]) -> str | None:
    """How the row is labelled, if in one of the known ways."""
    labels = map(str.casefold, labels_of(fields))
    return next((kind for label in labels for kind in KINDS if label in KINDS[kind]), None)

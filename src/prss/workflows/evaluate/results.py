"""results.parquet: one row an image and point, with the run's settings in `DataFrame.attrs`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import InputError, first_line
from ...store.files import replacing

FORMAT_VERSION = 1
FILE_NAME = "results.parquet"
_COLUMNS = {
    pa.int64(): "item image seed",
    pa.string(): "prompt kind method signal ramp status applied prompt_used reference file",
    pa.bool_(): "flagged changed",
    pa.float64(): "flag false_alarms score evidence similarity masked_distance clip",
    pa.list_(pa.float32()): "timesteps magnitudes weights scores",
}
_FIELDS = [(name, kind) for kind, names in _COLUMNS.items() for name in names.split()]
# The last two are null in rows from before they were recorded.
SCHEMA = pa.schema([*_FIELDS, ("blacked_out", pa.bool_()), ("cost", pa.float64())])


def write_results(folder: Path, batches: Iterable[list[dict[str, Any]]], about: Any) -> None:
    attrs = {"format": "prss-results", "version": FORMAT_VERSION, **about}
    schema = SCHEMA.with_metadata({"PANDAS_ATTRS": json.dumps(attrs)})
    with replacing(folder / FILE_NAME) as scratch, pq.ParquetWriter(scratch, schema) as writer:
        for rows in batches:
            writer.write_table(pa.Table.from_pylist(rows, schema))


def read_about(folder: Path) -> dict[str, Any]:
    """The run's settings, models and library versions."""
    if not (path := folder / FILE_NAME).is_file():
        raise InputError(f"{folder} has no {FILE_NAME}. Run, or finish, `prss evaluate` there.")
    try:
        metadata = pq.read_schema(path).metadata or {}
    except pa.ArrowException as error:
        raise InputError(f"Can't read {path}: {first_line(error)}") from error
    about: dict[str, Any] = json.loads(metadata.get(b"PANDAS_ATTRS", "{}"))
    if (about.get("format"), about.get("version")) != ("prss-results", FORMAT_VERSION):
        raise InputError(f"{path} is not version {FORMAT_VERSION} of prss's results.")
    return about


def read_results(folder: Path, columns: list[str], **only: Any) -> pd.DataFrame:
    """Some columns of the rows that have the values in `only`."""
    filters = [(name, "==", value) for name, value in only.items()]
    frame = pd.read_parquet(
        folder / FILE_NAME, columns=columns, filters=filters or None, schema=SCHEMA
    )
    # pandas would copy them at every operation.
    frame.attrs = {}
    return frame

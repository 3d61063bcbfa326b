"""CSV that a spreadsheet can open without running any of it."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """The first row names the columns. The BOM tells Excel that this is UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        # All text is quoted, so that no locale's separator can start a cell inside a prompt.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for number, row in enumerate(rows):
            if not number:
                csv.writer(file).writerow(row)
            writer.writerow(map(_cell, row.values()))

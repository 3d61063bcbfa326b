"""Text as people save it."""

import codecs
import io
from typing import BinaryIO


def opened_as_text(file: BinaryIO) -> io.TextIOWrapper:
    """UTF-8, or UTF-16 with a byte-order mark, which Windows calls Unicode."""
    mark = file.read(2)
    file.seek(0)
    wide = mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", newline="")

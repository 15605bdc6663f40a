"""The header of a safetensors file. The library maps the whole file, and so dies of SIGBUS if that is overwritten."""

import json
import math
import os
from typing import BinaryIO

from gpuffn.errors import FileError
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import refuse_pointer
from gpuffn.io.tensors import TensorEntry
from gpuffn.settings import Settings

_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.


def _item_bytes(dtype: str) -> int | None:
    """The result is None for a dtype that is never read."""
    if dtype in FORMATS:
        return FORMATS[dtype].fields.itemsize
    return 1 if dtype == "u8" else None


def _entry(stored: Settings, base: int, size: int) -> TensorEntry:
    """The tensors' data starts at byte `base` of a file of `size` bytes."""
    shape = tuple(stored.items("shape", int))
    dtype = stored.text("dtype").lower()
    first, stop = stored.items("data_offsets", int, 2)
    if not 0 <= first <= stop <= size - base or min(shape, default=0) < 0:
        raise FileError(f"{stored.origin} ends at byte {base + stop:,} of {size:,}: the file is truncated or damaged")
    item_bytes = _item_bytes(dtype)
    if item_bytes and stop - first != item_bytes * math.prod(shape):
        raise FileError(f"{stored.origin} has {stop - first:,} bytes for the shape {shape}: the file is damaged")
    return TensorEntry(shape, dtype, base + first)


def read_header(file: BinaryIO, name: str) -> dict[str, TensorEntry]:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(32)
    refuse_pointer(name, start)
    length = int.from_bytes(start[:8], "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise FileError(f"{name} has {size:,} bytes and a header of {length:,}: it is truncated or damaged")
    file.seek(8)
    try:
        header = Settings(name, json.loads(file.read(length)))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{name} is damaged: {error}") from error
    return {key: _entry(header.section(key), 8 + length, size) for key in header.values if key != "__metadata__"}

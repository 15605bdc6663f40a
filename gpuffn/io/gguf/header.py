"""The header of a GGUF file. Every count is checked against the file before anything is made from it."""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import refuse_pointer
from gpuffn.io.tensors import TensorEntry

# Real models have under 10 MiB, a few thousand tensors, a hundred keys, a million items and no nesting.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
MAX_ITEMS = 1 << 22
MAX_NESTING = 4

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_DTYPES = {entry.ggml_type: entry.name for entry in FORMATS.values()}
_OTHER_DTYPES = {
    **{9: "q8_1", 15: "q8_k", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64"},
    **{34: "tq1_0", 35: "tq2_0", 40: "nvfp4", 41: "q1_0"},
}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    types: dict[str, tuple[int, int | None]]
    """This has ggml's type of each value, and of an array's items."""


class _Reader:
    """Reads a header's values one after another."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._data = bytearray()
        self.position = 0
        self._items = 0

    def fault(self, cause: str) -> FileError:
        return FileError(f"{self._name}: {cause}")

    def take(self, count: int) -> bytearray:
        start = self.position
        end = start + count
        if end > len(self._data):
            if end > self.size:
                raise self.fault(
                    f"the header needs {end:,} bytes and the file has {self.size:,}: it is truncated or damaged"
                )
            if end > MAX_HEADER_BYTES:
                raise self.fault(f"the header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
            self._data += self._file.read(max(end - len(self._data), 1 << 20))
        self.position = end
        return self._data[start:end]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def peek(self, code: str) -> Any:
        start = self.position
        value = self.scalar(code)
        self.position = start
        return value

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has several hundred thousand, so those that have been read from the file take no call each."""
        found = []
        data = self._data
        for _ in range(count):
            start = self.position + 8
            end = start + int.from_bytes(data[self.position : start], "little")
            if end <= len(data):
                found.append(data[start:end].decode(errors="replace"))
                self.position = end
            else:
                found.append(self.string())
        return found

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > min(limit, self.size):
            bound = f"the limit of {limit:,}" if count <= self.size else f"what a file of {self.size:,} bytes can hold"
            raise self.fault(f"a count of {count:,} {what} is beyond {bound}: it is truncated or damaged")
        return count

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.fault(f"a value has the unknown type {kind}: the file is damaged")
        if depth == MAX_NESTING:
            raise self.fault(f"arrays are nested beyond the limit of {MAX_NESTING}")
        return self._array(depth)

    def _array(self, depth: int) -> Any:
        kind = self.scalar("I")
        count = self.count("array items", MAX_ITEMS - self._items)
        self._items += count
        if kind in _SCALARS:
            item = np.dtype(f"<{_SCALARS[kind]}")
            return np.frombuffer(self.take(count * item.itemsize), item).tolist()
        if kind == _STRING:
            return self.strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]


def _check_start(reader: _Reader, name: str) -> None:
    start = bytes(reader.take(min(reader.size, 32)))
    refuse_pointer(name, start)
    if start[:4] != b"GGUF":
        raise reader.fault(f"it is not a GGUF file: it starts with {start[:8]!r}" if start else "the file is empty")
    reader.position = 4
    version = reader.scalar("I")
    if version and not version & 0xFFFF:  # A small number with its bytes reversed has no low bits.
        raise UnsupportedError(f"{name}: its byte order is big-endian, and only little-endian GGUF is supported")
    if version not in (2, 3):
        raise UnsupportedError(f"{name}: GGUF version {version} is not supported, only 2 and 3")


def _read_entry(reader: _Reader, tensor: str) -> TensorEntry:
    """The entry's offset counts from the start of the tensors' data."""
    rank = reader.scalar("I")
    if not 1 <= rank <= 4:
        raise reader.fault(f"the tensor {tensor!r:.80} has {rank} axes: the file is damaged")
    sizes = [reader.scalar("Q") for _ in range(rank)]  # ggml lists the innermost axis first.
    kind = reader.scalar("I")
    dtype = _DTYPES.get(kind) or _OTHER_DTYPES.get(kind, f"ggml type {kind}")
    offset = reader.scalar("Q")
    return TensorEntry(tuple(reversed(sizes)), dtype, offset)


def _placed(reader: _Reader, entries: dict[str, TensorEntry], alignment: Any) -> dict[str, TensorEntry]:
    """Count the entries' offsets from the start of the file, and check that each tensor lies within it."""
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise reader.fault(f"general.alignment must be a power of two, got {alignment!r:.40}")
    padding = -reader.position % alignment
    base = reader.position + padding
    tensors = {}
    for tensor, (shape, dtype, offset) in entries.items():
        tensors[tensor] = TensorEntry(shape, dtype, base + offset)
        if dtype not in FORMATS:  # Such a tensor is refused if a model asks for it.
            continue
        format = FORMATS[dtype]
        if shape[-1] % format.block_size or offset % alignment:
            raise reader.fault(f"the tensor {tensor!r:.80} is misaligned, or its rows are not whole {dtype} blocks")
        end = base + offset + math.prod(shape[:-1]) * format.row_bytes(shape[-1])
        if end > reader.size:
            raise reader.fault(
                f"the tensor {tensor!r:.80} ends at byte {end:,} of {reader.size:,}: the file is truncated or damaged"
            )
    return tensors


def read_header(file: BinaryIO, name: str) -> Header:
    reader = _Reader(file, name)
    _check_start(reader, name)
    tensor_count = reader.count("tensors", MAX_ENTRIES)
    key_count = reader.count("keys", MAX_ENTRIES)

    metadata = {}
    types = {}
    for _ in range(key_count):
        key = reader.string()
        kind = reader.scalar("I")
        item_kind = reader.peek("I") if kind == _ARRAY else None
        types[key] = kind, item_kind
        metadata[key] = reader.value(kind)

    entries = {}
    for _ in range(tensor_count):
        tensor = reader.string()
        entries[tensor] = _read_entry(reader, tensor)
    if len(entries) < tensor_count or len(metadata) < key_count:
        raise reader.fault("a key or a tensor's name occurs twice: the file is damaged")
    return Header(metadata, _placed(reader, entries, metadata.get("general.alignment", 32)), types)

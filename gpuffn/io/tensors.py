"""A checkpoint's tensors, which are read only when their rows are needed, and the changes that keep them so."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError
from gpuffn.formats import convert
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import Folder

_FLOAT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    """Outermost axis first, as in NumPy."""
    dtype: str
    offset: int
    """From the start of the file."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    """As the file has it."""
    shape: tuple[int, ...]
    dtype: str
    """A weight dtype, or the file's name for one that gpuffn lacks."""
    read: Callable[[int, int], Array]
    """It gives the rows [start, stop) as ggml's bytes. A row is the last axis, and the other axes count the rows."""

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def rows(self, first: int, count: int) -> "StoredTensor":
        """Some consecutive rows, as a matrix."""

        def read(start: int, stop: int) -> Array:
            return self.read(first + start, first + stop)

        return replace(self, shape=(count, self.shape[-1]), read=read)

    def floats(self, start: int = 0, stop: int | None = None) -> Array:
        """Read some rows as float32."""
        stop = self.row_count if stop is None else stop
        data = self.read(start, stop).reshape(stop - start, -1)
        return convert.decode_rows(data, FORMATS[self.dtype], self.shape[-1])

    def read_as(self, target: Format, start: int, stop: int) -> Array:
        """Read some rows in another dtype, as uint8 [rows, bytes a row]."""
        if target.name == self.dtype:
            return self.read(start, stop).reshape(stop - start, -1)
        return convert.encode_rows(self.floats(start, stop), target, self.name)

    def mapped(self, change: Callable[[Array], Array]) -> "StoredTensor":
        """This tensor in f32, with a function applied to each slice of its rows."""
        if self.dtype not in FORMATS:  # The loader refuses it by its dtype.
            return self

        def read(start: int, stop: int) -> Array:
            return np.ascontiguousarray(change(self.floats(start, stop)), np.float32).reshape(-1).view(np.uint8)

        return replace(self, dtype="f32", read=read)


Tensors = dict[str, StoredTensor]


def stored_tensor(folder: Folder, file: str, name: str, entry: TensorEntry) -> StoredTensor:
    def read(start: int, stop: int) -> Array:
        columns = entry.shape[-1] if entry.shape else 1
        size = columns if entry.dtype == "u8" else FORMATS[entry.dtype].row_bytes(columns)
        data = np.empty((stop - start) * size, np.uint8)
        with folder.open(file) as stream:
            stream.seek(entry.offset + start * size)
            if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
                raise FileError(f"{folder.describe(file)} was truncated while it was being read")
        return data

    return StoredTensor(name, entry.shape, entry.dtype, read)


def renamed(tensors: Mapping[str, StoredTensor], names: Mapping[str, str | None]) -> Tensors:
    """Rename some tensors. `names` has regular expressions, each with its replacement, which are applied in turn.

    A tensor whose name has a match for a pattern with the replacement None is left out.
    """
    result = dict(tensors)
    for pattern, replacement in names.items():
        compiled = re.compile(pattern)
        if replacement is None:
            result = {name: each for name, each in result.items() if not compiled.search(name)}
        else:
            result = {compiled.sub(replacement, name): each for name, each in result.items()}
    return result


def concatenated(parts: Sequence[StoredTensor]) -> StoredTensor:
    """The rows of tensors of one dtype, one after another."""
    starts = list(itertools.accumulate((part.row_count for part in parts), initial=0))

    def read(start: int, stop: int) -> Array:
        pieces = []
        for index in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            first = starts[index]
            pieces.append(parts[index].read(max(start - first, 0), min(stop, starts[index + 1]) - first).reshape(-1))
        return np.concatenate(pieces)

    return replace(parts[0], shape=(starts[-1], *parts[0].shape[-1:]), read=read)


def _transposed_matrix(stored: StoredTensor, index: int) -> Array:
    rows, columns = stored.shape[-2:]
    values = stored.read(index * rows, (index + 1) * rows).view(f"u{_FLOAT_BYTES[stored.dtype]}")
    return np.ascontiguousarray(values.reshape(rows, columns).T)


def transposed(tensors: Mapping[str, StoredTensor], pattern: str) -> Tensors:
    """Swap the last two axes of the tensors of floats whose names have a match for a regular expression."""
    # A matrix is read whole, and then handed out a slice at a time. Only the latest are kept.
    matrix = functools.lru_cache(maxsize=2)(_transposed_matrix)

    def swapped(stored: StoredTensor) -> StoredTensor:
        *leading, columns, rows = stored.shape

        def read(index: int, start: int, stop: int) -> Array:
            return matrix(stored, index)[start:stop].view(np.uint8).ravel()

        parts = [
            replace(stored, shape=(rows, columns), read=functools.partial(read, index))
            for index in range(math.prod(leading))
        ]
        return replace(concatenated(parts), shape=(*leading, rows, columns))

    result = dict(tensors)
    for name, stored in tensors.items():
        if re.search(pattern, name) and len(stored.shape) > 1 and all(stored.shape) and stored.dtype in _FLOAT_BYTES:
            result[name] = swapped(stored)
    return result


def reordered(stored: StoredTensor, rows: Array | None, columns: Array | None) -> StoredTensor:
    """Row i of the result is row `rows[i]`, and likewise for the columns. A vector's values count as rows."""
    if rows is not None and len(stored.shape) == 1:
        return stored.mapped(lambda values: values[:, rows])
    if columns is not None:
        stored = stored.mapped(lambda values: values[:, columns])
    if rows is None:
        return stored

    def read(start: int, stop: int) -> Array:
        wanted = rows[start:stop]
        first = int(wanted.min())
        end = int(wanted.max()) + 1
        return stored.read(first, end).reshape(end - first, -1).take(wanted - first, 0).reshape(-1)

    return replace(stored, read=read)

"""Whole matrices between floats and ggml's blocks."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.formats.format import Format
from gpuffn.formats.table import ENCODABLE, FORMATS, get_format

T = TypeVar("T")
_SLICE_WEIGHTS = 1 << 19  # small enough for the cache, large enough that NumPy's calls cost little
_THREADS = min(8, os.cpu_count() or 1)


def map_slices(work: Callable[[int, int], T], rows: int, columns: int, weights: int = _SLICE_WEIGHTS) -> Iterator[T]:
    """`work(start, stop)` over slices of the rows, in order. Threads run only a few slices ahead of the consumer."""
    step = max(1, weights // columns)
    if rows <= step:
        yield work(0, rows)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[T]] = deque()
        for start in range(0, rows, step):
            running.append(pool.submit(work, start, min(start + step, rows)))
            if len(running) > 2 * _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def matrix(name: str, array: object) -> Array:
    values = checks.array(name, array)
    if values.ndim != 2 or not values.size:
        raise ArgumentError(f"{name} must be a matrix of shape [out, in] that is not empty, got shape {values.shape}")
    return values


def encoder(dtype: object, argument: str = "dtype") -> Format:
    return FORMATS[checks.dtype(argument, dtype, ENCODABLE)]


def encode_rows(values: Array, target: Format, name: str = "array") -> Array:
    assert target.encode is not None
    with np.errstate(all="ignore"):  # what cannot be stored is found below, from the result
        floats = np.pad(values.astype(np.float32), ((0, 0), (0, -values.shape[1] % target.block_size)))
        blocks = np.ascontiguousarray(target.encode(floats.reshape(-1, target.block_size)))
        if target.is_float:
            fits = np.array_equal(np.isfinite(target.decode(blocks)).ravel(), np.isfinite(values).ravel())
        else:
            scales = [blocks[field] for field in target.fields.names or () if field in ("d", "dmin")]
            fits = bool(np.isfinite(floats).all() and np.isfinite(scales).all())
    if not fits:
        raise ArgumentError(
            f"{name} must hold finite values that {target.name} can store, got {values.min()} to {values.max()}"
        )
    return blocks.view(np.uint8).reshape(len(values), -1)


def decode_rows(rows: Array, source: Format, columns: int) -> Array:
    return source.decode(rows.reshape(-1).view(source.fields)).reshape(len(rows), -1)[:, :columns]


def block_rows(name: str, data: object, source: Format, shape: object) -> tuple[Array, int]:
    """`data` as uint8 [out, bytes a row], checked against the logical shape, and the number of columns."""
    sizes = checks.shape("shape", shape)
    if len(sizes) != 2 or 0 in sizes:
        raise ArgumentError(f"shape must be (out, in), both at least 1, got {sizes}")
    is_bytes = isinstance(data, bytes | bytearray)
    values = np.frombuffer(data, np.uint8) if is_bytes else checks.array(name, data)  # type: ignore[call-overload]
    if values.dtype not in (np.uint8, source.fields):
        raise ArgumentTypeError(f"{name} must be bytes or a uint8 array, got an array of {values.dtype}")
    needed = sizes[0] * source.row_bytes(sizes[1])
    if values.nbytes != needed:
        raise ArgumentError(f"{name} must have {needed} bytes for {source.name} of shape {sizes}, got {values.nbytes}")
    return np.ascontiguousarray(values).view(np.uint8).reshape(sizes[0], -1), sizes[1]


def quantize(array: ArrayLike, dtype: str) -> Array:
    """Floats of shape [out, in] as ggml's blocks, uint8 [out, bytes a row]. Rows are padded with zeros to a block."""
    values = matrix("array", array)
    target = encoder(dtype)
    return np.concatenate(list(map_slices(lambda start, stop: encode_rows(values[start:stop], target), *values.shape)))


def dequantize(blocks: ArrayLike | bytes, dtype: str, shape: tuple[int, int]) -> Array:
    """ggml's blocks as float32 of the logical `shape`, (out, in)."""
    source = get_format(dtype)
    rows, columns = block_rows("blocks", blocks, source, shape)
    slices = map_slices(lambda start, stop: decode_rows(rows[start:stop], source, columns), len(rows), columns)
    return np.concatenate(list(slices))

"""From arrays to the stacks in which experts are packed, and back."""

from collections.abc import Sequence

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.formats import convert
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.operands import chunks, row_chunks
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.op import submitted
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.weight import WeightBuffer


def _fill(buffer: WeightBuffer, rows: Array) -> None:
    for _ in buffer.fill(lambda start, stop: convert.encode_rows(rows[start:stop], buffer.format), len(rows)):
        pass


def stacks_of(arrays: Sequence[Array], dtype: str, device: Device | None) -> list[Stack]:
    """Quantize arrays of one shape, [experts, out, in], into stacks that are all cut between the same experts."""
    values = [checks.array("each array", array) for array in arrays]
    shapes = [array.shape for array in values]
    if len(set(shapes)) != 1 or values[0].ndim != 3 or not values[0].size:
        raise ArgumentError(f"arrays must share a shape [experts, out, in] that is not empty, got {shapes}")
    experts, rows, columns = shapes[0]
    stacks = Stack.empty(resolve_device(device), [convert.encoder(dtype)] * len(values), (experts, rows, columns))
    for stack, array in zip(stacks, values, strict=True):
        for buffer, (first, count) in zip(stack.buffers, chunks(experts, stack.per_buffer), strict=True):
            _fill(buffer, array[first : first + count].reshape(buffer.shape))
    return stacks


def _decoded_rows(buffer: WeightBuffer, first: int, count: int) -> Array:
    ids = tensor(np.arange(first, first + count), "u32", device=buffer.device)
    return submitted(buffer.device, "experts_values", lambda active: record_embedding(active, buffer, ids)).numpy()


def values_of(stack: Stack) -> Array:
    """Read a stack's weights back, as float32 [experts, out, in]."""
    pieces = []
    for buffer in stack.buffers:
        for first, count in row_chunks(buffer.device, *buffer.shape):
            pieces.append(_decoded_rows(buffer, first, count))
    return np.concatenate(pieces).reshape(stack.shape)

"""Checks and slicing that ops share."""

import math
from collections.abc import Iterator
from typing import TypeVar, cast

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import FLOATS, Tensor, as_tensor, require_tensor
from gpuffn.runtime.weight import WeightBuffer

Operand = Tensor | ArrayLike
WeightOperand = WeightBuffer | Tensor | ArrayLike
MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)

MAX_COLUMNS = 1 << 17
"""The longest row. It keeps every kernel under the 65,535 loop iterations after which some drivers stop."""
MAX_CLASSES = 1 << 20
"""The longest row of logits, for the same reason."""


def row_length(name: str, tensor: Tensor, longest: int = MAX_COLUMNS) -> int:
    """The size of the last axis, which must fit a kernel."""
    limit = min(longest, tensor.device.span_bytes // 4)
    if not tensor.shape or not 1 <= tensor.shape[-1] <= limit:
        raise ArgumentError(f"{name} must have a last axis of 1 to {limit} values, got shape {tensor.shape}")
    return tensor.shape[-1]


def as_rows(name: str, value: object, device: Device, longest: int = MAX_COLUMNS) -> tuple[Tensor, int, int]:
    """A float tensor, the number of its rows (the product of its leading axes), and their length."""
    tensor = as_tensor(name, value, device, "f32", "f16")
    return tensor, math.prod(tensor.shape[:-1]), row_length(name, tensor, longest)


def as_floats(
    name: str, value: object, device: Device, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS
) -> Tensor:
    tensor = as_tensor(name, value, device, *dtypes)
    checks.same_shape(name, tensor.shape, shape)
    return tensor


def optional_floats(name: str, value: object, device: Device, shape: tuple[int, ...]) -> Tensor | None:
    return None if value is None else as_floats(name, value, device, shape)


def output_tensor(recorder: CommandRecorder, given: Tensor | None, shape: tuple[int, ...], dtype: str) -> Tensor:
    if given is None:
        return recorder.empty(shape, dtype)
    checks.same_shape("output_buffer", require_tensor("output_buffer", given, recorder.device, dtype).shape, shape)
    return given


def chunks(count: int, step: int) -> Iterator[tuple[int, int]]:
    """(first, count) of each piece."""
    for first in range(0, count, step):
        yield first, min(step, count - first)


def room_of(device: Device) -> int:
    """The 4-byte values that fit a binding and a submit."""
    return min(device.span_bytes // 4, device.work_budget // 16)


def row_chunks(device: Device, rows: int, columns: int = 1) -> Iterator[tuple[int, int]]:
    """Pieces of a matrix of 4-byte values that each fit a binding and a submit."""
    return chunks(rows, max(1, room_of(device) // columns))


def row_span(tensor: MaybeTensor, first: int, count: int, columns: int = 1) -> MaybeTensor:
    if tensor is None or count * columns == tensor.size:
        return tensor
    return cast(MaybeTensor, tensor.span(first * columns, count, columns))


def groups(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()

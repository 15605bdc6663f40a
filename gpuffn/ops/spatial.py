"""What the ops on images and signals share: their operands, and the sizes of their windows."""

from collections.abc import Sequence

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.ops.common import float_operand
from gpuffn.ops.widening import widened
from gpuffn.runtime.tensor import Tensor

Sizes = int | Sequence[int]
"""One integer for all the spatial axes, or one for each."""
_LARGEST = 1 << 28  # so that a place in a padded image fits 31 bits


def per_axis(name: str, value: object, rank: int) -> list[object]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} must be one number, or one for each of {rank} spatial axes, got {value!r}")
    return values * (rank // len(values))


def spatial_sizes(name: str, value: object, rank: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(checks.integer(name, each, minimum, _LARGEST) for each in per_axis(name, value, rank))


def spatial_operand(value: object, rank: int) -> Tensor:
    """[batch, channels] or only [channels], and then `rank` spatial axes."""
    x = float_operand("input", value)
    if x.ndim - rank not in (1, 2) or not all(x.shape[-rank:]):
        axes = "length" if rank == 1 else "height, width"
        raise ArgumentError(
            f"input must be [batch, channels, {axes}] or [channels, {axes}], with no empty spatial axis, "
            f"got shape {x.shape}"
        )
    return x


def f32_operand(name: str, value: object, shape: tuple[int, ...] | None = None) -> Tensor:
    x = float_operand(name, value)
    if shape is not None:
        checks.same_shape(name, x.shape, shape)
    return widened(x)


def window_count(padded: int, kernel: int, stride: int, dilation: int, overhang: int = 0) -> int:
    """The windows along an axis of `padded` values. The last may reach past them by `overhang`."""
    extent = dilation * (kernel - 1) + 1
    if extent > padded + overhang:
        raise ArgumentError(f"input must be as large as a window of {extent}, got an axis of {padded} with its padding")
    return (padded + overhang - extent) // stride + 1

"""Rearranging tensors, by way of views, indexing and `concat`, whose gradients these share."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops import shapes
from gpuffn.ops.common import broadcast, broadcast_shape, checked_axes, checked_axis, operand, recorder, tensor_op
from gpuffn.ops.creation import arange, asarray
from gpuffn.ops.searching import computed_now, read_size, searchsorted
from gpuffn.ops.selection import take
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.op import device_of
from gpuffn.runtime.operators import Axes
from gpuffn.runtime.strides import within
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor, tensors_device

_MOST_PADDED_PLACES = 1 << 16  # The host lists these for axes that are padded together.


def _along(x: Tensor, axis: int, item: int | slice) -> Tensor:
    return x[(*[slice(None)] * axis, item)]


def reshape(x: Operand, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same values under another shape, in which one size may be -1. It is a view where it can be, unless `copy`."""
    x = asarray(x, copy=copy or None)
    output = shapes.reshape(x, shape)
    if copy is False and output.memory is not x.memory:
        raise ArgumentError(f"copy must not be False where no view of the strides {x.strides} has the shape {shape}")
    return output


def broadcast_to(x: Operand, /, shape: Sequence[int]) -> Tensor:
    """A view that repeats the values to fill `shape`. It cannot be written."""
    return shapes.broadcast_to(asarray(x), checks.shape("shape", shape))


def broadcast_shapes(*sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape that these broadcast to together."""
    return broadcast_shape((), *(checks.shape("shape", each) for each in sizes))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Views of the arrays, with the shape that they broadcast to together."""
    tensors = [asarray(each, device=device_of(arrays)) for each in arrays]
    shape = broadcast_shapes(*(each.shape for each in tensors))
    return tuple(broadcast_to(each, shape) for each in tensors)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """A view with its axes in this order."""
    return shapes.transpose(asarray(x), axes)


def swapaxes(x: Operand, /, axis1: int, axis2: int) -> Tensor:
    """A view with two axes swapped."""
    x = asarray(x)
    return shapes.swap_axes(x, checked_axis(axis1, x.ndim, "axis1"), checked_axis(axis2, x.ndim, "axis2"))


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """A view with some axes in new places, and the others in their order."""
    x = asarray(x)
    sources = checked_axes(source, x.ndim, "source")
    places = checked_axes(destination, x.ndim, "destination")
    if len(sources) != len(places):
        raise ArgumentError(f"source and destination must name as many axes, got {source} and {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return shapes.transpose(x, order)


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with new axes of size 1, at these places of the result."""
    x = asarray(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new = checked_axes(axis, rank)
    return x[tuple(None if each in new else slice(None) for each in range(rank))]


def squeeze(x: Operand, /, axis: Axes = None) -> Tensor:
    """A view without these axes, which must have the size 1. By default they are all that have."""
    x = asarray(x)
    axes = [each for each, size in enumerate(x.shape) if size == 1] if axis is None else checked_axes(axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise ArgumentError(f"axis must name axes of size 1, got {axis} for the shape {x.shape}")
    return x[tuple(0 if each in axes else slice(None) for each in range(x.ndim))]


def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    """A view with the order reversed along some axes, or along all."""
    x = asarray(x)
    axes = range(x.ndim) if axis is None else checked_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each index along an axis."""
    return tuple(moveaxis(x, axis, 0))


def split(x: Operand, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of the parts along an axis: so many equal ones, or those between these indices."""
    x = asarray(x)
    axis = checked_axis(axis, x.ndim)
    if not isinstance(indices_or_sections, Iterable):
        count = checks.integer("indices_or_sections", indices_or_sections)
        size, rest = divmod(x.shape[axis], count)
        if rest:
            raise ArgumentError(f"indices_or_sections must divide the axis of {x.shape[axis]}, got {count}")
        indices_or_sections = [size * part for part in range(1, count)]
    return [_along(x, axis, slice(*ends)) for ends in itertools.pairwise([0, *indices_or_sections, None])]


def _rolled(x: Tensor, count: int, axis: int) -> Tensor:
    cut = -count % max(1, x.shape[axis])
    output = untracked(lambda: shapes.concat([_along(x, axis, slice(cut, None)), _along(x, axis, slice(cut))], axis))
    track([x], [output], lambda grads, _: [_rolled(grads[0], -count, axis)])
    return output


@tensor_op
def roll(x: Operand, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """The elements moved on along some axes, with those that leave coming in at the start. No axis rolls them flattened."""
    x = operand("x", x)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    shifts = list(shift) if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ArgumentError(f"shift must be one number, or one for each axis, got {shift} for {axis}")
    rolled = x if axes else x.astype(x.dtype)
    for count, each in zip(shifts, axes, strict=True):
        each = checked_axis(each, x.ndim)
        rolled = _rolled(rolled, checks.integer("shift", count, -(2**63)), each)
    return rolled


def _repeated(x: Tensor, outer: Sequence[int], inner: Sequence[int]) -> Tensor:
    """Along each axis, every element comes `inner` times in a row, and the whole of that `outer` times."""
    sizes = list(zip(outer, x.shape, inner, strict=True))
    spread = x.reshape([each for size in x.shape for each in (1, size, 1)])
    copies = shapes.broadcast_to(spread, tuple(itertools.chain(*sizes))).astype(x.dtype)
    return copies.reshape([before * size * after for before, size, after in sizes])


def tile(x: Operand, repetitions: int | Sequence[int], /) -> Tensor:
    """The whole tensor, so many times along each axis."""
    x = asarray(x)
    counts = checks.shape("repetitions", repetitions)
    rank = max(x.ndim, len(counts))
    x = x.reshape((1,) * (rank - x.ndim) + x.shape)
    return _repeated(x, (1,) * (rank - len(counts)) + counts, [1] * rank)


def repeat(x: Operand, repeats: int | Operand, /, *, axis: int | None = None) -> Tensor:
    """Each element so many times in a row. With a tensor of counts, it waits for the GPU to add those up."""
    x = asarray(x)
    if axis is None:
        return repeat(x.reshape(-1), repeats, axis=0)
    axis = checked_axis(axis, x.ndim)
    if isinstance(repeats, int | np.integer):
        counts = [checks.integer("repeats", repeats, 0) if each == axis else 1 for each in range(x.ndim)]
        return _repeated(x, [1] * x.ndim, counts)
    given = asarray(repeats) if tensors_device(repeats) else checks.array("repeats", repeats)
    if given.shape not in ((), (1,), (x.shape[axis],)) or (given.size and str(given.dtype)[0] not in "iu"):
        raise ArgumentError(f"repeats must be 1 or {x.shape[axis]} integers, got {given.dtype} of shape {given.shape}")
    if not isinstance(given, Tensor):
        if (given < 0).any():
            raise ArgumentError(f"repeats must not be negative, got {given.min()}")
        return take(x, np.repeat(np.arange(x.shape[axis]), given.astype(np.int64)), axis=axis)
    each = broadcast_to(given, (x.shape[axis],))
    if int(computed_now("repeat", each, lambda: (each < 0).any())):
        raise ArgumentError("repeats must not be negative")
    places = arange(read_size("repeat", each), device=x.device)
    return take(x, searchsorted(each.cumsum(), places, side="right"), axis=axis)


def _framed(x: Tensor, widths: Sequence[Sequence[int]], value: Tensor) -> Tensor:
    """x within a border of one value, which gets no gradient. However many axes are padded, x is copied once."""
    inside = tuple((before, size) for size, (before, _) in zip(x.shape, widths, strict=True))
    output = recorder().empty(tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype)
    record_elementwise(recorder(), "fill", "a", [broadcast(value, output.shape)], output)
    record_elementwise(recorder(), "pad", "a", [x], within(output, inside))
    track([x], [output], lambda grads, _: [within(grads[0], inside)])
    return output


def _extended(x: Tensor, widths: Sequence[Sequence[int]], mode: Any) -> Tensor:
    """x within a border of its own values. Axes are padded together where the list of their places is short."""
    axes = [axis for axis, pair in enumerate(widths) if any(pair)]
    if not axes:
        return x
    if not all(x.shape[axis] for axis in axes):
        raise ArgumentError(f"The mode {mode!r} needs values along each padded axis, got shape {x.shape}")
    first = axes[0]
    end = axes[-1] + 1
    if math.prod(x.shape[axis] + sum(widths[axis]) for axis in range(first, end)) > _MOST_PADDED_PLACES:
        end = first + 1
    count = math.prod(x.shape[first:end])
    places = np.pad(np.arange(count).reshape(x.shape[first:end]), np.array(widths[first:end]), mode)
    padded = take(x.reshape(*x.shape[:first], count, *x.shape[end:]), places, axis=first)
    return _extended(padded, [(0, 0)] * end + list(widths[end:]), mode)


@tensor_op
def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """x with a border, as `np.pad` makes it. `mode` is "constant", "edge", "reflect", "symmetric" or "wrap"."""
    x = operand("x", x)
    checks.choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    try:
        widths = np.broadcast_to(checks.array("pad_width", pad_width), (x.ndim, 2))
        constants = broadcast_to(asarray(constant_values, dtype=x.dtype, device=x.device), (x.ndim, 2))
    except ValueError:
        raise ArgumentError(f"pad_width and constant_values must each broadcast to {x.ndim} pairs") from None
    pairs = [checks.shape("pad_width", pair) for pair in widths.tolist()]
    if mode == "constant" and x.ndim and isinstance(constant_values, int | float):
        return _framed(x, pairs, constants[0, 0])
    padded = x if mode == "constant" else _extended(x, pairs, mode)
    for axis, pair in enumerate(pairs):
        if mode == "constant" and any(pair):
            borders = [
                broadcast_to(value, (*padded.shape[:axis], width, *x.shape[axis + 1 :]))
                for width, value in zip(pair, constants[axis], strict=True)
            ]
            padded = shapes.concat([borders[0], padded, borders[1]], axis)
    return x.astype(x.dtype) if padded is x else padded

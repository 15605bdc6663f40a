"""Ops that move values and compute none. The graph changes nothing in place, so a view and a copy are alike."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

import gpuffn as gf
from gpuffn.torch.lowering.table import Call, aten, cast, lowers


def along(axis: int, rank: int, key: object) -> tuple[object, ...]:
    """The key that indexes one axis."""
    return (slice(None),) * (axis % rank) + (key,)


def copied(x: gf.Tensor) -> gf.Tensor:
    """A tensor that may be written to."""
    return x.astype(x.dtype)


def memory_order(example: torch.Tensor) -> list[int]:
    """The axes of one of PyTorch's tensors, from the outermost in its memory to the innermost."""
    sizes = [optimization_hint(size) for size in example.shape]
    strides = [optimization_hint(stride) for stride in example.stride()]
    # An axis of one value, or one that repeats its values, stays where it is.
    moving = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    order = list(range(example.ndim))
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    return order


@lowers(aten.sym_size.int)
def size_of(call: Call, x: gf.Tensor, axis: int) -> int:
    return x.shape[axis]


@lowers(aten.sym_numel)
def count_of(call: Call, x: gf.Tensor) -> int:
    return x.size


@lowers(aten.view.default, aten._unsafe_view, aten.reshape)
def reshape(call: Call, x: gf.Tensor, size: Sequence[int]) -> gf.Tensor:
    return x.reshape(tuple(size))


@lowers(aten.permute)
def permute(call: Call, x: gf.Tensor, axes: Sequence[int]) -> gf.Tensor:
    return gf.permute_dims(x, tuple(axes))


@lowers(aten.expand)
def expand(call: Call, x: gf.Tensor, size: Sequence[int], *, implicit: bool = False) -> gf.Tensor:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return gf.broadcast_to(x, tuple(old if new == -1 else new for old, new in zip(own, size, strict=True)))


@lowers(aten.unsqueeze)
def unsqueeze(call: Call, x: gf.Tensor, axis: int) -> gf.Tensor:
    return gf.expand_dims(x, axis)


@lowers(aten.squeeze)
def squeeze(call: Call, x: gf.Tensor, axes: int | Sequence[int] | None = None) -> gf.Tensor:
    named = range(x.ndim) if axes is None else np.atleast_1d(axes) % max(1, x.ndim)
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if size != 1 or axis not in named))


@lowers(aten.slice.Tensor)
def take_slice(
    call: Call, x: gf.Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> gf.Tensor:
    return x[along(axis, x.ndim, slice(start, end, step))]


@lowers(aten.select.int)
def select(call: Call, x: gf.Tensor, axis: int, index: int) -> gf.Tensor:
    return x[along(axis, x.ndim, index)]


@lowers(aten.slice_scatter)
def slice_scatter(
    call: Call,
    x: gf.Tensor,
    source: gf.Tensor,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> gf.Tensor:
    if source.shape == x.shape:
        return source
    result = copied(x)
    result[along(axis, x.ndim, slice(start, end, step))] = cast(source, x.dtype)
    return result


@lowers(aten.select_scatter)
def select_scatter(call: Call, x: gf.Tensor, source: gf.Tensor, axis: int, index: int) -> gf.Tensor:
    result = copied(x)
    result[along(axis, x.ndim, index)] = cast(source, x.dtype)
    return result


@lowers(aten.copy, aten.fill.Tensor)
def copy(call: Call, x: gf.Tensor, source: gf.Tensor, non_blocking: bool = False) -> gf.Tensor:
    return gf.broadcast_to(cast(source, call.dtype), x.shape)


@lowers(aten.split_with_sizes)
def split(call: Call, x: gf.Tensor, sizes: Sequence[int], axis: int = 0) -> list[gf.Tensor]:
    ends = itertools.accumulate(sizes, initial=0)
    return [x[along(axis, x.ndim, slice(start, stop))] for start, stop in itertools.pairwise(ends)]


@lowers(aten.cat)
def concat(call: Call, tensors: Sequence[gf.Tensor], axis: int = 0) -> gf.Tensor:
    # PyTorch skips an empty vector, whatever the rank of the others.
    parts = [cast(each, call.dtype) for each in tensors if each.shape != (0,)] or [tensors[0]]
    return parts[0] if len(parts) == 1 else gf.concat(parts, axis)


@lowers(aten.repeat)
def repeat(call: Call, x: gf.Tensor, counts: Sequence[int]) -> gf.Tensor:
    return gf.tile(x, tuple(counts))


@lowers(aten.flip)
def flip(call: Call, x: gf.Tensor, axes: Sequence[int]) -> gf.Tensor:
    return gf.flip(x, tuple(axes)) if x.ndim else x


@lowers(aten.constant_pad_nd)
def pad(call: Call, x: gf.Tensor, widths: Sequence[int], value: float = 0) -> gf.Tensor:
    """PyTorch lists the widths from the last axis, and one below 0 cuts values off."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    if any(width > 0 for width in widths):
        x = gf.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], constant_values=value)
    kept = [slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, pairs, strict=True)]
    return x[tuple(kept)]


@lowers(aten.unfold)
def unfold(call: Call, x: gf.Tensor, axis: int, size: int, step: int) -> gf.Tensor:
    axis %= x.ndim
    windows = np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return gf.moveaxis(x[along(axis, x.ndim, windows)], axis + 1, -1)


@lowers(aten.diagonal, aten.diagonal_copy)
def diagonal(call: Call, x: gf.Tensor, offset: int = 0, first: int = 0, second: int = 1) -> gf.Tensor:
    matrices = gf.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = np.arange(min(matrices.shape[-2:]))
    return matrices[..., places, places]


@lowers(aten.as_strided)
def as_strided(
    call: Call, x: gf.Tensor, size: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> gf.Tensor:
    """The strides are of PyTorch's memory, which is known only where the tensor is the whole of it."""
    example = call.node.meta["operand"]
    if optimization_hint(example.untyped_storage().nbytes()) != optimization_hint(example.numel()) * example.itemsize:
        raise gf.UnsupportedError("its input is a view of a larger or a smaller tensor")
    memory = gf.permute_dims(x, tuple(memory_order(example))).reshape(-1)
    places = np.full(tuple(size), offset or 0)
    for index, stride in zip(np.indices(size, sparse=True), strides, strict=True):
        places += index * stride
    return memory[places]

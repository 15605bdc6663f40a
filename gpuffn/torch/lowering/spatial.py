"""Convolution, pooling and interpolation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import gpuffn as gf
from gpuffn.checks import Array
from gpuffn.torch.lowering.shapes import pad
from gpuffn.torch.lowering.table import Call, aten, lowers


def _sizes(values: int | Sequence[int], count: int = 2) -> tuple[int, ...]:
    """One size may stand for all the axes."""
    return tuple(np.broadcast_to(values, count).tolist())


def _spread(x: gf.Tensor, strides: Sequence[int]) -> gf.Tensor:
    """Put zeros between the values of each spatial axis."""
    if max(strides) == 1:
        return x
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    spread = gf.zeros((*x.shape[:2], *sizes), device=x.device)
    spread[(..., *(slice(None, None, stride) for stride in strides))] = x
    return spread


def _reversed_filters(filters: gf.Tensor, groups: int) -> gf.Tensor:
    """From [in, out / groups, *kernel] to [out, in / groups, *kernel], with each kernel back to front."""
    inputs, outputs, *kernel = filters.shape
    by_group = gf.swapaxes(filters.reshape(groups, inputs // groups, outputs, *kernel), 1, 2)
    return gf.flip(by_group.reshape(groups * outputs, inputs // groups, *kernel), tuple(range(2, filters.ndim)))


@lowers(aten.convolution)
def convolution(
    call: Call,
    x: gf.Tensor,
    filters: gf.Tensor,
    bias: gf.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> gf.Tensor:
    rank = filters.ndim - 2
    if rank > 2:
        raise gf.UnsupportedError("only convolutions over one or two axes are implemented")
    convolve = gf.conv1d if rank == 1 else gf.conv2d
    stride = _sizes(stride, rank)
    padding = _sizes(padding, rank)
    dilation = _sizes(dilation, rank)
    if not is_transposed:
        return convolve(x, filters, bias, stride, padding, dilation, groups)
    widths = []
    for axis in reversed(range(rank)):
        before = dilation[axis] * (filters.shape[2 + axis] - 1) - padding[axis]
        widths += [before, before + _sizes(output_padding, rank)[axis]]
    padded = pad(call, _spread(x, stride), widths)
    return convolve(padded, _reversed_filters(filters, groups), bias, 1, 0, dilation, groups)


@lowers(aten.max_pool2d_with_indices)
def max_pool(
    call: Call,
    x: gf.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[gf.Tensor, None]:
    return gf.max_pool2d(
        x, _sizes(kernel), _sizes(stride or kernel), _sizes(padding), _sizes(dilation), ceil_mode
    ), None


@lowers(aten.avg_pool2d)
def average_pool(
    call: Call,
    x: gf.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *options: Any,
) -> gf.Tensor:
    return gf.avg_pool2d(x, _sizes(kernel), _sizes(stride or kernel), _sizes(padding), *options)


def _adaptive_windows(x: gf.Tensor, axis: int, count: int) -> tuple[gf.Tensor, Array]:
    """The axis becomes the last two: the windows and their values. The mask is false where a short window repeats one."""
    size = x.shape[axis]
    windows = np.arange(count)[:, None]
    firsts = windows * size // count
    ends = -(-(windows + 1) * size // count)
    places = firsts + np.arange((ends - firsts).max())
    return gf.moveaxis(x, axis, -1)[..., np.minimum(places, ends - 1)], places < ends


@lowers(aten._adaptive_avg_pool2d)
def adaptive_average_pool(call: Call, x: gf.Tensor, size: Sequence[int]) -> gf.Tensor:
    height, width = x.shape[-2:]
    if height % size[0] == 0 and width % size[1] == 0:
        return gf.avg_pool2d(x, (height // size[0], width // size[1]))
    # Each pass moves its axis to the end, so two put them back in order.
    for count in size:
        windows, is_inside = _adaptive_windows(x, -2, count)
        x = gf.where(is_inside, windows, 0.0).sum(-1) / is_inside.sum(-1, dtype=np.float32)
    return x


@lowers(aten.adaptive_max_pool2d)
def adaptive_max_pool(call: Call, x: gf.Tensor, size: Sequence[int]) -> tuple[gf.Tensor, None]:
    for count in size:
        windows, _ = _adaptive_windows(x, -2, count)
        x = windows.max(-1)
    return x, None


def _factors(factors: Sequence[float] | None) -> tuple[float, ...] | None:
    return None if factors is None else tuple(factors)


@lowers(aten.upsample_nearest2d.vec)
def nearest(call: Call, x: gf.Tensor, size: Sequence[int] | None, factors: Sequence[float] | None) -> gf.Tensor:
    return gf.interpolate(x, None if size is None else tuple(size), _factors(factors), "nearest")


@lowers(aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
def smooth(
    call: Call, x: gf.Tensor, size: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None
) -> gf.Tensor:
    mode = "bilinear" if call.node.target is aten.upsample_bilinear2d.vec else "bicubic"
    return gf.interpolate(x, None if size is None else tuple(size), _factors(factors), mode, align_corners)

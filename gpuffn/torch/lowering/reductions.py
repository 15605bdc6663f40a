"""Reductions, scans and sorts."""

from collections.abc import Callable, Sequence
from typing import Any

import gpuffn as gf
from gpuffn.torch.lowering.table import Call, aten, cast, lowers, prims

Axes = int | Sequence[int] | None


def _axes(x: gf.Tensor, axes: Axes) -> int | tuple[int, ...] | None:
    """An empty list stands for all the axes, and a tensor with none takes the axis 0 too."""
    if not x.ndim or axes is None:
        return None
    return axes if isinstance(axes, int) else tuple(axes) or None


def _add_reduction(ops: Sequence[Any], function: Callable[..., gf.Tensor], converts: bool) -> None:
    @lowers(*ops)
    def lowering(call: Call, x: gf.Tensor, axes: Axes = None, keepdim: bool = False) -> gf.Tensor:
        return function(cast(x, call.dtype) if converts else x, _axes(x, axes), keepdim)


_add_reduction([aten.sum, prims.sum], gf.sum, converts=True)
_add_reduction([aten.prod], gf.prod, converts=True)
_add_reduction([aten.mean], gf.mean, converts=True)
_add_reduction([aten.amax, aten.max.default], gf.max, converts=False)
_add_reduction([aten.amin, aten.min.default], gf.min, converts=False)
_add_reduction([aten.argmax], gf.argmax, converts=False)
_add_reduction([aten.argmin], gf.argmin, converts=False)


@lowers(aten.any, aten.all)
def truth(call: Call, x: gf.Tensor, axes: Axes = None, keepdim: bool = False) -> gf.Tensor:
    """For these two alone, an empty list stands for no axis."""
    if isinstance(axes, Sequence) and not axes:
        return x.astype("bool")
    function = gf.any if call.node.target.overloadpacket is aten.any else gf.all
    return function(x, _axes(x, axes), keepdim)


@lowers(aten.max.dim)
def max_and_place(call: Call, x: gf.Tensor, axis: int, keepdim: bool = False) -> tuple[gf.Tensor, gf.Tensor]:
    return gf.max(x, axis, keepdim), gf.argmax(x, axis, keepdim)


@lowers(aten.min.dim)
def min_and_place(call: Call, x: gf.Tensor, axis: int, keepdim: bool = False) -> tuple[gf.Tensor, gf.Tensor]:
    return gf.min(x, axis, keepdim), gf.argmin(x, axis, keepdim)


@lowers(aten.var.correction)
def variance(
    call: Call, x: gf.Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> gf.Tensor:
    return gf.var(x, _axes(x, axes), keepdim, correction=1 if correction is None else correction)


@lowers(aten.var_mean.correction)
def variance_and_mean(
    call: Call, x: gf.Tensor, axes: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[gf.Tensor, gf.Tensor]:
    return variance(call, x, axes, correction=correction, keepdim=keepdim), gf.mean(x, _axes(x, axes), keepdim)


@lowers(prims.var)
def primitive_variance(call: Call, x: gf.Tensor, axes: Axes, correction: float = 1) -> gf.Tensor:
    return variance(call, x, axes, correction=correction)


@lowers(aten.cumsum)
def cumulative_sum(call: Call, x: gf.Tensor, axis: int) -> gf.Tensor:
    return gf.cumulative_sum(cast(x, call.dtype), axis) if x.ndim else x


@lowers(aten.cumprod)
def cumulative_product(call: Call, x: gf.Tensor, axis: int) -> gf.Tensor:
    return gf.cumulative_prod(cast(x, call.dtype), axis) if x.ndim else x


@lowers(aten._softmax, aten._log_softmax)
def softmax(call: Call, x: gf.Tensor, axis: int, half_to_float: bool) -> gf.Tensor:
    function = gf.softmax if call.node.target is aten._softmax.default else gf.log_softmax
    return function(x, axis) if x.ndim else function(x[None], 0)[0]


@lowers(aten.sort.default)
def sort(call: Call, x: gf.Tensor, dim: int = -1, descending: bool = False) -> tuple[gf.Tensor, gf.Tensor]:
    order = gf.argsort(x, dim, descending=descending)
    return gf.take_along_axis(x, order, axis=dim), order


@lowers(aten.sort.stable)
def stable_sort(call: Call, x: gf.Tensor, *, stable: bool | None, **options: Any) -> tuple[gf.Tensor, gf.Tensor]:
    return sort(call, x, **options)


@lowers(aten.topk)
def topk(
    call: Call, x: gf.Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> list[gf.Tensor]:
    rows = gf.moveaxis(x, axis, -1)
    found = gf.topk(rows, k) if largest else [each[..., :k] for each in sort(call, rows)]
    return [gf.moveaxis(each, -1, axis) for each in found]


@lowers(aten.searchsorted.Tensor)
def searchsorted(
    call: Call,
    bounds: gf.Tensor,
    x: gf.Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: gf.Tensor | None = None,
) -> gf.Tensor:
    if sorter is not None:
        bounds = gf.take_along_axis(bounds, sorter, axis=-1)
    return gf.searchsorted(bounds, x, "right" if right or side == "right" else "left")


@lowers(aten.bucketize.Tensor)
def bucketize(call: Call, x: gf.Tensor, bounds: gf.Tensor, **options: Any) -> gf.Tensor:
    return searchsorted(call, bounds, x, **options)

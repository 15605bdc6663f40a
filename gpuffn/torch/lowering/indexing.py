"""Ops that take tensors of indices. As in PyTorch, one out of range is an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import gpuffn as gf
from gpuffn.torch.lowering.shapes import copied
from gpuffn.torch.lowering.table import Call, aten, cast, lowers


def _checked(call: Call, indices: gf.Tensor, size: int, wraps: bool = False) -> gf.Tensor:
    is_within = (indices >= (-size if wraps else 0)) & (indices < size)
    call.session.require(is_within, gf.IndexingError, f"An index of {call.node.target} is outside an axis of {size}")
    return indices


@lowers(aten.embedding)
def embedding(call: Call, table: gf.Tensor | gf.WeightBuffer, ids: gf.Tensor, *for_training: object) -> gf.Tensor:
    return gf.embedding(_checked(call, ids, table.shape[0]), table)


@lowers(aten.index_select)
def index_select(call: Call, x: gf.Tensor, axis: int, indices: gf.Tensor) -> gf.Tensor:
    return gf.take(x, _checked(call, indices.reshape(-1), x.shape[axis]), axis=axis)


def _key(call: Call, x: gf.Tensor, indices: Sequence[gf.Tensor | None]) -> tuple[Any, ...]:
    if any(each is not None and each.dtype == "bool" for each in indices):
        raise gf.UnsupportedError("the shape of its result depends on the values of a mask")
    return tuple(
        slice(None) if each is None else _checked(call, each, size, wraps=True)
        for each, size in zip(indices, x.shape, strict=False)
    )


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(call: Call, x: gf.Tensor, indices: Sequence[gf.Tensor | None]) -> gf.Tensor:
    return x[_key(call, x, indices)]


def _added(x: gf.Tensor, key: tuple[Any, ...], values: gf.Tensor) -> gf.Tensor:
    """x[key] += values, where an index may repeat. That is the gradient of x[key], which sums in a fixed order."""
    if not x.is_float:
        raise gf.UnsupportedError("only floats can be added at indices")
    zeros = gf.zeros(x.shape, device=x.device)
    _, (sums,) = gf.value_and_grad(lambda: (zeros[key] * values).sum(), [zeros])
    return x + sums


def _assigned(x: gf.Tensor, key: tuple[Any, ...], values: Any) -> gf.Tensor:
    result = copied(x)
    result[key] = cast(values, x.dtype)
    return result


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(
    call: Call, x: gf.Tensor, indices: Sequence[gf.Tensor | None], values: gf.Tensor, accumulate: bool = False
) -> gf.Tensor:
    *skipped, last = indices
    if last is not None and last.dtype == "bool" and values.size == 1 and all(each is None for each in skipped):
        mask = last.reshape(*last.shape, *[1] * (x.ndim - len(skipped) - last.ndim))
        value = cast(values.reshape(()), x.dtype)
        return gf.where(mask, x + value if accumulate else value, x)
    key = _key(call, x, indices)
    return _added(x, key, values) if accumulate else _assigned(x, key, values)


def _key_along(call: Call, x: gf.Tensor, axis: int, indices: gf.Tensor) -> tuple[Any, ...]:
    """In every other axis, each index stays at its own place."""
    key: list[Any] = list(np.indices(indices.shape, sparse=True))
    key[axis] = _checked(call, indices, x.shape[axis])
    return tuple(key)


@lowers(aten.gather)
def gather(call: Call, x: gf.Tensor, axis: int, indices: gf.Tensor, *, sparse_grad: bool = False) -> gf.Tensor:
    return x[_key_along(call, x, axis, indices)]


def _corner(source: Any, shape: tuple[int, ...]) -> Any:
    """A source may be larger than the indices."""
    return source[tuple(map(slice, shape))] if isinstance(source, gf.Tensor) else source


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(call: Call, x: gf.Tensor, axis: int, indices: gf.Tensor, source: gf.Tensor | float) -> gf.Tensor:
    return _assigned(x, _key_along(call, x, axis, indices), _corner(source, indices.shape))


@lowers(aten.scatter_add)
def scatter_add(call: Call, x: gf.Tensor, axis: int, indices: gf.Tensor, source: gf.Tensor) -> gf.Tensor:
    return _added(x, _key_along(call, x, axis, indices), _corner(source, indices.shape))

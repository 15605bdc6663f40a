"""`x[key]` and `x[key] = value`, with all of NumPy's keys. One that has no array or mask in it gives a view."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, IndexingError
from gpuffn.kernels.gather import NO_ROW, record_scatter
from gpuffn.kernels.operands import Operand
from gpuffn.ops.assignment import assign, fitted, prepare_write, value_for
from gpuffn.ops.common import broadcast_shape, checked_axis, operand, recorder, tensor_op
from gpuffn.ops.creation import asarray
from gpuffn.ops.elementwise import compute, where
from gpuffn.ops.indexing import gather, is_basic, is_integer, row_indices, view
from gpuffn.ops.searching import nonzero
from gpuffn.ops.shapes import transpose
from gpuffn.runtime.tape import is_taping, track
from gpuffn.runtime.tensor import Tensor, tensors_device
from gpuffn.verify.indexing import SCATTER
from gpuffn.verify.proof import proving

_record_scatter = proving(record_scatter, SCATTER)


class _Selection(NamedTuple):
    """A key with arrays, as a choice of whole rows."""

    table: Tensor
    """A view with the axes that the arrays index first."""
    arrays: list[Any]
    """One for each of those axes."""
    place: int
    """Where the arrays' own axes go among those of the result."""


def _item(item: object) -> Any:
    if is_basic(item) or isinstance(item, Tensor):
        return item
    if tensors_device(item):
        return asarray(item)
    return checks.array("an index", item)


def _is_mask(item: Any) -> bool:
    return not is_basic(item) and str(item.dtype) == "bool"


def _items(x: Tensor, key: object) -> list[Any]:
    """The key as a list that covers every axis. A `...` that covers none stays, since it still parts arrays."""
    items = [_item(each) for each in (key if isinstance(key, tuple) else [key])]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    spare = x.ndim - sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise IndexingError(f"an index must fit the shape {x.shape}, with at most one `...`, got {key!r:.80}")
    place = ellipses[0] if ellipses else len(items)
    items[place:place] = [slice(None)] * spare
    return items


def _require_mask_fits(mask: Any, sizes: tuple[int, ...]) -> None:
    if mask.shape != sizes and mask.size:
        raise IndexingError(f"a mask must have the shape {sizes} of the axes that it indexes, got {mask.shape}")


def _selection(x: Tensor, items: list[Any]) -> _Selection:
    """It waits for the GPU to count each mask that is a tensor."""
    slices: list[Any] = []
    arrays: list[Any] = []
    axes: list[int] = []
    for item in items:
        if item is None or isinstance(item, slice):
            slices.append(item)
        elif item is not ...:
            own = [item]
            if _is_mask(item):
                first = sum(each is not None for each in slices)
                _require_mask_fits(item, x.shape[first : first + item.ndim])
                mask = item if item.ndim else item[None]
                own = list(nonzero(mask) if isinstance(mask, Tensor) else np.nonzero(mask))
            axes += range(len(slices), len(slices) + len(own))
            slices += [None] if _is_mask(item) and not item.ndim else [slice(None)] * len(own)
            arrays += own
    # A view's gradient is a copy, which one that takes everything does not need.
    sliced = x if all(each == slice(None) for each in slices) else view(x, slices)
    places = [place for place, item in enumerate(items) if is_integer(item) or not is_basic(item)]
    are_together = places[-1] - places[0] == len(places) - 1
    others = [axis for axis in range(sliced.ndim) if axis not in axes]
    return _Selection(transpose(sliced, axes + others), arrays, axes[0] if are_together else 0)


def _rows(selection: _Selection) -> Tensor:
    """The row that the arrays name together, as contiguous u32. It is `NO_ROW` where one of them is out of range."""
    try:
        broadcast_shape(*(np.shape(each) if is_integer(each) else each.shape for each in selection.arrays))
    except ArgumentError as error:
        raise IndexingError(f"an index's arrays must broadcast together: {error}") from None
    sizes = selection.table.shape
    if math.prod(sizes[: len(selection.arrays)]) >= NO_ROW:
        raise ArgumentError(f"arrays must index axes of under 2³² places together, got the shape {sizes}")
    rows, *others = (
        row_indices("an index", each, size, True) for each, size in zip(selection.arrays, sizes, strict=False)
    )
    count = sizes[0]
    for indices, size in zip(others, sizes[1:], strict=False):
        scaled = compute("indices", f"select({NO_ROW}u, a * c, a < b)", [rows, count, size], "u32", "u32")
        rows = compute(
            "indices", f"select({NO_ROW}u, a + b, b < c && a != {NO_ROW}u)", [scaled, indices, size], "u32", "u32"
        )
        count *= size
    return rows


def _as_rows(selection: _Selection) -> tuple[int, ...]:
    """The table's shape with one axis for all that the arrays index."""
    shape = selection.table.shape
    count = len(selection.arrays)
    return math.prod(shape[:count]), *shape[count:]


def _result_order(selection: _Selection, rows: Tensor) -> list[int]:
    """The order that takes gathered rows to NumPy's result."""
    others = list(range(rows.ndim, rows.ndim + selection.table.ndim - len(selection.arrays)))
    return [*others[: selection.place], *range(rows.ndim), *others[selection.place :]]


@tensor_op
def _gathered(table: Tensor, arrays: list[Any], place: int) -> Tensor:
    selection = _Selection(table, arrays, place)
    rows = _rows(selection)
    shape = _as_rows(selection)
    if rows.size and not shape[0]:
        raise IndexingError(f"an index needs an axis that is not empty, got the shape {table.shape}")
    table = table.reshape(shape)
    missing = "nan()" if table.is_float else "0"
    if table.is_contiguous:
        return transpose(gather(table, rows, missing), _result_order(selection, rows))
    # With the indexed axis back in its place, neither the table nor the result may need a transposing copy.
    order = [*range(1, place + 1), 0, *range(place + 1, len(shape))]
    return gather(transpose(table, order), rows, missing, place)


def index(x: Tensor, key: object) -> Tensor:
    items = _items(x, key)
    if all(map(is_basic, items)):
        return view(x, [item for item in items if item is not ...])
    return _gathered(*_selection(x, items))


def _with_rows_replaced(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A copy of the table. As in PyTorch, each of several values for one row gets that row's gradient."""
    replaced = table.detach()
    _record_scatter(recorder(), recorder().contiguous(values), rows, replaced, adds=False)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        zeros = compute("fill", "0.0", [values])
        kept = _with_rows_replaced(grads[0], rows, zeros) if wanted[0] else None
        return [kept, gather(grads[0], rows) if wanted[1] else None]

    track([table, values], [replaced], rule, [rows])
    return replaced


@tensor_op
def _scatter(table: Tensor, arrays: list[Any], place: int, value: object) -> Tensor:
    selection = _Selection(table, arrays, place)
    rows = _rows(selection)
    rows = rows.detach() if rows.memory is table.memory else rows
    shape = _as_rows(selection)
    order = _result_order(selection, rows)
    gathered_shape = rows.shape + shape[1:]
    values = fitted(value_for(table, value), tuple(gathered_shape[axis] for axis in order))
    values = transpose(values, np.argsort(order).tolist())
    if is_taping() or not table.is_contiguous:
        return assign(table, _with_rows_replaced(table.reshape(shape), rows, values).reshape(table.shape))
    prepare_write(table)
    values = values.detach() if values.memory is table.memory else recorder().contiguous(values)
    _record_scatter(recorder(), values, rows, table.span(0, *shape), adds=False)
    return table


@tensor_op
def _fill_where(x: Tensor, mask: Tensor, value: object) -> Tensor:
    """The same value goes wherever the mask is true, so nobody needs to count those places."""
    _require_mask_fits(mask, x.shape[: mask.ndim])
    if not mask.size:
        return x
    chooser = operand("a mask", mask).reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
    return assign(x, where(chooser, fitted(value_for(x, value), x.shape[mask.ndim :]), x))


def set_items(x: Tensor, key: object, value: Any) -> None:
    items = _items(x, key)
    if all(map(is_basic, items)):
        assign(view(x, [item for item in items if item is not ...]), value)
        return
    first, *rest = items
    takes_all = all(item is ... or (isinstance(item, slice) and item == slice(None)) for item in rest)
    if isinstance(first, Tensor) and _is_mask(first) and takes_all:
        value = asarray(value, device=x.device) if isinstance(value, list | tuple) else value
        shape = value.shape if isinstance(value, Tensor) else np.shape(value)
        if math.prod(shape[: max(0, len(shape) - (x.ndim - first.ndim))]) == 1:
            _fill_where(x, first, value)
            return
    _scatter(*_selection(x, items), value)


def _integers(name: str, indices: Operand) -> Any:
    found = np.asarray(indices) if is_integer(indices) else _item(indices)  # An integer would give a view.
    if _is_mask(found):
        raise ArgumentTypeError(f"{name} must hold integers, got a mask")
    return found


def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """The elements at some indices along an axis. With no axis, they are those of the flattened tensor."""
    x = asarray(x)
    if axis is None:
        return take(x.reshape(-1), indices, axis=0)
    return index(x, (*[slice(None)] * checked_axis(axis, x.ndim), _integers("indices", indices)))


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int = -1) -> Tensor:
    """For each place of `indices`, the element of x at that index along `axis`, and at that place along the others."""
    x = asarray(x)
    indices = _integers("indices", indices)
    if indices.ndim != x.ndim:
        raise ArgumentError(f"indices must have the {x.ndim} axes of x, got the shape {indices.shape}")
    key: list[Any] = list(np.ogrid[tuple(map(slice, x.shape))])
    key[checked_axis(axis, x.ndim)] = indices
    return index(x, tuple(key))

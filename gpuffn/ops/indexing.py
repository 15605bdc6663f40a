"""Views by integers and slices, and rows by index."""

import math
from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, IndexingError
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.gather import record_gather, record_scatter
from gpuffn.kernels.operands import Operand, WeightOperand
from gpuffn.ops.common import operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tape import track, view_rule
from gpuffn.runtime.tensor import Tensor, contiguous_strides, require_device, tensor, tensors_device
from gpuffn.runtime.weight import WeightBuffer
from gpuffn.verify.indexing import SCATTER, EmbeddingUse, GatherUse
from gpuffn.verify.proof import proving

_record_gather = proving(record_gather, GatherUse())
_record_scatter = proving(record_scatter, SCATTER)
_record_embedding = proving(
    record_embedding, lambda table, ids, scale, drawn: EmbeddingUse(table.dtype, drawn is not None)
)


def is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def is_basic(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice) or is_integer(item)


def _viewed(
    shape: tuple[int, ...], strides: tuple[int, ...], items: list[Any]
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, strides and offset of a view. `items` has one for each axis, and None for each new one."""
    axes, kept, offset = iter(zip(shape, strides, strict=True)), [], 0
    for item in items:
        size, stride = (1, 0) if item is None else next(axes)
        if is_integer(item):
            if not -size <= item < size:
                raise IndexingError(f"an index must be within an axis of {size}, got {item}")
            offset += int(item) % size * stride
            continue
        try:
            taken = range(size)[item or slice(None)]
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"a slice must be of integers, with a step that is not 0, got {item}") from error
        offset += taken.start * stride if taken else 0
        kept.append((len(taken), taken.step * stride))
    return tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset


def view(x: Tensor, items: list[Any]) -> Tensor:
    """`items` has an integer or a slice for each axis, and None for each new one."""
    output = x.restrided(*_viewed(x.shape, x.strides, items))
    _, strides, offset = _viewed(x.shape, contiguous_strides(x.shape), items)
    track([x], [output], view_rule(x.shape, offset, strides))
    return output


def row_indices(name: str, ids: object, rows: int, wraps: bool) -> Tensor:
    """As contiguous u32. In a tensor, which the host does not see, one that is out of range stays so."""
    if not isinstance(ids, Tensor) and tensors_device(ids):
        ids = operand(name, ids)
    if not isinstance(ids, Tensor):
        values = checks.array(name, ids)
        if values.size and values.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{name} must hold integers, got {values.dtype}")
        if values.size and not -rows * wraps <= values.min() <= values.max() < rows:
            raise IndexingError(f"{name} must be within {rows} rows, got {values.min()} to {values.max()}")
        return tensor(values.astype(np.int64) % max(1, rows), "u32", device=recorder().device)
    if operand(name, ids).is_float or ids.dtype == "bool":
        raise ArgumentTypeError(f"{name} must hold indices, got {ids.dtype}")
    if ids.dtype == "u32":
        return recorder().contiguous(ids)
    return compute("indices", "select(a, a + b, a < 0)" if wraps else "a", [ids, rows], "u32", "i32")


def scattered(
    grad: Tensor, indices: Tensor, shape: tuple[int, ...], axis: int = 0, are_distinct: bool = False
) -> Tensor:
    """The gradient of a table of `shape`, from that of the rows which were taken along one of its axes."""
    total = record_elementwise(recorder(), "fill", "a", [0.0], recorder().empty(shape))
    source = recorder().contiguous(grad)
    return _record_scatter(recorder(), source, indices, total, True, math.prod(shape[:axis]), are_distinct)


def gather(table: Tensor, indices: Tensor, missing: str = "0", axis: int = 0) -> Tensor:
    output = recorder().empty((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), table.dtype)
    matrices = math.prod(table.shape[:axis])
    _record_gather(recorder(), recorder().contiguous(table), indices, output, missing=missing, matrices=matrices)
    track([table], [output], lambda grads, _: [scattered(grads[0], indices, table.shape, axis)], [indices])
    return output


def permute(rows: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    """A gather that takes no row twice, so that its gradient is a gather too. `NO_ROW` gives zeros."""
    output = recorder().empty((indices.size, *rows.shape[1:]), rows.dtype)
    _record_gather(recorder(), recorder().contiguous(rows), indices, output)
    track([rows], [output], lambda grads, _: [permute(grads[0], inverse, indices)])
    return output


def token_rows(ids: Tensor, table: WeightBuffer, scale: float = 1.0, drawn: Tensor | None = None) -> Tensor:
    """table[ids] · scale as a matrix, within an open recorder. With `drawn`, an id of `DRAWN + i` stands for `drawn[i]`."""
    return _record_embedding(recorder(), table, ids, scale, drawn)


@tensor_op
def embedding(ids: Operand, table: WeightOperand, *, scale: float = 1.0) -> Tensor:
    """The rows of a matrix, which may be packed, times `scale`.

    An id out of range is an error in an array, and NaN in a tensor.
    """
    scale = checks.real("scale", scale)
    if isinstance(table, WeightBuffer):
        require_device("table", table.device, recorder().device)
        indices = row_indices("ids", ids, table.shape[0], False)
        return token_rows(indices, table, scale).span(0, *indices.shape, table.shape[1])
    rows = operand("table", table)
    if rows.ndim != 2 or not math.prod(rows.shape):
        raise ArgumentError(f"table must be a matrix that is not empty, got shape {rows.shape}")
    taken = gather(rows, row_indices("ids", ids, len(rows), False), "nan()" if rows.is_float else "0")
    return taken if scale == 1 else taken * scale


def unpacked(weight: WeightBuffer | Tensor, rows: range | None = None) -> Tensor:
    """A weight's values as a tensor."""
    return weight if isinstance(weight, Tensor) else embedding(rows or range(weight.shape[0]), weight)

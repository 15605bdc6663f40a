"""A tensor's distinct values, and whether values are among those of another. Each NaN is distinct from every value."""

from typing import NamedTuple

from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import tensor_op
from gpuffn.ops.cumulative import cumsum, diff
from gpuffn.ops.elementwise import compute
from gpuffn.ops.indexing import gather
from gpuffn.ops.searching import computed_now, on_device, searchsorted, sought, true_places
from gpuffn.ops.shapes import concat
from gpuffn.ops.sorting import argsort, sort
from gpuffn.runtime.tensor import Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@tensor_op
def _taken(x: Tensor, places: Tensor) -> Tensor:
    return gather(x.reshape(-1), places.astype("u32"))


class _Groups:
    """The groups of equal values in a tensor, in ascending order."""

    def __init__(self, name: str, x: Operand) -> None:
        self._x = on_device("x", x)
        self._order, self._is_first = computed_now(name, self._x, self._sorted)
        self._starts = true_places(self._is_first, name)
        self.indices = _taken(self._order, self._starts)
        self.values = _taken(self._x, self.indices)

    def _sorted(self) -> tuple[Tensor, Tensor]:
        """The indices that sort the values, and for each in that order whether it starts a group."""
        order = argsort(self._x.reshape(-1))
        in_order = _taken(self._x, order)
        # Keys tell subnormal numbers apart, which a GPU's comparison may take for zeros.
        differ = "sort_key(a) != sort_key(b) || is_nan(a)" if in_order.is_float else "a != b"
        return order, concat([order[:1] >= 0, compute("unique", differ, [in_order[1:], in_order[:-1]], "bool", None)])

    def counts(self) -> Tensor:
        return diff(self._starts, append=self._x.size)

    def inverse_indices(self) -> Tensor:
        return _taken(cumsum(self._is_first) - 1, argsort(self._order)).reshape(self._x.shape)


def unique_values(x: Operand) -> Tensor:
    """The distinct values of x, in ascending order. It waits for the GPU."""
    return _Groups("unique_values", x).values


def unique_counts(x: Operand) -> UniqueCounts:
    """The distinct values of x, and how often each occurs."""
    groups = _Groups("unique_counts", x)
    return UniqueCounts(groups.values, groups.counts())


def unique_inverse(x: Operand) -> UniqueInverse:
    """The distinct values of x, and for each element of x its index among them."""
    groups = _Groups("unique_inverse", x)
    return UniqueInverse(groups.values, groups.inverse_indices())


def unique_all(x: Operand) -> UniqueAll:
    """The distinct values of x, the flat index at which each first occurs, the inverse indices and the counts."""
    groups = _Groups("unique_all", x)
    return UniqueAll(groups.values, groups.indices, groups.inverse_indices(), groups.counts())


@tensor_op
def isin(x1: Operand, x2: Operand, *, invert: bool = False) -> Tensor:
    """Whether each value of x1 is in x2, or with `invert` whether it is not."""
    values = sought("x1", x1)
    members = sought("x2", x2)
    # As in a comparison, a Python number is rounded to the floats beside it.
    if isinstance(x1, int | float) and members.is_float:
        values = values.astype(members.dtype)
    if isinstance(x2, int | float) and values.is_float:
        members = members.astype(values.dtype)
    table = sort(members.reshape(-1))
    matches = searchsorted(table, values, "right") - searchsorted(table, values, "left")
    is_member = "(a > 0.0 && !is_nan(b))"
    return compute("isin", f"!{is_member}" if invert else is_member, [matches, values], "bool")

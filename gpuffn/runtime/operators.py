"""A tensor's operators and its members that compute. `gpuffn.ops` has the functions behind them, and fills in `ops`."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn.errors import ArgumentTypeError

if TYPE_CHECKING:
    from gpuffn.runtime.tensor import Tensor

Axes = int | Sequence[int] | None
ops: Any = SimpleNamespace()


def _binary(name: str, reflected: bool = False) -> Callable[[Any, "Tensor | ArrayLike"], "Tensor"]:
    def operator(self: Any, other: "Tensor | ArrayLike") -> Any:
        if not isinstance(other, Operators | int | float | np.generic | list | tuple) and not hasattr(
            other, "__array__"
        ):
            return NotImplemented
        return getattr(ops, name)(other, self) if reflected else getattr(ops, name)(self, other)

    return operator


def _call(name: str, *arguments: object) -> "Tensor":
    result: Tensor = getattr(ops, name)(*arguments)
    return result


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # an array on the left leaves the operator to the tensor
    shape: tuple[int, ...]

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("less", True), _binary("less_equal", True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return _call("negative", self)

    def __abs__(self) -> "Tensor":
        return _call("abs", self)

    def __getitem__(self, index: object) -> "Tensor":
        return _call("index", self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len needs a tensor with an axis, got one of shape ()")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same values under another shape, in which one size may be -1. It is a view where NumPy's would be."""
        return _call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """A view with its axes in this order, as in NumPy. With none, they are reversed."""
        return _call("transpose", self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    @property
    def T(self) -> "Tensor":
        """A view with its axes reversed."""
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """A copy in another dtype. Floats become integers by truncation."""
        return _call("astype", self, dtype)

    def detach(self) -> "Tensor":
        """A copy through which no gradient passes."""
        return _call("detach", self)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """The sum, over some axes or over all."""
        return _call("sum", self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """The mean, over some axes or over all."""
        return _call("mean", self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """The largest value, over some axes or over all."""
        return _call("max", self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """The smallest value, over some axes or over all."""
        return _call("min", self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        """The index of the largest value, over an axis or over all."""
        return _call("argmax", self, axis, keepdims)

"""A tensor's operators and its members that compute. `gpuffn.ops` has the functions behind them, and fills in `ops`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from gpuffn.runtime.tensor import Tensor

Axes = int | Sequence[int] | None
Operator = Callable[[Any, "Tensor | ArrayLike"], "Tensor"]
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
"""Those of the array API standard. Each has all that the ones before it have."""
ops: Any = SimpleNamespace()


def _is_operand(value: object) -> bool:
    return isinstance(value, Operators | int | float | np.generic | list | tuple) or hasattr(value, "__array__")


def _binary(name: str) -> Operator:
    def operator(self: Any, other: "Tensor | ArrayLike") -> Any:
        return getattr(ops, name)(self, other) if _is_operand(other) else NotImplemented

    return operator


def _three_forms(name: str) -> tuple[Operator, Operator, Operator]:
    """An operator, its reflected form and its in-place form."""

    def reflected(self: Any, other: "Tensor | ArrayLike") -> Any:
        return getattr(ops, name)(other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Any, other: "Tensor | ArrayLike") -> Any:
        return ops.update(self, getattr(ops, name), other) if _is_operand(other) else NotImplemented

    return _binary(name), reflected, in_place


def _call(name: str, *arguments: object, out: None = None, **options: object) -> "Tensor":
    """NumPy's functions, such as `np.sum`, call the member of their name, and pass `out` and `dtype` along."""
    if out is not None:
        raise ArgumentError("out must be None for a tensor: assign the result instead")
    if options.get("dtype") is None:
        options.pop("dtype", None)
    result: Tensor = getattr(ops, name)(*arguments, **options)
    return result


def _reduction(name: str, summary: str) -> Callable[..., "Tensor"]:
    def member(self: Any, axis: Axes = None, keepdims: bool = False, **options: Any) -> "Tensor":
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        return _call(name, self, axis=axis, keepdims=keepdims, **options)

    member.__name__ = name
    member.__doc__ = f"{summary}, over some axes or over all."
    return member


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # an array on the left leaves the operator to the tensor
    shape: tuple[int, ...]

    __add__, __radd__, __iadd__ = _three_forms("add")
    __sub__, __rsub__, __isub__ = _three_forms("subtract")
    __mul__, __rmul__, __imul__ = _three_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _three_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _three_forms("remainder")
    __pow__, __rpow__, __ipow__ = _three_forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _three_forms("matmul")
    __and__, __rand__, __iand__ = _three_forms("bitwise_and")
    __or__, __ror__, __ior__ = _three_forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _three_forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _three_forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _three_forms("bitwise_right_shift")
    __lt__, __gt__, _ = _three_forms("less")
    __le__, __ge__, _ = _three_forms("less_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    del _

    def __neg__(self) -> "Tensor":
        return _call("negative", self)

    def __pos__(self) -> "Tensor":
        return _call("positive", self)

    def __invert__(self) -> "Tensor":
        return _call("bitwise_invert", self)

    def __abs__(self) -> "Tensor":
        return _call("abs", self)

    def __getitem__(self, index: object) -> "Tensor":
        return _call("index", self, index)

    def __setitem__(self, index: object, value: "Tensor | ArrayLike") -> None:
        ops.set_items(self, index, value)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len needs a tensor with an axis, got one of shape ()")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"api_version must be one of {', '.join(API_VERSIONS)}, got {api_version!r}")
        return sys.modules["gpuffn"]

    def __copy__(self) -> "Tensor":
        return self.detach()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.detach()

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

    @property
    def mT(self) -> "Tensor":
        """A view with its last two axes swapped."""
        return _call("matrix_transpose", self)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """A copy in another dtype. Floats become integers by truncation."""
        return _call("astype", self, dtype)

    def to_device(self, device: Any, /, *, stream: None = None) -> "Tensor":
        """The tensor itself if it is on that device, and otherwise a copy, which goes through the host."""
        return _call("asarray", self, device=device)

    def detach(self) -> "Tensor":
        """A copy through which no gradient passes."""
        return _call("detach", self)

    def cumsum(self, axis: int | None = None, **options: Any) -> "Tensor":
        """The running sums along an axis, or with no axis of the flattened tensor."""
        return _call("cumsum", self, axis=axis, **options)

    sum = _reduction("sum", "The sum")
    prod = _reduction("prod", "The product")
    mean = _reduction("mean", "The mean")
    var = _reduction("var", "The variance")
    std = _reduction("std", "The standard deviation")
    max = _reduction("max", "The largest value")
    min = _reduction("min", "The smallest value")
    all = _reduction("all", "Whether every value is true")
    any = _reduction("any", "Whether any value is true")
    argmax = _reduction("argmax", "The index of the largest value")
    argmin = _reduction("argmin", "The index of the smallest value")

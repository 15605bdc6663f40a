"""A tensor's operators and its members that compute. `gpuffn.ops` has the functions behind them, and fills in `ops`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn.errors import ArgumentError, ArgumentTypeError

TensorT = TypeVar("TensorT", bound="Operators")
Axes = int | Sequence[int] | None
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
"""The versions of the array API standard. Each has all that the ones before it have."""
ops: Any = SimpleNamespace()


def _is_operand(value: object) -> bool:
    return isinstance(value, Operators | int | float | np.generic | list | tuple) or hasattr(value, "__array__")


def _binary(name: str) -> Callable[[TensorT, ArrayLike], TensorT]:
    def operator(self: TensorT, other: ArrayLike) -> Any:
        return getattr(ops, name)(self, other) if _is_operand(other) else NotImplemented

    return operator


def _reflected(name: str) -> Callable[[TensorT, ArrayLike], TensorT]:
    def reflected(self: TensorT, other: ArrayLike) -> Any:
        return getattr(ops, name)(other, self) if _is_operand(other) else NotImplemented

    return reflected


def _in_place(name: str) -> Callable[[TensorT, ArrayLike], TensorT]:
    def in_place(self: TensorT, other: ArrayLike) -> Any:
        return ops.update(self, getattr(ops, name), other) if _is_operand(other) else NotImplemented

    return in_place


def _call(name: str, tensor: TensorT, *arguments: object, out: None = None, **options: object) -> TensorT:
    """NumPy's functions, such as `np.sum`, call the member of their name, and pass `out` and `dtype` along."""
    if out is not None:
        raise ArgumentError("out must be None for a tensor: assign the result instead")
    if options.get("dtype") is None:
        options.pop("dtype", None)
    result: TensorT = getattr(ops, name)(tensor, *arguments, **options)
    return result


def _reduction(name: str, summary: str) -> Callable[..., TensorT]:
    def member(self: TensorT, axis: Axes = None, keepdims: bool = False, **options: Any) -> TensorT:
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

    __add__ = _binary("add")
    __radd__ = _reflected("add")
    __iadd__ = _in_place("add")

    __sub__ = _binary("subtract")
    __rsub__ = _reflected("subtract")
    __isub__ = _in_place("subtract")

    __mul__ = _binary("multiply")
    __rmul__ = _reflected("multiply")
    __imul__ = _in_place("multiply")

    __truediv__ = _binary("divide")
    __rtruediv__ = _reflected("divide")
    __itruediv__ = _in_place("divide")

    __floordiv__ = _binary("floor_divide")
    __rfloordiv__ = _reflected("floor_divide")
    __ifloordiv__ = _in_place("floor_divide")

    __mod__ = _binary("remainder")
    __rmod__ = _reflected("remainder")
    __imod__ = _in_place("remainder")

    __pow__ = _binary("pow")
    __rpow__ = _reflected("pow")
    __ipow__ = _in_place("pow")

    __matmul__ = _binary("matmul")
    __rmatmul__ = _reflected("matmul")
    __imatmul__ = _in_place("matmul")

    __and__ = _binary("bitwise_and")
    __rand__ = _reflected("bitwise_and")
    __iand__ = _in_place("bitwise_and")

    __or__ = _binary("bitwise_or")
    __ror__ = _reflected("bitwise_or")
    __ior__ = _in_place("bitwise_or")

    __xor__ = _binary("bitwise_xor")
    __rxor__ = _reflected("bitwise_xor")
    __ixor__ = _in_place("bitwise_xor")

    __lshift__ = _binary("bitwise_left_shift")
    __rlshift__ = _reflected("bitwise_left_shift")
    __ilshift__ = _in_place("bitwise_left_shift")

    __rshift__ = _binary("bitwise_right_shift")
    __rrshift__ = _reflected("bitwise_right_shift")
    __irshift__ = _in_place("bitwise_right_shift")

    __lt__ = _binary("less")
    __gt__ = _reflected("less")
    __le__ = _binary("less_equal")
    __ge__ = _reflected("less_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Self:
        return _call("negative", self)

    def __pos__(self) -> Self:
        return _call("positive", self)

    def __invert__(self) -> Self:
        return _call("bitwise_invert", self)

    def __abs__(self) -> Self:
        return _call("abs", self)

    def __getitem__(self, index: object) -> Self:
        return _call("index", self, index)

    def __setitem__(self, index: object, value: ArrayLike) -> None:
        ops.set_items(self, index, value)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len needs a tensor with an axis, got one of shape ()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"api_version must be one of {', '.join(API_VERSIONS)}, got {api_version!r}")
        return sys.modules["gpuffn"]

    def __copy__(self) -> Self:
        return self.detach()

    def __deepcopy__(self, memo: object) -> Self:
        return self.detach()

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same values under another shape, in which one size may be -1. It is a view where NumPy's would be."""
        return _call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with its axes in this order, as in NumPy. With none, they are reversed."""
        if len(axes) == 1:
            return _call("transpose", self, axes[0])
        return _call("transpose", self, axes or None)

    @property
    def T(self) -> Self:
        """A view with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """A view with its last two axes swapped."""
        return _call("matrix_transpose", self)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy in another dtype. Floats become integers by truncation."""
        return _call("astype", self, dtype)

    def to_device(self, device: Any, /, *, stream: None = None) -> Self:
        """The tensor itself if it is on that device, and otherwise a copy, which goes through the host."""
        return _call("asarray", self, device=device)

    def detach(self) -> Self:
        """A copy through which no gradient passes."""
        return _call("detach", self)

    def cumsum(self, axis: int | None = None, **options: Any) -> Self:
        """The running sums along an axis, or with no axis of the flattened tensor."""
        return _call("cumsum", self, axis=axis, **options)

    sum: Callable[..., Self] = _reduction("sum", "The sum")
    prod: Callable[..., Self] = _reduction("prod", "The product")
    mean: Callable[..., Self] = _reduction("mean", "The mean")
    var: Callable[..., Self] = _reduction("var", "The variance")
    std: Callable[..., Self] = _reduction("std", "The standard deviation")
    max: Callable[..., Self] = _reduction("max", "The largest value")
    min: Callable[..., Self] = _reduction("min", "The smallest value")
    all: Callable[..., Self] = _reduction("all", "Whether every value is true")
    any: Callable[..., Self] = _reduction("any", "Whether any value is true")
    argmax: Callable[..., Self] = _reduction("argmax", "The index of the largest value")
    argmin: Callable[..., Self] = _reduction("argmin", "The index of the smallest value")

"""What a row of the table is, and what it gets to work with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

import gpuffn as gf
from gpuffn.torch.dtypes import device_dtype, in_dtype
from gpuffn.torch.options import Options

F = TypeVar("F", bound=Callable[..., Any])
aten = torch.ops.aten
prims = torch.ops.prims


class Session:
    """One recording of some steps, with the checks that only the device can make. They are read after it has run."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._checks: list[gf.Tensor] = []
        self._faults: list[tuple[type[gf.Error], str]] = []
        self._passed: gf.Tensor | None = None

    def require(self, condition: gf.Tensor, kind: type[gf.Error], message: str) -> None:
        self._checks.append(condition.all())
        self._faults.append((kind, message))

    def join_checks(self) -> None:
        """Call this last in the recording."""
        self._passed = gf.stack(self._checks) if self._checks else None
        self._checks = []

    def raise_faults(self) -> None:
        if self._passed is None:
            return
        for has_passed, (kind, message) in zip(self._passed.numpy(), self._faults, strict=True):
            if not has_passed:
                raise kind(message)


class Call(NamedTuple):
    """The first argument of each lowering."""

    node: torch.fx.Node
    session: Session

    @property
    def device(self) -> gf.Device:
        return self.session.options.device

    @property
    def dtype(self) -> str:
        """The dtype of its result on the device."""
        return device_dtype(self.node.meta["val"].dtype)

    def require_32_bits(self, fits: gf.Tensor) -> None:
        message = f"A result of {self.node.target} does not fit gpuffn's integers of 32 bits"
        self.session.require(fits, gf.NumericalError, message)


def _in_dtypes(result: Any, example: Any) -> Any:
    if isinstance(example, torch.Tensor) and isinstance(result, gf.Tensor):
        return in_dtype(result, example.dtype)
    if isinstance(example, list | tuple) and isinstance(result, list | tuple):
        return [_in_dtypes(*pair) for pair in zip(result, example, strict=True)]
    return result


class Lowering(NamedTuple):
    function: Callable[..., Any]
    """It takes a `Call`, and then the op's own arguments. It gives None for a result that only training needs."""
    takes_weights: bool = False
    """It gets a model's weight before that is uploaded."""

    def run(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return _in_dtypes(self.function(call, *args, **kwargs), call.node.meta.get("val"))


TABLE: dict[Any, Lowering] = {}


def lowers(*targets: Any, takes_weights: bool = False) -> Callable[[F], F]:
    """Add a function to the table, for some ops or overloads. With none, it is a target that `fusions` puts in."""

    def add(function: F) -> F:
        TABLE.update(dict.fromkeys(targets or [function], Lowering(function, takes_weights)))
        return function

    return add


def cast(value: Any, dtype: str) -> Any:
    """A tensor in `dtype`, or a Python number as it is."""
    return value.astype(dtype) if isinstance(value, gf.Tensor) and value.dtype != dtype else value

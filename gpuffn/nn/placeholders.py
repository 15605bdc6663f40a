"""A model is first built from its sizes alone. Its weights are then placeholders, which a loader counts and fills."""

import contextvars
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gpuffn.checks import Array

T = TypeVar("T")
_is_sizing = contextvars.ContextVar("is_sizing", default=False)
is_sizing = _is_sizing.get


def from_sizes(build: Callable[[], T]) -> T:
    """Call `build`. The layers that it makes have placeholders for their weights, and no device."""
    context = contextvars.Context()
    context.run(_is_sizing.set, True)
    return context.run(build)


class Kind(enum.Enum):
    """What a placeholder becomes."""

    PARAMETER = enum.auto()
    HOST_ARRAY = enum.auto()
    MATRIX = enum.auto()
    """A packed weight. Where its sources differ in dtype, it is a tuple of them."""
    TABLE = enum.auto()
    """A packed weight whose rows are looked up."""
    EXPERTS = enum.auto()
    """A stack of packed weights."""


class Scope(enum.Enum):
    """The module under whose name a checkpoint has a tensor."""

    LAYER = enum.auto()
    PARENT = enum.auto()
    MODEL = enum.auto()


class Source(NamedTuple):
    """One of a checkpoint's tensors, from which a weight is made."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    """The rows that are taken, where those are not all."""
    default: float | None = None
    """The value that stands in for the tensor, where a checkpoint may lack it."""


@dataclass(eq=False)
class Placeholder:
    shape: tuple[int, ...]
    kind: Kind = Kind.PARAMETER
    exact: bool = False
    """It is never quantized."""
    sources: Sequence[Source] = ()
    """With none, the checkpoint has the weight under its dotted name in the model."""
    scope: Scope = Scope.LAYER
    combine: Callable[[list[Array]], Array] = np.concatenate
    """It makes the values of a parameter or a host array from those of its sources."""


def stored_as(weight: T, **fields: Any) -> T:
    """Say how a checkpoint holds a new weight, by the fields of `Placeholder`. A real weight is left as it is."""
    if isinstance(weight, Placeholder):
        vars(weight).update(fields)
    return weight


def host_array(values: ArrayLike) -> Any:
    """A small NumPy array that a checkpoint fills, for a value that `__call__` needs as a number. It starts as `values`.

    It is not in a state dict.
    """
    return Placeholder(np.shape(values), Kind.HOST_ARRAY) if is_sizing() else np.array(values, np.float32)


def constant(value: float, *shape: int) -> Array:
    """The first values of a parameter. They take no memory, since sizes from a file may be absurd."""
    return np.broadcast_to(np.float32(value), shape)

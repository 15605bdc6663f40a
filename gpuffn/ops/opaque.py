"""Calling a user's function as one step of the tape, which sees only what goes in and what comes out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gpuffn.errors import ArgumentTypeError
from gpuffn.runtime.tape import key_of
from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")


def require_callable(name: str, value: T) -> T:
    if not callable(value):
        raise ArgumentTypeError(f"{name} must be a function, got {value!r:.60}")
    return value


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors of nested tuples, lists and dicts, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with each tensor replaced, in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({key_of(each): each for each in tensors}.values())


def unshared(result: T, inputs: Sequence[Tensor]) -> T:
    """`result` with a copy for each tensor that lies in an input or an earlier result, as a step's outputs need."""
    taken = {each.memory for each in inputs}

    def own(output: Tensor) -> Tensor:
        if output.memory in taken:
            return output.detach()
        taken.add(output.memory)
        return output

    copied: T = map_tensors(own, result)
    return copied

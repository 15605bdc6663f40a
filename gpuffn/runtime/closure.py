"""Learning which tensors a user's function reaches, as arguments or by closing over them, from the ops that it calls."""

import contextvars
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")


class Closure:
    """The tensors that one function uses. They are held weakly, so intermediates are freed as they otherwise would be."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # These sets have the ids of memories. An id is used again only by a newer memory, and never by an operand's.
        self._made: set[int] = set()
        self._written: set[int] = set()

    def run(self, work: Callable[[], T]) -> T:
        def watched() -> T:
            _closures.set((*_closures.get(), self))
            return work()

        return contextvars.copy_context().run(watched)

    def operands(self) -> list[Tensor]:
        """The tensors that the function used, and that none of its ops made."""
        return [each for each in self._seen.values() if self.is_from_outside(each)]

    def read_from_outside(self) -> list[Tensor]:
        """The `operands`, and also the inputs of ops through which no gradient passes, such as a comparison."""
        return [each for each in (*self._seen.values(), *self._read.values()) if self.is_from_outside(each)]

    def results(self) -> list[Tensor]:
        """The tensors that its ops made, and that something still holds."""
        return [each for each in self._seen.values() if not self.is_from_outside(each)]

    def is_from_outside(self, tensor: Tensor) -> bool:
        return id(tensor.memory) not in self._made

    def has_written(self, tensor: Tensor) -> bool:
        return id(tensor.memory) in self._written


_closures: contextvars.ContextVar[tuple[Closure, ...]] = contextvars.ContextVar("closures", default=())


def is_watched() -> bool:
    return bool(_closures.get())


def note_operands(inputs: Iterable[object], outputs: Sequence[Tensor] = ()) -> None:
    """Note an op. An output that lies in an input's memory is a view, and any other is new."""
    closures = _closures.get()
    if not closures:
        return
    tensors = {id(each): each for each in inputs if isinstance(each, Tensor)}
    made = {id(each.memory) for each in outputs} - {id(each.memory) for each in tensors.values()}
    for closure in closures:
        closure._seen.update(tensors | {id(each): each for each in outputs})
        closure._made |= made


def note_reads(operands: Iterable[object]) -> None:
    for closure in _closures.get():
        closure._read.update({id(each): each for each in operands if isinstance(each, Tensor)})


def note_write(target: Tensor, source: Tensor | None) -> None:
    note_operands([target, source])
    for closure in _closures.get():
        closure._written.add(id(target.memory))

"""The commands of one call, with numbers in place of its tensors, so that they can be recorded again on others."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuffn.runtime.commands import Command, Copy, Dispatch, Range, RawDispatch
from gpuffn.runtime.memory import Allocation, Memory, Restoring
from gpuffn.runtime.signatures import Signature
from gpuffn.runtime.tensor import Tensor

Build = Callable[[Sequence[Tensor], Sequence[Any]], Any]
"""From a call's tensors, and all its memories by their numbers, to its result."""


class NoTraceError(Exception):
    """The call reached something that is neither an operand nor of its own making."""


class _New(NamedTuple):
    nbytes: int
    dropped_before: tuple[int, ...]
    """The memories that were no longer needed by then. Their storage may serve this one."""


class _Place(NamedTuple):
    memory: int
    offset: int
    size: int


class Trace:
    """The operands' memories have the first numbers, and those that the call made have the rest, in their order."""

    def __init__(
        self,
        signature: Signature,
        versions: Sequence[int],
        events: Sequence[object],
        commands: Sequence[Command],
        result: object,
    ) -> None:
        """`versions` are the operands' from before the call, and `events` is what the recorder logged during it."""
        operands = list(signature.memories)
        self._numbers = {id(memory.ref): number for number, memory in enumerate(operands)}
        self._new: list[_New] = []
        self.restored: list[int] = []
        """The operands that were passed to `restore_on_replay`."""
        self._read_events(events, signature)
        self._commands = [self._without_storage(command) for command in commands]
        self._build = self._builder(result, signature.tensors)
        used = {place.memory for _, places in self._commands for place in places}
        self.written = [number for number, memory in enumerate(operands) if memory.version != versions[number]]
        self.uses = [(number, number in self.written) for number in range(len(operands)) if number in used]
        """Each operand that the commands bind, and whether they write it."""
        del self._numbers

    def _read_events(self, events: Sequence[object], signature: Signature) -> None:
        watched: dict[int, int] = {}
        dropped: list[int] = []
        for event in events:
            if isinstance(event, Allocation):
                number = len(signature.memories) + len(self._new)
                self._numbers[id(event.owner)] = number
                watched[id(event.watch)] = number
                self._new.append(_New(event.nbytes, tuple(dropped)))
                dropped = []
                if (memory := event.owner()) and memory.overflow is not None:
                    raise NoTraceError
            elif isinstance(event, weakref.ref) and id(event) in watched:
                dropped.append(watched[id(event)])
            elif isinstance(event, Restoring) and (number := self._number(event.owner)) < len(signature.memories):
                self.restored.append(number)

    def _number(self, owner: object) -> int:
        if id(owner) not in self._numbers:
            raise NoTraceError
        return self._numbers[id(owner)]

    def _without_storage(self, command: Command) -> tuple[Dispatch | None, list[_Place]]:
        """A copy has None in place of a dispatch."""
        if isinstance(command, RawDispatch):
            raise NoTraceError
        ranges = (command.source, command.destination) if isinstance(command, Copy) else command.ranges
        places = [_Place(self._number(each.owner), each.offset, each.size) for each in ranges]
        return None if isinstance(command, Copy) else command.on(()), places

    def _builder(self, result: object, operands: Sequence[Tensor]) -> Build:
        if result is None:
            return lambda tensors, memories: None
        if isinstance(result, Tensor):
            return self._tensor_builder(result, operands)
        if not isinstance(result, tuple | list):
            raise NoTraceError
        members = [self._builder(each, operands) for each in result]
        collect = getattr(result, "_make", type(result))  # A named tuple has `_make`.
        return lambda tensors, memories: collect([build(tensors, memories) for build in members])

    def _tensor_builder(self, result: Tensor, operands: Sequence[Tensor]) -> Build:
        position = next((index for index, operand in enumerate(operands) if operand is result), None)
        if position is not None:
            return lambda tensors, memories: tensors[position]
        number = self._number(result.memory.ref)
        layout = result.shape, result.dtype, result.start, result.own_strides
        return lambda tensors, memories: Tensor(memories[number], *layout)

    def instantiate(self, signature: Signature, allocate: Callable[[int], Memory]) -> tuple[list[Command], Any]:
        """The commands and the result of a call with this signature.

        Memory is taken and dropped in the order of the first call, so the call needs no more of it than that one did.
        """
        memories: list[Any] = list(signature.memories)
        holders = [(memory.storage, memory.ref) for memory in memories]
        for nbytes, dropped_before in self._new:
            for number in dropped_before:
                memories[number] = None
            memories.append(allocate(nbytes))
            holders.append((memories[-1].storage, memories[-1].ref))
        commands: list[Command] = []
        for dispatch, places in self._commands:
            ranges = []
            for number, offset, size in places:
                storage, owner = holders[number]
                ranges.append(Range(storage, offset, size, owner))
            commands.append(dispatch.on(tuple(ranges)) if dispatch else Copy(*ranges))
        return commands, self._build(signature.tensors, memories)

"""The commands of one call, with numbers in place of its tensors, so that they can be given again for others."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuffn.runtime.commands import Command, Copy, Dispatch, Range, RawDispatch
from gpuffn.runtime.memory import QUEUED, Allocation, Memory, Restoring, clock
from gpuffn.runtime.recording import Recording
from gpuffn.runtime.signatures import Signature
from gpuffn.runtime.storage import Storage
from gpuffn.runtime.tensor import Tensor

Build = Callable[[Sequence[Tensor], Any], Any]
"""From a call's tensors, and its memories by their numbers, to its result."""


class NoTraceError(Exception):
    """The call reached something that is neither an operand nor of its own making."""


class Call(NamedTuple):
    """A call that has just been recorded."""

    signature: Signature
    versions: Sequence[int]
    """The versions of the operands' memories before the call."""
    log: Sequence[object]
    """What the recorder logged during it."""
    commands: Sequence[Command]
    result: object


class _Place(NamedTuple):
    memory: int
    offset: int
    size: int


class _Numbering:
    """Numbers for a call's memories: first those of its operands, and then those that it made, in their order."""

    def __init__(self, call: Call) -> None:
        self.operands = list(call.signature.memories)
        self.allocations = [each for each in call.log if isinstance(each, Allocation)]
        owners = [*(each.ref for each in self.operands), *(each.owner for each in self.allocations)]
        self._numbers = {id(owner): number for number, owner in enumerate(owners)}
        self.written = [number for number, each in enumerate(self.operands) if each.version != call.versions[number]]
        self.returned: set[int] = set()
        """The new memories that the result lies in."""
        self.build = self._builder(call.result, call.signature.tensors)
        for owner in owners:
            memory = owner()
            if memory and memory.overflow is not None:
                raise NoTraceError

    def number(self, owner: object) -> int:
        if id(owner) not in self._numbers:
            raise NoTraceError
        return self._numbers[id(owner)]

    def without_storage(self, command: Command) -> tuple[Dispatch | None, list[_Place]]:
        """A command's dispatch, which is None for a copy, and the places of its ranges."""
        if isinstance(command, RawDispatch):
            raise NoTraceError
        dispatch = None if isinstance(command, Copy) else command.on(())
        ranges = (command.source, command.destination) if isinstance(command, Copy) else command.ranges
        places = [_Place(self.number(each.owner), each.offset, each.size) for each in ranges]
        return dispatch, places

    def _builder(self, result: object, tensors: Sequence[Tensor]) -> Build:
        # A call that reads no value back can only have worked a number out from its signature.
        if result is None or isinstance(result, int):
            return lambda tensors, memories: result
        if isinstance(result, Tensor):
            return self._tensor_builder(result, tensors)
        if not isinstance(result, tuple | list):
            raise NoTraceError
        members = [self._builder(each, tensors) for each in result]
        collect = getattr(type(result), "_make", type(result))  # A named tuple has `_make`.
        return lambda tensors, memories: collect([build(tensors, memories) for build in members])

    def _tensor_builder(self, result: Tensor, tensors: Sequence[Tensor]) -> Build:
        position = next((index for index, operand in enumerate(tensors) if operand is result), None)
        if position is not None:
            return lambda tensors, memories: tensors[position]
        number = self.number(result.memory.ref)
        if number >= len(self.operands):
            self.returned.add(number)
        layout = result.shape, result.dtype, result.start, result.own_strides
        return lambda tensors, memories: Tensor(memories[number], *layout)


class Trace:
    def __init__(self, call: Call, numbering: _Numbering) -> None:
        self._commands = [numbering.without_storage(command) for command in call.commands]
        self._bound = {place.memory for _, places in self._commands for place in places}
        self._build = numbering.build

    def _commands_on(self, holders: Any, signature: Signature) -> list[Command]:
        """`holders` has the storage and the owner of each memory, by its number."""
        commands: list[Command] = []
        for dispatch, places in self._commands:
            ranges = []
            for number, offset, size in places:
                storage, owner = holders[number]
                ranges.append(Range(storage, offset, size, owner))
            if dispatch is None:
                commands.append(Copy(*ranges))
                continue
            own = dispatch.on(tuple(ranges))
            commands.append(own)
            if signature.number:
                own.params = signature.number + own.params[len(signature.number) :]
        return commands


class RecordedTrace(Trace):
    """The trace of a call within a recording. Its commands are not fused, since they may yet fuse with their neighbours."""

    def __init__(self, call: Call) -> None:
        numbering = _Numbering(call)
        super().__init__(call, numbering)
        operands = range(len(numbering.operands))
        self._uses = [(number, number in numbering.written) for number in operands if number in self._bound]
        restored = {numbering.number(each.owner) for each in call.log if isinstance(each, Restoring)}
        self._restored = [number for number in operands if number in restored]
        self._new: list[tuple[int, list[int]]] = []
        """The bytes of each memory that it makes, and the memories that it has dropped since the one before."""
        watched = {id(each.watch): numbering.number(each.owner) for each in numbering.allocations}
        dropped: list[int] = []
        for entry in call.log:
            if isinstance(entry, Allocation):
                self._new.append((entry.nbytes, dropped))
                dropped = []
            elif isinstance(entry, weakref.ref) and id(entry) in watched:
                dropped.append(watched[id(entry)])

    def record(self, recorder: Recording, signature: Signature) -> Any:
        """Record it, all or nothing. Memory is taken and dropped as the call itself would, so no more of it is needed."""
        with recorder.atomically():
            memories: list[Any] = list(signature.memories)
            for number, writes in self._uses:
                recorder.use_memory("An operand", memories[number], writes)
            for number in self._restored:
                recorder.restore_on_replay(memories[number])
            holders = [(memory.storage, memory.ref) for memory in memories]
            for nbytes, dropped in self._new:
                for number in dropped:
                    memories[number] = None
                memories.append(recorder.allocate(nbytes))
                holders.append((memories[-1].storage, memories[-1].ref))
            recorder.commands += self._commands_on(holders, signature)
            return self._build(signature.tensors, memories)


class EagerTrace(Trace):
    """The trace of a call that was a whole recording. Its commands are fused, and go to the queue with no recorder."""

    def __init__(self, call: Call) -> None:
        numbering = _Numbering(call)
        super().__init__(call, numbering)
        self._written = numbering.written
        # Fusion went by which memories shared a storage, so the same ones must share one again.
        sharers: dict[int, dict[int, int]] = {}
        for number, allocation in enumerate(numbering.allocations, len(numbering.operands)):
            if number in self._bound or number in numbering.returned:
                sharers.setdefault(allocation.serial, {})[number] = allocation.nbytes
        self._storages = [(max(sizes.values()), list(sizes.items())) for sizes in sharers.values()]
        """Each storage's bytes, with the number and the bytes of each memory that it serves in turn."""
        self._returned = numbering.returned

    def run(self, signature: Signature) -> Any:
        device = signature.device
        assert device
        memories = dict(enumerate(signature.memories))
        holders = {number: (memory.storage, None) for number, memory in memories.items()}
        scratch: list[Storage] = []
        for most_bytes, served in self._storages:
            storage = device.take(most_bytes)
            for number, _ in served:
                holders[number] = storage, None
            last, nbytes = served[-1]
            if last in self._returned:
                memories[last] = Memory(device, storage, nbytes, QUEUED)
            else:
                scratch.append(storage)
        for number in self._written:
            memories[number].version += 1
            memories[number].written_at = next(clock)
        device.queue.gather(self._commands_on(holders, signature))
        for storage in scratch:
            device.spares.put(storage)
        return self._build(signature.tensors, memories)

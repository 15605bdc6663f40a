"""Leaving out the last commands of a function's second run, where the backward pass reads none of their results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeVar

from gpuffn.runtime.commands import Command, Copy, Dispatch, Range, RawDispatch
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")


def _ranges(commands: Iterable[Command]) -> list[Range]:
    ranges: list[Range] = []
    for command in commands:
        if isinstance(command, Dispatch):
            ranges += command.ranges
        elif isinstance(command, Copy):
            ranges += command.source, command.destination
    return ranges


class _ReportingCommands(list[Command]):
    """A recorder's commands, which call `after_launch` whenever a kernel or a trace has added its own."""

    def __init__(self, commands: Iterable[Command], after_launch: Callable[[], None]) -> None:
        super().__init__(commands)
        self._after_launch = after_launch

    def append(self, command: Command) -> None:
        self.__iadd__([command])

    def __iadd__(self, commands: Iterable[Command]) -> Self:  # type: ignore[override, misc]
        self.extend(commands)
        self._after_launch()
        return self


class UnreadTail:
    """Watches a run, to learn which launch last writes each memory. It keeps no memory alive.

    A command does not say which of its ranges it writes, but a memory counts its writes. So the counts are compared after
    each launch. Memories go by the id of the weak reference that their ranges have as the owner.
    """

    def __init__(self, recorder: CommandRecorder, inputs: Sequence[Tensor]) -> None:
        self._recorder = recorder
        self._start = len(recorder.commands)
        self._commands: list[Command] = []
        self._versions = {id(each.memory.ref): each.memory.version for each in inputs}
        self._latest_written: list[Range] = []
        self._last_writes: dict[int, tuple[Range, int]] = {}
        """For each memory, a range of it, and the number of commands up to the end of the last launch that writes it."""

    def watch(self, run: Callable[[], T]) -> T:
        recorder = self._recorder
        plain = recorder.commands
        recorder.commands = _ReportingCommands(plain, self._note_writes)
        try:
            result = run()
            self._note_writes()
        finally:
            plain[:] = recorder.commands
            recorder.commands = plain
        return result

    def _note_writes(self) -> None:
        new = self._recorder.commands[self._start + len(self._commands) :]
        self._commands += new
        written = []
        for each in _ranges(new):
            memory = each.owner() if each.owner else None
            if memory is not None and self._was_written(memory, id(each.owner)):
                self._versions[id(each.owner)] = memory.version
                written.append(each)
        # A large write is counted once and launched in pieces, so a launch with no new write continues the one before.
        self._latest_written = written or self._latest_written
        for each in self._latest_written:
            self._last_writes[id(each.owner)] = each, len(self._commands)

    def _was_written(self, memory: Memory, owner: int) -> bool:
        if owner in self._versions:
            return self._versions[owner] != memory.version
        return self._recorder.status in (memory.origin, memory.writer)

    def drop(self) -> None:
        """Call after the backward pass. A result is needed if that pass uses it, or if anything still holds it."""
        commands = self._recorder.commands
        end = self._start + len(self._commands)
        if commands[self._start : end] != self._commands:
            return  # Commands were undone or reordered, so the positions mean nothing.
        if any(isinstance(each, RawDispatch) for each in commands[self._start :]):
            return  # The user's own dispatches may use any buffer.
        used_later = {id(each.owner) for each in _ranges(commands[end:])}
        needed = 0
        for owner, (written, count) in self._last_writes.items():
            is_held = written.owner is not None and written.owner() is not None
            if owner in used_later or is_held or written.storage.is_exposed:
                needed = max(needed, count)
        del commands[self._start + needed : end]

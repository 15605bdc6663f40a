"""Commands, bound once and encoded any number of times."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuffn.runtime.bind_groups import bind_group_key, make_bind_group
from gpuffn.runtime.commands import PARAMS_BYTES, Command, Copy, Dispatch, RawDispatch
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Status, clock
from gpuffn.runtime.parameter_slots import PARAMETER_USAGE, slots_in_a_buffer
from gpuffn.runtime.pass_counter import CommandBuffer, Encode
from gpuffn.runtime.passes import ComputePass, Launch
from gpuffn.runtime.profiling import Timer
from gpuffn.runtime.raw import GRID_BYTES
from gpuffn.runtime.storage import Storage
from gpuffn.runtime.submits import BufferCopy, PassOrCopy, cut, encode, in_passes
from gpuffn.runtime.watch import UsableBuffers, buffers_of


def parameter_arenas(device: Device, commands: Iterable[Command]) -> dict[bytes, tuple[Storage, int]]:
    """Upload each distinct set of parameters to a slot that is never rewritten."""
    distinct = list(dict.fromkeys(command.params for command in commands if isinstance(command, Dispatch)))
    capacity = slots_in_a_buffer(device.limits)
    slots: dict[bytes, tuple[Storage, int]] = {}
    for first in range(0, len(distinct), capacity):
        group = distinct[first : first + capacity]
        arena = device.allocate(len(group) * PARAMS_BYTES, PARAMETER_USAGE)
        padded = b"".join(params.ljust(PARAMS_BYTES, b"\0") for params in group)
        device.upload(arena, 0, np.frombuffer(padded, np.uint8))
        slots |= {params: (arena, index * PARAMS_BYTES) for index, params in enumerate(group)}
    return slots


class BoundCommands:
    """Commands with their parameters and bind groups, as passes and copies, cut into submits of bounded work."""

    def __init__(self, device: Device, commands: Sequence[Command], timer: Timer | None) -> None:
        self._device = device
        self._commands = commands
        self._slots = parameter_arenas(device, commands)
        self._bind_groups: dict[object, Any] = {}
        self._untimed_passes = 0
        pieces = cut(commands, device.work_budget, is_timed=timer is not None)
        self.submits = [self._timed(piece, timer) if timer else self._untimed(piece) for piece in pieces]
        if timer:
            self._compile_first()

    def _untimed(self, commands: Iterable[Command]) -> list[PassOrCopy]:
        bound = [BufferCopy.of(each) if isinstance(each, Copy) else self._launch(each) for each in commands]
        return in_passes(self._device.backend, bound)

    def _timed(self, commands: Iterable[Command], timer: Timer) -> list[PassOrCopy]:
        """Each timed dispatch has a pass of its own."""
        parts: list[PassOrCopy] = []
        for command in commands:
            if isinstance(command, Copy):
                parts.append(BufferCopy.of(command))
            else:
                parts.append(ComputePass(self._device.backend, self._launch(command), timer.timestamps(command.label)))
        return parts

    def _passes(self) -> list[ComputePass]:
        return [part for parts in self.submits for part in parts if isinstance(part, ComputePass)]

    def _compile_first(self) -> None:
        """Some drivers compile a pipeline at its first dispatch. An empty dispatch keeps that time out of a profile."""
        empty_grid = (self._device.allocate(GRID_BYTES).buffer, 0)  # OpenGL would skip it if it were not indirect.
        launches = {}
        for compute_pass in self._passes():
            for launch in compute_pass.launches:
                launches[launch.pipeline] = launch._replace(grid=None, indirect=empty_grid)
        if launches:
            first, *rest = launches.values()
            untimed = ComputePass(self._device.backend, first, None)
            untimed.launches += rest
            self.submits.insert(0, [untimed])
            self._untimed_passes = 1

    def _launch(self, command: Dispatch | RawDispatch) -> Launch:
        if isinstance(command, RawDispatch):
            return Launch(command.pipeline, command.bind_group, (), command.grid, command.indirect)
        arena, offset = self._slots[command.params]
        key = arena, bind_group_key(command)
        if key not in self._bind_groups:
            self._bind_groups[key] = make_bind_group(self._device.wgpu, command.layout, arena.buffer, command.ranges)
        return Launch(command.pipeline, self._bind_groups[key], (offset,), command.grid, None)

    @property
    def pass_count(self) -> int:
        return len(self._passes()) - self._untimed_passes

    @functools.cached_property
    def buffers(self) -> set[Any]:
        used: set[Any] = set()
        for command in self._commands:
            if isinstance(command, RawDispatch):
                used.update(buffers_of(command.bind_group))
                if command.indirect:
                    grid_buffer, _ = command.indirect
                    used.add(grid_buffer)
            else:
                ranges = command.ranges if isinstance(command, Dispatch) else (command.source, command.destination)
                used.update(each.storage.buffer for each in ranges)
        return used

    @functools.cached_property
    def _usable(self) -> UsableBuffers:
        return UsableBuffers(self.buffers)

    def command_buffers(self, then: Encode | None = None) -> Iterator[CommandBuffer]:
        """Each command buffer is encoded on demand, so that the GPU can start on one while the host makes the next."""
        self._usable.require()
        last = self.submits[-1]
        return (self._command_buffer(parts, then if parts is last else None) for parts in self.submits)

    def _command_buffer(self, parts: Sequence[PassOrCopy], then: Encode | None) -> CommandBuffer:
        counter = self._device.pass_counter
        encoder = self._device.wgpu.create_command_encoder()
        passes = encode(encoder, parts, counter)
        return counter.finish(encoder, passes, then)


class Graph:
    """A finished recording. It owns its parameters and intermediates, and keeps its operands alive."""

    def __init__(
        self,
        device: Device,
        bound: BoundCommands,
        status: Status,
        needs: Iterable[Status],
        tasks: Sequence[Callable[[], object]],
        held: object,
    ) -> None:
        self.device = device
        self.status = status
        self._bound = bound
        self._needs = set(needs)
        self._tasks = tasks
        self._held = held

    def replay(self) -> None:
        """Submit the recording again, on the same tensors, and return without waiting."""
        self.submit(self._bound.command_buffers)

    def replay_then(self, then: Encode) -> None:
        """A replay whose last submit also has the commands of `then`, which is cheaper than a submit for those."""
        self.submit(lambda: self._bound.command_buffers(then))

    def submit(self, command_buffers: Callable[[], Iterable[CommandBuffer]]) -> Milestone:
        for status in self._needs:
            if status.state != "submitted":  # a model's step has hundreds, and a call for each would show
                status.require_submitted("An operand")
        with self.device.lock, self.device.guard:
            milestone = self.device.submit(command_buffers(), self._tasks)
        self.status.submitted_at = next(clock)
        self.status.state = "submitted"
        return milestone

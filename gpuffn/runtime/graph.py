"""Commands, bound once and encoded any number of times."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuffn.runtime.commands import Command, Copy, Dispatch, RawDispatch
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import ALIGNMENT, Device, Storage
from gpuffn.runtime.memory import Status, clock
from gpuffn.runtime.pass_counter import CommandBuffer, Encode, PassCounter
from gpuffn.runtime.passes import ComputePass, Launch
from gpuffn.runtime.profiling import Timer
from gpuffn.runtime.usage import Usage
from gpuffn.runtime.watch import UsableBuffers, buffers_of

PARAMS_BYTES = ALIGNMENT
"""The size of a parameter slot."""
_SLOTS_PER_ARENA = 4096
# Every dispatch costs something however small it is, so a very long chain is cut too.
_LEAST_COST = 1 << 20
# Metal makes two command buffers of each pass, and loses the device at 4,096 that have not been submitted.
MAX_PASSES = 512


def parameter_arenas(device: Device, commands: Iterable[Command]) -> dict[bytes, tuple[Storage, int]]:
    """Upload each distinct set of parameters to a slot that is never rewritten."""
    distinct = list(dict.fromkeys(command.params for command in commands if isinstance(command, Dispatch)))
    capacity = min(_SLOTS_PER_ARENA, device.limits["max-buffer-size"] // PARAMS_BYTES)
    slots: dict[bytes, tuple[Storage, int]] = {}
    for first in range(0, len(distinct), capacity):
        group = distinct[first : first + capacity]
        arena = device.allocate(len(group) * PARAMS_BYTES, Usage.UNIFORM | Usage.STORAGE | Usage.COPY_DST)
        device.upload(arena, 0, np.frombuffer(b"".join(params.ljust(PARAMS_BYTES, b"\0") for params in group), "u1"))
        slots |= {params: (arena, index * PARAMS_BYTES) for index, params in enumerate(group)}
    return slots


class BoundCommands:
    """Commands with their parameters and bind groups, as passes and copies, cut into submits of bounded work."""

    def __init__(self, device: Device, commands: Sequence[Command], timer: Timer | None) -> None:
        self._device, self._commands = device, commands
        self._slots = parameter_arenas(device, commands)
        self._bind_groups: dict[object, Any] = {}
        self.submits: list[list[ComputePass | Copy]] = [[]]
        work = self._untimed_passes = 0
        for command in commands:
            cost = max(_LEAST_COST, command.cost if isinstance(command, Dispatch) else 0)
            if work and (work + cost > device.work_budget or len(self.submits[-1]) == MAX_PASSES):
                self.submits.append([])
                work = 0
            work += cost
            steps = self.submits[-1]
            if isinstance(command, Copy):
                steps.append(command)
            elif steps and isinstance(steps[-1], ComputePass) and not timer:
                steps[-1].launches.append(self._launch(command))
            else:
                timestamps = timer.timestamps(command.label) if timer else None
                steps.append(ComputePass(device.backend, self._launch(command), timestamps))
        if timer:
            self._compile_first()

    def _compile_first(self) -> None:
        """Some drivers compile a pipeline at its first dispatch. One of no workgroups keeps that out of a profile."""
        passes = [step for steps in self.submits for step in steps if isinstance(step, ComputePass)]
        nothing = self._device.allocate(12).buffer, 0  # indirect, or OpenGL would skip it
        launches = {
            each.pipeline: each._replace(grid=None, indirect=nothing) for step in passes for each in step.launches
        }
        if launches:
            first, *rest = launches.values()
            self.submits.insert(0, [untimed := ComputePass(self._device.backend, first, None)])
            self._untimed_passes = 1
            untimed.launches += rest

    def _launch(self, command: Dispatch | RawDispatch) -> Launch:
        if isinstance(command, RawDispatch):
            return Launch(command.pipeline, command.bind_group, (), command.grid, command.indirect)
        arena, offset = self._slots[command.params]
        key = command.layout, arena, tuple([each[:3] for each in command.ranges])
        if key not in self._bind_groups:
            entries = [
                {"binding": index, "resource": {"buffer": storage.buffer, "offset": start, "size": size}}
                for index, (storage, start, size) in enumerate([(arena, 0, PARAMS_BYTES), *key[2]])
            ]
            self._bind_groups[key] = self._device.wgpu.create_bind_group(layout=command.layout, entries=entries)
        return Launch(command.pipeline, self._bind_groups[key], (offset,), command.grid, None)

    @property
    def pass_count(self) -> int:
        return sum(isinstance(step, ComputePass) for steps in self.submits for step in steps) - self._untimed_passes

    @functools.cached_property
    def buffers(self) -> set[Any]:
        used: set[Any] = set()
        for command in self._commands:
            if isinstance(command, RawDispatch):
                used.update(buffers_of(command.bind_group), command.indirect[:1] if command.indirect else ())
            else:
                ranges = command.ranges if isinstance(command, Dispatch) else (command.source, command.destination)
                used.update(each.storage.buffer for each in ranges)
        return used

    @functools.cached_property
    def _usable(self) -> UsableBuffers:
        return UsableBuffers(self.buffers)

    def command_buffers(self, then: Encode | None = None) -> Iterator[CommandBuffer]:
        """Each is encoded when it is asked for, so that the GPU can start on one while the host makes the next."""
        self._usable.require()
        last = self.submits[-1]
        return (self._command_buffer(steps, then if steps is last else None) for steps in self.submits)

    def _command_buffer(self, steps: Iterable[ComputePass | Copy], then: Encode | None) -> CommandBuffer:
        counter = self._device.pass_counter
        encoder = self._device.wgpu.create_command_encoder()
        passes = encode(encoder, steps, counter)
        return counter.finish(encoder, passes, then)


def encode(encoder: Any, steps: Iterable[ComputePass | Copy], counter: PassCounter | None = None) -> int:
    """Returns the number of passes that add to `counter`."""
    passes = 0
    for step in steps:
        if isinstance(step, Copy):
            source, target = step.source, step.destination
            encoder.copy_buffer_to_buffer(
                source.storage.buffer, source.offset, target.storage.buffer, target.offset, source.size
            )
        elif step.encode(encoder, counter):
            passes += 1
    return passes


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
        self._bound, self.status, self._needs, self._tasks, self._held = bound, status, set(needs), tasks, held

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
        self.status.state, self.status.submitted_at = "submitted", next(clock)
        return milestone

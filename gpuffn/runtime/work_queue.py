"""Work that runs once. A submit costs as much as ten small ops, so ops that closely follow one another share one.

Nobody can see that work is waiting here. Whatever else reaches the GPU, an upload, a read or another submit, flushes it
first. Work on a buffer that the user holds never waits. What is left when the ops stop is submitted by a thread.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from gpuffn.errors import DeviceError, Error, OutOfMemoryError
from gpuffn.runtime import background
from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.bind_groups import BindGroups, Key, bind_group_key, make_bind_group
from gpuffn.runtime.commands import Command, Copy, Dispatch, Range
from gpuffn.runtime.guard import Guard
from gpuffn.runtime.parameter_slots import ParameterSlots, slots_in_a_buffer
from gpuffn.runtime.pass_counter import CommandBuffer, PassCounter
from gpuffn.runtime.passes import Launch
from gpuffn.runtime.process import require_first_process
from gpuffn.runtime.spares import Spares
from gpuffn.runtime.storage import Storage
from gpuffn.runtime.submits import MAX_PASSES, BufferCopy, cost_of, cut, encode, in_passes
from gpuffn.runtime.watch import require_usable

GATHER_SECONDS = 0.002
"""An op is submitted at once, unless another was within this time."""
_GATHERED_SHARE = 32
"""Work that is this part of a submit's budget keeps the GPU busy for far longer than a submit takes, so it never waits."""
SWEEP_SECONDS = 1.0
"""Spares that nobody has used for this long are released."""
_NAP_SECONDS = GATHER_SECONDS
_SUBMITS_BETWEEN_FENCES = 64


class QueueOwner(Protocol):
    """What a queue uses of its device."""

    backend: Backend
    limits: dict[str, int]
    lock: threading.RLock
    guard: Guard
    pass_counter: PassCounter
    spares: Spares
    work_budget: int
    transfers: int
    staged_bytes: int

    def submit_one(self, command_buffer: CommandBuffer) -> None: ...

    def require_live(self) -> None: ...


class _Batch:
    """What the next submit will hold."""

    __slots__ = ("bound", "command_buffer", "has_exposed", "is_promised", "work")

    def __init__(self) -> None:
        self.bound: list[Launch | BufferCopy] = []
        self.work = 0
        self.has_exposed = False
        """Whether the user holds any of its buffers."""
        self.is_promised = False
        """Whether it has the work of a call that has returned."""
        self.command_buffer: CommandBuffer | None = None
        """It is set once a flush has got as far as the submit."""


class WorkQueue:
    """A queue of copies and of dispatches of declared kernels. All methods but `gather` need the device's lock held."""

    def __init__(self, device: QueueOwner) -> None:
        self._device = device
        self._slots = ParameterSlots(device.backend, slots_in_a_buffer(device.limits))
        self._most_commands = min(MAX_PASSES, self._slots.capacity)
        self._bind_groups = BindGroups()
        self._batch = _Batch()
        self._due_at = 0.0
        """Until then, ops wait for others."""
        self._unfenced_submits = 0
        self._fence: object = None
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = False
        self._is_in_use = False
        """Whether any work has come since the last sweep."""

    def gather(self, commands: Sequence[Command]) -> None:
        """Submit the commands now or within a moment, along with those around them."""
        device = self._device
        work = sum(map(cost_of, commands))
        with device.lock:
            require_first_process()
            device.guard.require_not_lost()
            if work > device.work_budget or len(commands) > self._most_commands:
                self.send(commands)
            else:
                self._join_batch(commands, work)
        if self._unfenced_submits >= _SUBMITS_BETWEEN_FENCES:
            self._keep_pace()

    def _join_batch(self, commands: Sequence[Command], work: int) -> None:
        device = self._device
        device.transfers += 1
        batch = self._batch
        is_full = batch.work + work > device.work_budget or len(batch.bound) + len(commands) > self._most_commands
        if is_full or batch.command_buffer:
            self.flush()
            self._due_at = time.perf_counter() + GATHER_SECONDS
        self._prepare_for(commands)
        batch = self._batch
        earlier = len(batch.bound)
        try:
            self._add(commands)
            batch.work += work
            is_heavy = batch.work * _GATHERED_SHARE >= device.work_budget
            may_wait = self._has_thread and not is_heavy and not batch.has_exposed
            if not may_wait or time.perf_counter() >= self._due_at:
                self.flush()
                self._due_at = time.perf_counter() + GATHER_SECONDS
            elif not batch.is_promised:
                self._wake.put(None)
                batch.is_promised = True
        except BaseException:
            del batch.bound[earlier:]  # The caller hears of a failure, so its commands must not run later.
            raise

    def send(self, commands: Sequence[Command]) -> int:
        """Submit the commands now. Returns the number of compute passes."""
        self._device.transfers += 1
        self.flush()
        passes = 0
        capacity = self._slots.capacity
        try:
            for piece in cut(commands, self._device.work_budget):
                for first in range(0, len(piece), capacity):
                    part = piece[first : first + capacity]
                    self._prepare_for(part)
                    self._add(part)
                    passes += self._submit()
        finally:
            self._batch = _Batch()  # As above, nothing of a failed call may run later.
        return passes

    def flush(self) -> None:
        """Submit all that waits. The GPU may now run dry, so the next op goes at once."""
        self._due_at = 0.0
        batch = self._batch
        if not (batch.bound or batch.command_buffer):
            return
        try:
            self._submit()
        except OutOfMemoryError:
            self._device.spares.release_all()  # The next flush tries again.
            raise
        except DeviceError as error:
            if batch.is_promised:  # Its results have been handed out, and will never be computed.
                self._device.guard.lose(error)
                self._batch = _Batch()
            raise

    def expose(self, storage: Storage) -> None:
        """Prepare for the user to get this storage's buffer."""
        self.flush()
        self._bind_groups.forget(storage.serial)
        storage.is_exposed = True

    # Binding

    def _prepare_for(self, commands: Sequence[Command]) -> None:
        if not self._is_in_use:
            self._start_tending()
        if len(self._slots.offsets) + len(commands) > self._slots.capacity:
            self.flush()
            self._slots.start_again()

    def _add(self, commands: Sequence[Any]) -> None:
        self._batch.bound += [self._copy(each) if type(each) is Copy else self._launch(each) for each in commands]

    def _launch(self, dispatch: Dispatch) -> Launch:
        key = bind_group_key(dispatch)
        group = self._bind_groups.find(key) or self._new_bind_group(key, dispatch)
        offsets = self._slots.offsets.get(dispatch.params) or self._slots.add(dispatch.params)
        return Launch(dispatch.pipeline, group, offsets, dispatch.grid, None)

    def _new_bind_group(self, key: Key, dispatch: Dispatch) -> Any:
        """The group of an exposed buffer is not kept, so that each use of that buffer comes through here."""
        is_exposed = self._check_exposed(dispatch.ranges)
        with self._device.guard:
            group = make_bind_group(self._device.backend.gpu, dispatch.layout, self._slots.buffer, dispatch.ranges)
        if not is_exposed:
            self._bind_groups.add(key, group, dispatch.ranges)
        return group

    def _copy(self, copy: Copy) -> BufferCopy:
        self._check_exposed((copy.source, copy.destination))
        return BufferCopy.of(copy)

    def _check_exposed(self, ranges: Sequence[Range]) -> bool:
        """Returns whether the user holds any of the buffers."""
        buffers = [each.storage.buffer for each in ranges if each.storage.is_exposed]
        if buffers:
            require_usable(buffers)
            self._batch.has_exposed = True
        return bool(buffers)

    # Submitting

    def _submit(self) -> int:
        """Ctrl-C may cut this short anywhere. A later call then submits the batch, unless the driver has it already."""
        device = self._device
        batch = self._batch
        passes = 0
        if not (batch.command_buffer and device.backend.was_submitted(batch.command_buffer.wgpu)):
            with device.guard:
                device.staged_bytes += self._slots.upload()
                encoder = device.backend.gpu.create_command_encoder()
                passes = encode(encoder, in_passes(device.backend, batch.bound), device.pass_counter)
                batch.command_buffer = device.pass_counter.finish(encoder, passes)
                device.submit_one(batch.command_buffer)
        self._batch = _Batch()
        self._unfenced_submits += 1
        return passes

    def _keep_pace(self) -> None:
        """A submit holds memory until it is done, so a loop of ops must not run ever further ahead of the GPU."""
        device = self._device
        with device.lock, device.guard:
            self._unfenced_submits = 0
            earlier = self._fence
            self._fence = device.backend.fence()
        if earlier is not None:
            with device.guard:
                device.backend.wait(earlier, device.require_live)

    # The thread

    def _start_tending(self) -> None:
        self._has_thread = self._has_thread or background.start(self._tend)
        self._device.spares.is_open = self._has_thread
        self._is_in_use = True

    def _tend(self) -> None:
        """Submit what the program leaves waiting, and release its spares. It ends when no more work comes."""
        device = self._device
        swept_at = time.perf_counter()
        while True:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=SWEEP_SECONDS)
            self._submit_when_due()
            if time.perf_counter() - swept_at < SWEEP_SECONDS:
                continue
            swept_at = time.perf_counter()
            with background.busy, device.lock:
                if not self._is_in_use:
                    self._has_thread = False
                    device.spares.is_open = False
                    device.spares.release_all()
                    return
                device.spares.sweep()
                self._is_in_use = False

    def _submit_when_due(self) -> None:
        # While ops keep coming they submit each other, and taking the lock would only get in their way.
        while self._batch.bound and time.perf_counter() < self._due_at:
            time.sleep(_NAP_SECONDS)
        while not self._wake.empty():
            self._wake.get()
        if self._batch.bound:
            # The program's next call meets the same failure, and raises it.
            with background.busy, self._device.lock, contextlib.suppress(Error):
                self.flush()

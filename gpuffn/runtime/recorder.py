"""Recording many ops for one submit."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, StateError
from gpuffn.runtime import current, raw
from gpuffn.runtime.block import Block
from gpuffn.runtime.commands import Command, Copy, Range, RawDispatch
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.fusion import fused
from gpuffn.runtime.graph import BoundCommands, Graph
from gpuffn.runtime.memory import Memory, clock
from gpuffn.runtime.operators import ops
from gpuffn.runtime.pass_counter import CommandBuffer
from gpuffn.runtime.profiling import Timer, format_profile_report
from gpuffn.runtime.recorder_stats import DispatchInfo, RecorderStats, count_passes, dispatches_of
from gpuffn.runtime.recording import Recording
from gpuffn.runtime.submits import BufferCopy, encode
from gpuffn.runtime.tape import track_upload, track_write, write_in_place
from gpuffn.runtime.tensor import Tensor, require_tensor, tensors_device
from gpuffn.runtime.usage import STORAGE_USAGE, Usage
from gpuffn.runtime.watch import require_usable, watch_encoder


class CommandRecorder(Recording, Block["CommandRecorder"]):
    """Collects ops, writes and copies, which take effect in order when it is submitted. Single use.

    As a context manager it submits on exit, and aborts on an exception. Within the block it is the open recorder, which
    operators, layers, draws and optimizers join.
    """

    # Every eager op makes a recorder, and sets none of these.
    _timer: Timer | None = None
    _encoder: Any = None
    """The `GPUCommandEncoder`, once the user has asked for it or for a pass."""
    _has_raw_dispatches = False
    _submit_started_at = 0.0
    _milestone: Milestone | None = None
    _pass_count = 0
    _temp_count = 0

    def __init__(self, device: Device | None = None, label: str = "command_recorder", *, profile: bool = False) -> None:
        super().__init__(device, label)
        self._own_pool = self.pool
        self._temporaries: list[object] = []
        self._tasks: list[Callable[[], object]] = []
        self._dispatches: list[DispatchInfo] = []
        self._raw_passes: list[str] = []
        if profile:
            self._timer = Timer(self.device)

    def _begin(self) -> "CommandRecorder":
        self.require_open()
        current.push(self)
        return self

    def _end(self, has_failed: bool) -> None:
        current.remove(self)
        if has_failed:
            self.abort()
        elif self.is_open:
            self.submit()

    # Writes and copies

    def _range(self, name: str, tensor: Tensor, writes: bool) -> Range:
        self.use(name, tensor, writes)
        memory = tensor.memory
        return Range(memory.storage, tensor.start * tensor.itemsize, -(-tensor.nbytes // 4) * 4, memory.ref)

    def write(self, tensor: Tensor, array: ArrayLike) -> None:
        """Replace the tensor's values, at this point of the recording: with an array's as they are now, or a tensor's."""
        if tensors_device(array) is self.device:
            dtype = require_tensor("tensor", tensor, self.device, views=True).dtype
            with self.atomically():
                self.copy(current.within(self, lambda: ops.asarray(array, dtype=dtype)), tensor)
            return
        with self.atomically():
            data = require_tensor("tensor", tensor, self.device, views=True).bytes_for(array)
            staging = self.device.allocate(len(data))
            self.device.upload(staging, 0, data)
            source = Tensor(Memory(self.device, staging, tensor.nbytes), tensor.shape, tensor.dtype)
            self._copy(source, tensor, "tensor")
            if tensor.memory.overflow is not None and tensor.nbytes == tensor.memory.nbytes:
                self.write(tensor.memory.overflow, 0)
        track_upload(tensor)

    def copy(self, source: Tensor, destination: Tensor) -> None:
        """Copy a tensor's values into another of its shape and dtype, at this point of the recording."""
        require_tensor("destination", destination, self.device, views=True)
        with self.atomically():
            current.within(self, lambda: write_in_place(destination, lambda: self.move(source, destination)))
        track_write(destination, source)

    def move(self, source: Tensor, destination: Tensor) -> None:
        """Copy with no gradient, for the inside of an op."""
        with self.atomically():
            require_tensor("source", source, self.device, views=True)
            require_tensor("destination", destination, self.device, source.dtype, views=True)
            checks.same_shape("destination", destination.shape, source.shape)
            if source.memory is not destination.memory:
                self._copy(source, destination)
            elif source.start != destination.start or source.strides != destination.strides:
                between = self.empty(source.shape, source.dtype)  # WebGPU cannot copy within a buffer.
                self.move(source, between)
                self.move(between, destination)

    def _copy(self, source: Tensor, destination: Tensor, name: str = "destination") -> None:
        if source.is_contiguous and source.start * source.itemsize % 4 == 0 and destination.owns_its_words:
            self.commands.append(Copy(self._range("source", source, False), self._range(name, destination, True)))
        else:
            record_elementwise(self, "copy", "a", [source], destination)

    def contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor itself if its elements are consecutive, and otherwise a copy."""
        if tensor.is_contiguous:
            return tensor
        copy = self.empty(tensor.shape, tensor.dtype)
        self.move(tensor, copy)
        return copy

    def _record_restoring(self) -> None:
        """Save the first values of each memory that a replay must restore, and start the recording by copying them back."""
        for memory in self._restored:
            size = memory.storage.nbytes
            own = Range(memory.storage, 0, size)
            first_values = Range(self.device.allocate(size), 0, size)
            self.device.submit_commands(functools.partial(encode, parts=[BufferCopy.of(Copy(own, first_values))]))
            self.commands.insert(0, Copy(first_values, own))

    # The user's own wgpu objects

    def record_dispatch(
        self, pipeline: Any, bind_group: Any, workgroups: int | Sequence[int], label: str | None = None
    ) -> None:
        """Dispatch a `GPUComputePipeline` of your own, with its `GPUBindGroup`."""
        with self.atomically():
            raw.check_launch(self.device, pipeline, bind_group)
            grid = raw.checked_grid(self.device, workgroups)
            self._add_raw(RawDispatch(label or "dispatch", pipeline, bind_group, grid))

    def record_dispatch_indirect(
        self, pipeline: Any, bind_group: Any, indirect_buffer: Any, indirect_offset: int = 0, label: str | None = None
    ) -> None:
        """Dispatch the grid that three u32 of a buffer or tensor hold when the GPU gets here."""
        with self.atomically():
            raw.check_launch(self.device, pipeline, bind_group)
            if isinstance(indirect_buffer, Tensor):
                self.use("indirect_buffer", require_tensor("indirect_buffer", indirect_buffer, self.device), False)
                tensor_offset = indirect_buffer.start * indirect_buffer.itemsize
                last_offset = indirect_buffer.nbytes - raw.GRID_BYTES
                indirect_offset = tensor_offset + checks.integer("indirect_offset", indirect_offset, 0, last_offset)
                indirect_buffer = indirect_buffer.memory.storage.buffer
            indirect = raw.checked_indirect(self.device, indirect_buffer, indirect_offset)
            self._add_raw(RawDispatch(label or "dispatch_indirect", pipeline, bind_group, None, indirect))

    def _add_raw(self, dispatch: RawDispatch) -> None:
        self._has_raw_dispatches = True
        self.commands.append(dispatch)

    def begin_compute_pass(self, label: str | None = None) -> Any:
        """A `GPUComputePassEncoder` at this point of the recording. End it before recording anything else."""
        encoder = self._encode_pending()
        label = label or "compute_pass"
        with self.device.lock, self.device.guard:
            timestamps = self._timer.timestamps(label) if self._timer else None
            compute = encoder.begin_compute_pass(label=label, timestamp_writes=timestamps)
        self._raw_passes.append(label)
        return compute

    def get_encoder(self) -> Any:
        """The `GPUCommandEncoder`. From now on each op goes into it at once, so that order is kept."""
        encoder = self._encode_pending()
        self._encodes_each_op = True
        return encoder

    def _encode_pending(self) -> Any:
        """Put the commands so far into the user's encoder, and return that encoder."""
        self.require_open()
        with self.device.lock, self.device.guard:
            if self._encoder is None:
                self._encoder = watch_encoder(self.device.wgpu.create_command_encoder())
            bound = self._bind()
            self._temporaries.append(bound)
            self._encoder.used_buffers += bound.buffers
            for parts in bound.submits:
                encode(self._encoder, parts)
        return self._encoder

    def _bind(self) -> BoundCommands:
        commands = fused(self.device, self.commands)
        bound = BoundCommands(self.device, commands, self._timer)
        self._dispatches += dispatches_of(commands)
        self._pass_count += bound.pass_count
        self.commands = []
        return bound

    def create_temp_buffer(self, size: int, usage: int = STORAGE_USAGE, label: str | None = None) -> Any:
        """A zeroed `GPUBuffer` that lives until the work is done."""
        self.require_open()
        storage = self.device.allocate(checks.integer("size", size), raw.checked_usage(usage))
        self._keep(storage)
        return storage.buffer

    def create_uniform_buffer(self, data: ArrayLike | bytes, label: str | None = None) -> Any:
        """A uniform buffer with the bytes of `data`."""
        return self._buffer_of(raw.checked_bytes("data", data), Usage.UNIFORM | Usage.COPY_DST)

    def create_indirect_dispatch_buffer(self, workgroups: int | Sequence[int] = 0, label: str | None = None) -> Any:
        """A buffer that holds a grid, and that a kernel may overwrite."""
        return self._buffer_of(np.array(raw.checked_grid(self.device, workgroups), "<u4").tobytes(), STORAGE_USAGE)

    def _buffer_of(self, data: bytes, usage: int) -> Any:
        self.require_open()
        storage = self.device.allocate(len(data), usage)
        self.device.upload(storage, 0, np.frombuffer(data.ljust(storage.nbytes, b"\0"), np.uint8))
        self._keep(storage)
        return storage.buffer

    def track_temporary_buffer(self, buffer: Any) -> None:
        """Keep a `GPUBuffer` or a tensor alive until the work is done."""
        self.require_open()
        if not isinstance(buffer, Tensor):
            raw.require_own("buffer", buffer, "GPUBuffer", self.device)
        self._keep(buffer)

    def _keep(self, temporary: object) -> None:
        self._temporaries.append(temporary)
        self._temp_count += 1

    def enqueue_completion_task(self, fn: Callable[[], object]) -> None:
        """Call `fn` after the GPU has finished, in the first wait on this device that sees it so."""
        self.require_open()
        if not callable(fn):
            raise ArgumentTypeError(f"fn must be callable, got {fn!r}")
        self._tasks.append(fn)

    # Endings

    def _graph(self, bound: BoundCommands, replays: bool = False) -> Graph:
        needs = {use.needs for use in self._uses if use.needs}
        leases = {use.lease for use in self._uses} if replays else set()
        held = self._uses, self._temporaries, self._restored  # Their storage must not serve other tensors.
        return Graph(self.device, bound, self.status, needs | leases, self._tasks, held)

    def capture(self) -> Graph:
        """End the recording without running it."""
        self.require_open()
        if self._encoder:
            raise StateError("A recording that used begin_compute_pass or get_encoder cannot be captured")
        if self.sized_by_values:
            raise StateError(
                f"A recording that used {self.sized_by_values} cannot be captured: the shape of its result depends on "
                "a tensor's values, and a graph has fixed shapes. Use `where`, which keeps the shape."
            )
        with self.device.lock, self.device.guard:
            self._record_restoring()
            graph = self._graph(self._bind(), replays=True)
        self.status.state = "captured"
        self._close()
        return graph

    def submit(self) -> None:
        """Queue the work and return without waiting. A recording that cannot be submitted is aborted."""
        self.require_open()
        self._submit_started_at = time.perf_counter()
        try:
            with self.device.lock, self.device.guard:
                needs_graph = self._encoder or self._timer or self._has_raw_dispatches
                self._milestone = self._submit_as_graph() if needs_graph else self._send()
        finally:
            self.abort()

    def submit_soon(self) -> None:
        """Queue the recording of one op, which may share a submit with the ops around it. Call `abort` afterwards."""
        if self._encoder or self._has_raw_dispatches or self._tasks or not self.is_open:
            self.submit()
            return
        self.device.queue.gather(self._checked_commands())
        self._mark_queued()

    def _checked_commands(self) -> list[Command]:
        for use in self._uses:
            if use.needs:
                use.needs.require_submitted("An operand")
        return fused(self.device, self.commands)

    def _send(self) -> Milestone:
        commands = self._checked_commands()
        self._dispatches = dispatches_of(commands)
        self._pass_count = self.device.queue.send(commands)
        self._mark_queued()
        return self.device.completions.add(self._tasks)

    def _mark_queued(self) -> None:
        self.status.submitted_at = next(clock)
        self.status.state = "submitted"
        if self.pool and self.pool is self._own_pool:
            self.status.is_over = True
            self.pool.hand_over()

    def _submit_as_graph(self) -> Milestone:
        bound = self._bind()
        encoder = self._encoder

        def command_buffers() -> Iterable[CommandBuffer]:
            if not encoder:
                return bound.command_buffers()
            require_usable(encoder.used_buffers)
            first = self.device.pass_counter.finish(encoder)
            return itertools.chain([first], bound.command_buffers())

        return self._graph(bound).submit(command_buffers)

    def submit_and_wait(self) -> None:
        """Submit, and return when the GPU has finished."""
        self.submit()
        self.device.synchronize()

    async def submit_and_wait_async(self) -> None:
        """`submit_and_wait`, for `await`."""
        self.submit()
        await self.device.synchronize_async()

    def abort(self) -> None:
        """Drop the recording and all that it holds. Does nothing once the recording has ended."""
        if self.is_open:
            self.status.state = "aborted"
            self._undo_uses(0)
        self._close()

    def _close(self) -> None:
        self.pool = None
        self._own_pool = None
        self._encodes_each_op = False
        self._encoder = None
        self._restored = {}
        self.commands = []
        self._uses = []
        self._temporaries = []
        self._tasks = []

    # Reports

    def get_stats(self) -> RecorderStats:
        """Counts of what has been recorded."""
        unbound = fused(self.device, self.commands)
        dispatches = self._dispatches + dispatches_of(unbound)
        labels = Counter([dispatch.label for dispatch in dispatches] + self._raw_passes)
        unbound_passes = count_passes(unbound, is_timed=self._timer is not None)
        return RecorderStats(
            op_count=labels.total(),
            op_label_counts=dict(labels),
            dispatches=dispatches,
            compute_pass_count=self._pass_count + unbound_passes + len(self._raw_passes),
            temp_buffer_count=self._temp_count,
            submitted=self.status.state == "submitted",
        )

    def get_submit_latency_ms(self) -> float | None:
        """The time from `submit` to the end of the first wait after it, or None before that."""
        if self._milestone is None or self._milestone.reached_at is None:
            return None
        return (self._milestone.reached_at - self._submit_started_at) * 1e3

    def is_profiling_enabled(self) -> bool:
        """Whether it was made with `profile=True`."""
        return self._timer is not None

    def _finished_timer(self) -> Timer:
        if not self._timer:
            raise StateError(f"The recorder {self.label!r} has no timings: make it with profile=True")
        self.status.require_submitted("A profile")
        return self._timer

    def resolve_profile_timings(self) -> dict[str, float]:
        """Wait, and return GPU milliseconds by label. For a captured recording they are the last replay's."""
        timer = self._finished_timer()
        return timer.timings([readback.result() for readback in timer.start_reads()])

    async def resolve_profile_timings_async(self) -> dict[str, float]:
        """`resolve_profile_timings`, for `await`."""
        timer = self._finished_timer()
        return timer.timings([await readback.result_async() for readback in timer.start_reads()])

    @staticmethod
    def format_profile_report(timings: Mapping[str, float]) -> str:
        """A table of the timings that `resolve_profile_timings` gave."""
        if not isinstance(timings, Mapping):
            raise ArgumentError(f"timings must be a mapping from labels to milliseconds, got {timings!r}")
        return format_profile_report(timings)


def create_command_recorder(
    device: Device | None = None, label: str = "command_recorder", *, profile: bool = False
) -> CommandRecorder:
    """The same as `CommandRecorder(device, label, profile=profile)`."""
    return CommandRecorder(device, label, profile=profile)


def create_profiling_recorder(device: Device | None = None, label: str = "profiled_recorder") -> CommandRecorder:
    """A `CommandRecorder` that times each dispatch."""
    return CommandRecorder(device, label, profile=True)

"""Recording many ops for one submit."""

import functools
import itertools
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuffn import checks
from gpuffn.data_types import BY_NAME
from gpuffn.errors import ArgumentError, ArgumentTypeError, StateError
from gpuffn.runtime import current, raw
from gpuffn.runtime.block import Block
from gpuffn.runtime.commands import Command, Copy, Grid, Range, RawDispatch
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.fusion import fused
from gpuffn.runtime.graph import BoundCommands, Graph
from gpuffn.runtime.memory import Allocation, Memory, Pool, Restoring, Status, clock
from gpuffn.runtime.operators import ops
from gpuffn.runtime.pass_counter import CommandBuffer
from gpuffn.runtime.profiling import Timer, format_profile_report
from gpuffn.runtime.submits import BufferCopy, encode
from gpuffn.runtime.tensor import DTYPES, Tensor, require_tensor, tensors_device
from gpuffn.runtime.usage import STORAGE_USAGE, Usage
from gpuffn.runtime.watch import require_usable, watch_encoder
from gpuffn.runtime.weight import PackedRows


class DispatchInfo(NamedTuple):
    label: str
    workgroups: Grid | None
    """None for an indirect dispatch."""


def _dispatches_of(commands: Iterable[Command]) -> list[DispatchInfo]:
    return [DispatchInfo(each.label, each.grid) for each in commands if not isinstance(each, Copy)]


@dataclass(frozen=True)
class RecorderStats:
    op_count: int
    """Dispatches and raw passes."""
    op_label_counts: dict[str, int]
    dispatches: list[DispatchInfo]
    compute_pass_count: int
    temp_buffer_count: int
    submitted: bool


class _Use(NamedTuple):
    """A tensor from outside the recording."""

    memory: Memory
    needs: Status | None
    earlier_writer: Status | None
    lease: Status


class CommandRecorder(Block["CommandRecorder"]):
    """Collects ops, writes and copies, which take effect in order when it is submitted. Single use.

    As a context manager it submits on exit, and aborts on an exception. Within the block it is the open recorder, which
    operators, layers, draws and optimizers join.
    """

    # Every op by itself makes a recorder, and sets none of these.
    sized_by_values: str | None = None
    """An op of this recording whose shape came from a tensor's values, which a graph could not follow."""
    log: list[object] | None = None
    """While a call is being traced: each `Allocation`, its watch once that memory is gone, and each `Restoring`."""
    _timer: Timer | None = None
    _raw: raw.RawEncoder | None = None
    _has_raw_dispatches = False
    _submitted: tuple[float, Milestone] | None = None
    _pass_count = 0
    _temp_count = 0
    _depth = 0

    def __init__(self, device: Device | None = None, label: str = "command_recorder", *, profile: bool = False) -> None:
        self.status = Status(label)
        self.device = resolve_device(device)
        self.label = label
        self.pool: Pool | None = Pool(self.device)
        """Where results come from. Recordings that never overlap may share one."""
        self._own_pool: Pool | None = self.pool
        self.commands: list[Command] = []
        self._uses: list[_Use] = []
        self._temporaries: list[object] = []
        self._tasks: list[Callable[[], object]] = []
        self._dispatches: list[DispatchInfo] = []
        self._raw_passes: list[str] = []
        self._restored: dict[Memory, None] = {}
        if profile:
            self._timer = Timer(self.device)

    @property
    def is_open(self) -> bool:
        return self.status.state == "open"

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

    def __del__(self) -> None:
        if hasattr(self, "status") and self.is_open:  # Ctrl-C may have cut `__init__` short
            self.status.state = "aborted"

    def require_open(self) -> None:
        if self.status.state != "open":
            raise StateError(f"The recorder {self.label!r} was already {self.status.state}; a recorder is single use")

    # What ops are built from

    def atomically(self) -> "_Transaction":
        """A block that leaves the recording as it was if it raises."""
        return _Transaction(self)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = "f32") -> Tensor:
        """A tensor for a result. Its values are arbitrary until a command of this recording writes them."""
        self.require_open()
        sizes, dtype = checks.shape("shape", shape), checks.dtype("dtype", dtype, DTYPES)
        return Tensor(self.allocate(math.prod(sizes) * BY_NAME[dtype].itemsize), sizes, dtype)

    def allocate(self, nbytes: int) -> Memory:
        assert self.pool
        memory = Memory(self.device, self.pool.take(nbytes), nbytes, self.status, self.pool)
        if self.log is not None:
            watch = weakref.ref(memory, self.log.append)
            self.log.append(Allocation(memory.ref, nbytes, memory.storage.serial, watch))
        return memory

    def use(self, name: str, tensor: Tensor | PackedRows, writes: bool) -> None:
        self.use_memory(name, tensor.memory, writes)

    def use_memory(self, name: str, memory: Memory, writes: bool) -> None:
        memory.version += writes
        if memory.origin is self.status:
            return  # not held, so that its storage can be reused once the caller drops it
        needs = memory.awaited()
        if needs and needs.state == "aborted":
            needs.require_submitted(name)
        self._uses.append(_Use(memory, None if needs is self.status else needs, memory.writer, memory.leased()))
        if writes:
            memory.writer = self.status

    def _range(self, name: str, tensor: Tensor, writes: bool) -> Range:
        self.use(name, tensor, writes)
        memory = tensor.memory
        return Range(memory.storage, tensor.start * tensor.itemsize, -(-tensor.nbytes // 4) * 4, memory.ref)

    # Writes and copies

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
        ops.track_upload(tensor)

    def copy(self, source: Tensor, destination: Tensor) -> None:
        """Copy a tensor's values into another of its shape and dtype, at this point of the recording."""
        from gpuffn.runtime.tape import track_write, write_in_place  # which records copies itself

        require_tensor("destination", destination, self.device, views=True)
        with self.atomically():
            current.within(self, lambda: write_in_place(destination, lambda: self.move(source, destination)))
        track_write(destination, source)

    def move(self, source: Tensor, destination: Tensor) -> None:
        """`copy` with no gradient, for the inside of an op."""
        with self.atomically():
            require_tensor("source", source, self.device, views=True)
            require_tensor("destination", destination, self.device, source.dtype, views=True)
            checks.same_shape("destination", destination.shape, source.shape)
            if source.memory is not destination.memory:
                self._copy(source, destination)
            elif (source.start, source.strides) != (
                destination.start,
                destination.strides,
            ):  # WebGPU cannot copy within a buffer
                self.move(source, between := self.empty(source.shape, source.dtype))
                self.move(between, destination)

    def _copy(self, source: Tensor, destination: Tensor, name: str = "destination") -> None:
        if source.is_contiguous and source.start * source.itemsize % 4 == 0 and destination.owns_its_words:
            self.commands.append(Copy(self._range("source", source, False), self._range(name, destination, True)))
        else:
            from gpuffn.runtime.elementwise import record_elementwise  # kernels import this module

            record_elementwise(self, "copy", "a", [source], destination)

    def contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor itself if its elements are consecutive, and otherwise a copy."""
        if tensor.is_contiguous:
            return tensor
        self.move(tensor, packed := self.empty(tensor.shape, tensor.dtype))
        return packed

    def restore_on_replay(self, memory: Memory) -> None:
        """The recording changes this memory in place. If the block also made it, every replay starts from those values.

        Otherwise `total = gf.zeros(3); total += x` would keep adding to the total of the replay before.
        """
        if self.log is not None:
            self.log.append(Restoring(memory.ref))
        if memory.born_in is self.status:
            self._restored[memory] = None

    def _record_restoring(self) -> None:
        for memory in self._restored:
            size = memory.storage.nbytes
            own = Range(memory.storage, 0, size)
            first_values = Range(self.device.allocate(size), 0, size)
            self.device.submit_commands(functools.partial(encode, steps=[BufferCopy.of(Copy(own, first_values))]))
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
                last, first = indirect_buffer.nbytes - 12, indirect_buffer.start * indirect_buffer.itemsize
                indirect_offset = first + checks.integer("indirect_offset", indirect_offset, 0, last)
                indirect_buffer = indirect_buffer.memory.storage.buffer
            indirect = raw.checked_indirect(self.device, indirect_buffer, indirect_offset)
            self._add_raw(RawDispatch(label or "dispatch_indirect", pipeline, bind_group, None, indirect))

    def _add_raw(self, dispatch: RawDispatch) -> None:
        self._has_raw_dispatches = True
        self.commands.append(dispatch)

    def begin_compute_pass(self, label: str | None = None) -> Any:
        """A `GPUComputePassEncoder` at this point of the recording. End it before recording anything else."""
        encoder, label = self._flush().encoder, label or "compute_pass"
        with self.device.lock, self.device.guard:
            timestamps = self._timer.timestamps(label) if self._timer else None
            compute = encoder.begin_compute_pass(label=label, timestamp_writes=timestamps)
        self._raw_passes.append(label)
        return compute

    def get_encoder(self) -> Any:
        """The `GPUCommandEncoder`. From now on each op goes into it at once, so that order is kept."""
        encoder = self._flush()
        encoder.shared = True
        return encoder.encoder

    def _flush(self) -> raw.RawEncoder:
        self.require_open()
        with self.device.lock, self.device.guard:
            self._raw = self._raw or raw.RawEncoder(watch_encoder(self.device.wgpu.create_command_encoder()))
            bound = self._bind()
            self._temporaries.append(bound)
            self._raw.encoder.used_buffers += bound.buffers
            for steps in bound.submits:
                encode(self._raw.encoder, steps)
        return self._raw

    def _bind(self) -> BoundCommands:
        commands = fused(self.device, self.commands)
        bound = BoundCommands(self.device, commands, self._timer)
        self._dispatches += _dispatches_of(commands)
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
        if self._raw:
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
        started = time.perf_counter()
        try:
            with self.device.lock, self.device.guard:
                needs_graph = self._raw or self._timer or self._has_raw_dispatches
                self._submitted = started, self._submit_as_graph() if needs_graph else self._send()
        finally:
            self.abort()

    def submit_soon(self) -> None:
        """For the recording of one op, which may share a submit with the ops around it. Call `abort` afterwards."""
        if self._raw or self._has_raw_dispatches or self._tasks or not self.is_open:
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
        self._dispatches = _dispatches_of(commands)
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
        bound, encoder = self._bind(), self._raw

        def command_buffers() -> Iterable[CommandBuffer]:
            if not encoder:
                return bound.command_buffers()
            require_usable(encoder.encoder.used_buffers)
            first = self.device.pass_counter.finish(encoder.encoder)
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

    def _undo_uses(self, kept: int) -> None:
        while len(self._uses) > kept:
            use = self._uses.pop()
            if use.memory.writer is self.status:
                use.memory.writer = use.earlier_writer

    def _close(self) -> None:
        self.pool = self._own_pool = self._raw = None
        self._restored = {}
        self.commands, self._uses, self._temporaries, self._tasks = [], [], [], []

    # Reports

    def get_stats(self) -> RecorderStats:
        """Counts of what has been recorded."""
        unbound = fused(self.device, self.commands)
        dispatches = self._dispatches + _dispatches_of(unbound)
        labels = Counter([dispatch.label for dispatch in dispatches] + self._raw_passes)
        joins = [not isinstance(command, Copy) and not self._timer for command in unbound]
        unbound_passes = len(dispatches) - len(self._dispatches) - sum(map(min, joins, joins[1:]))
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
        if not self._submitted or self._submitted[1].reached_at is None:
            return None
        return (self._submitted[1].reached_at - self._submitted[0]) * 1e3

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


class _Transaction:
    __slots__ = ("_commands", "_recorder", "_uses")

    def __init__(self, recorder: CommandRecorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> CommandRecorder:
        recorder = self._recorder
        recorder.require_open()
        self._commands, self._uses = len(recorder.commands), len(recorder._uses)
        recorder._depth += 1
        return recorder

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder = self._recorder
        recorder._depth -= 1
        if error:
            del recorder.commands[self._commands :]
            recorder._undo_uses(self._uses)
        elif not recorder._depth and recorder._raw and recorder._raw.shared:
            recorder._flush()


def create_command_recorder(
    device: Device | None = None, label: str = "command_recorder", *, profile: bool = False
) -> CommandRecorder:
    """The same as `CommandRecorder(device, label, profile=profile)`."""
    return CommandRecorder(device, label, profile=profile)


def create_profiling_recorder(device: Device | None = None, label: str = "profiled_recorder") -> CommandRecorder:
    """A `CommandRecorder` that times each dispatch."""
    return CommandRecorder(device, label, profile=True)

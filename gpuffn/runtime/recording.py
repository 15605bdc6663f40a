"""What ops are built from: a list of commands, the memory of their results, and the tensors that they use."""

import math
import weakref
from types import TracebackType
from typing import Generic, NamedTuple, Self, TypeVar

from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.data_types import BY_NAME
from gpuffn.errors import StateError
from gpuffn.runtime.commands import Command
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.memory import Allocation, Memory, Pool, Restoring, Status
from gpuffn.runtime.packed_rows import PackedRows
from gpuffn.runtime.tensor import DTYPES, Tensor


class _Use(NamedTuple):
    """One use of a tensor from outside the recording."""

    memory: Memory
    needs: Status | None
    """The recording that must be submitted first, because it gives the tensor its values."""
    earlier_writer: Status | None
    lease: Status


class Recording:
    """The half of a `CommandRecorder` that collects. It neither chooses a kernel nor submits anything."""

    # Every eager op makes a recorder, and sets none of these.
    sized_by_values: str | None = None
    """An op of this recording whose shape came from a tensor's values, which a graph could not follow."""
    log: list[object] | None = None
    """While a call is being traced: each `Allocation`, its watch once that memory is gone, and each `Restoring`."""
    _depth = 0
    """The number of `atomically` blocks that are open."""
    _encodes_each_op = False
    """Whether the user holds the command encoder, and may add to it between any two ops."""

    def __init__(self, device: Device | None, label: str) -> None:
        self.status = Status(label)
        self.device = resolve_device(device)
        self.label = label
        self.pool: Pool | None = Pool(self.device)
        """Where results come from. Recordings that never overlap may share one."""
        self.commands: list[Command] = []
        self._uses: list[_Use] = []
        self._restored: dict[Memory, None] = {}

    def __del__(self) -> None:
        if hasattr(self, "status") and self.status.state == "open":  # Ctrl-C may have cut `__init__` short.
            self.status.state = "aborted"

    @property
    def is_open(self) -> bool:
        return self.status.state == "open"

    def require_open(self) -> None:
        if self.status.state != "open":
            raise StateError(f"The recorder {self.label!r} was already {self.status.state}; a recorder is single use")

    def atomically(self) -> "_Transaction[Self]":
        """A block that leaves the recording as it was if it raises."""
        return _Transaction(self)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = "f32") -> Tensor:
        """A tensor for a result. Its values are arbitrary until a command of this recording writes them."""
        self.require_open()
        sizes = checks.shape("shape", shape)
        dtype = checks.dtype("dtype", dtype, DTYPES)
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
        if writes:
            memory.version += 1
        if memory.origin is self.status:
            return  # A result is not held, so that its storage can be reused once the caller drops it.
        needs = memory.awaited()
        if needs is self.status:
            needs = None
        elif needs and needs.state == "aborted":
            needs.require_submitted(name)
        self._uses.append(_Use(memory, needs, memory.writer, memory.leased()))
        if writes:
            memory.writer = self.status

    def restore_on_replay(self, memory: Memory) -> None:
        """The recording changes this memory in place. If the block also made it, every replay starts from those values.

        Otherwise `total = gf.zeros(3); total += x` would keep adding to the total of the replay before.
        """
        if self.log is not None:
            self.log.append(Restoring(memory.ref))
        if memory.born_in is self.status:
            self._restored[memory] = None

    def _undo_uses(self, kept: int) -> None:
        while len(self._uses) > kept:
            use = self._uses.pop()
            if use.memory.writer is self.status:
                use.memory.writer = use.earlier_writer

    def _encode_pending(self) -> object:
        """Put the commands so far into the user's encoder. It is called only while `_encodes_each_op` is set."""
        raise NotImplementedError


Recorder = TypeVar("Recorder", bound=Recording)


class _Transaction(Generic[Recorder]):
    __slots__ = ("_command_count", "_recorder", "_use_count")

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> Recorder:
        recorder = self._recorder
        recorder.require_open()
        self._command_count = len(recorder.commands)
        self._use_count = len(recorder._uses)
        recorder._depth += 1
        return recorder

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder = self._recorder
        recorder._depth -= 1
        if error:
            del recorder.commands[self._command_count :]
            recorder._undo_uses(self._use_count)
        elif recorder._encodes_each_op and not recorder._depth:
            recorder._encode_pending()

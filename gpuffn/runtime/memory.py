"""Who owns a tensor's memory, and whether its values exist yet."""

import bisect
import itertools
import weakref
from typing import Any, Literal, NamedTuple

from gpuffn.errors import StateError
from gpuffn.runtime.device import Device
from gpuffn.runtime.storage import Storage, storage_size

_NOT_READY = {
    "open": "has not been submitted",
    "captured": "was captured and has not been replayed",
    "aborted": "was aborted",
}
clock = itertools.count(1)
"""This counter puts writes and submits in order."""


class Status:
    """How far a recording has got. Its results share this, so they do not keep the recording alive."""

    __slots__ = ("is_over", "label", "state", "submitted_at")

    def __init__(self, label: str) -> None:
        self.label = label
        self.state: Literal["open", "captured", "submitted", "aborted", "retired"] = "open"
        self.submitted_at = 0
        self.is_over = False
        """It was queued and will never run again, so the storage of a result that is gone may serve any work."""

    def require_submitted(self, subject: str) -> None:
        if self.state == "retired":
            raise StateError(f"{subject} is a parameter that its module has since replaced. Record the work again.")
        if self.state != "submitted":
            raise StateError(f"{subject} is a result of the recording {self.label!r}, which {_NOT_READY[self.state]}")


QUEUED = Status("queued")
"""The origin of memory that got its values with no recording."""
QUEUED.state = "submitted"
QUEUED.is_over = True


class Pool:
    """The storage of a recording's results that are gone. Its commands run in order, so a later one may overwrite it."""

    def __init__(self, device: Device, slack: float = 2.0) -> None:
        self._device = device
        self._slack = slack
        self.returned: list[Storage] = []
        """A finalizer may add to this at any moment, so it is sorted only in `take`."""
        self._by_size: dict[int, list[Storage]] = {}
        self._sizes: list[int] = []

    @property
    def free(self) -> list[Storage]:
        return [*itertools.chain(*self._by_size.values()), *self.returned]

    def take(self, nbytes: int) -> Storage:
        """The smallest free storage that is large enough, or else a new one."""
        if not (self.returned or self._sizes):
            return self._device.take(nbytes)
        while self.returned:
            storage = self.returned.pop()
            index = bisect.bisect_left(self._sizes, storage.nbytes)
            if self._sizes[index : index + 1] != [storage.nbytes]:
                self._sizes.insert(index, storage.nbytes)
            self._by_size.setdefault(storage.nbytes, []).append(storage)
        size = storage_size(nbytes)
        index = bisect.bisect_left(self._sizes, size)
        while index < len(self._sizes) and self._sizes[index] <= size * self._slack:
            if free := self._by_size.get(self._sizes[index]):
                storage = free.pop()
                storage.filled_bytes = max(storage.filled_bytes, nbytes)
                return storage
            del self._sizes[index]
        return self._device.take(nbytes)

    def hand_over(self) -> None:
        """Give all its storage to the device's spares, once its recording is over."""
        storages = self.free if self._sizes else self.returned
        for storage in storages:
            self._device.spares.put(storage)


class Memory:
    """The storage of a tensor and its views. With the last of them it goes back to its pool, or else to the spares."""

    __slots__ = (
        "__weakref__",
        "_pool",
        "born_in",
        "device",
        "lease",
        "nbytes",
        "origin",
        "overflow",
        "ref",
        "storage",
        "version",
        "writer",
        "written_at",
    )

    def __init__(
        self, device: Device, storage: Storage, nbytes: int, origin: Status | None = None, pool: Pool | None = None
    ) -> None:
        self.device = device
        self.storage = storage
        self.nbytes = nbytes
        self.ref = weakref.ref(self)
        """What a `Range` of it has as its owner."""
        self.origin = origin
        """The recording that gives it its first values. With none, its storage never becomes a spare."""
        self.born_in: Status | None = None
        """The recording that was open when the host gave it its first values."""
        self.writer: Status | None = None
        """The last recording that overwrites it."""
        self.version = 0
        """The number of recorded writes."""
        self.written_at = 0
        """The time of the last write from the host, by `clock`."""
        self.lease: Status | None = None
        """Every recording that uses the memory needs this lease, which `retire` ends."""
        self.overflow: Any = None
        """If its values come from an integer sum or product, a tensor of one u32 that tells whether that wrapped."""
        self._pool = weakref.ref(pool) if pool else None

    def __del__(self) -> None:
        try:
            pool = self._pool and self._pool()
        except AttributeError:  # Ctrl-C has cut `__init__` short.
            return
        # In a cycle, the collector frees the buffer too, even if this keeps it. It first clears weak references.
        if self.storage.is_exposed or self.storage.entry() is None:
            return
        if self.origin and self.origin.is_over:
            self.device.spares.put(self.storage)
        elif pool:
            pool.returned.append(self.storage)

    def leased(self) -> Status:
        if self.lease is None:
            self.lease = Status("lease")
            self.lease.state = "submitted"
        return self.lease

    def retire(self) -> None:
        """Make the graphs that use it refuse to run."""
        self.leased().state = "retired"
        self.lease = None

    def awaited(self) -> Status | None:
        """The recording that must be submitted before the values can be used."""
        if self.origin and self.origin.state != "submitted":
            return self.origin
        return self.writer if self.writer and self.writer.state == "open" else None


class Allocation(NamedTuple):
    """An entry of a recorder's log. Once the memory is gone, `watch` is added to that log too."""

    owner: weakref.ref[Memory]
    nbytes: int
    serial: int
    """The serial of the memory's storage."""
    watch: weakref.ref[Memory]


class Restoring(NamedTuple):
    """An entry of a recorder's log, for a call of `restore_on_replay`."""

    owner: weakref.ref[Memory]


class Snapshot:
    """A snapshot tells whether memory still has the values that a recording read."""

    def __init__(self, memory: Memory, reader: Status) -> None:
        self._memory = memory
        self._version = memory.version
        self._reader = reader

    @property
    def is_stale(self) -> bool:
        memory = self._memory
        origin = memory.origin or QUEUED
        writer = memory.writer or QUEUED
        last_write = max(memory.written_at, origin.submitted_at, writer.submitted_at)
        was_written_after_submit = 0 < self._reader.submitted_at < last_write
        return memory.version != self._version or was_written_after_submit

"""Who owns a tensor's memory, and whether its values exist yet."""

import weakref
from typing import Literal

from gpuffn.errors import StateError
from gpuffn.runtime.device import Device, Storage, storage_size

_NOT_READY = {
    "open": "has not been submitted",
    "captured": "was captured and has not been replayed",
    "aborted": "was aborted",
}


class Ticket:
    """How far a recording has got. Its results share this, so they do not keep the recording alive."""

    __slots__ = ("label", "state")

    def __init__(self, label: str) -> None:
        self.label = label
        self.state: Literal["open", "captured", "submitted", "aborted"] = "open"

    def require_submitted(self, subject: str) -> None:
        if self.state != "submitted":
            raise StateError(f"{subject} is a result of the recording {self.label!r}, which {_NOT_READY[self.state]}")


class Pool:
    """Storage whose tensors are gone. Commands run in order, so a later one may overwrite it."""

    def __init__(self, device: Device, slack: float = 2.0) -> None:
        self._device, self._slack = device, slack
        self.free: list[Storage] = []

    def take(self, nbytes: int) -> Storage:
        size = storage_size(nbytes)
        fitting = [storage for storage in self.free if size <= storage.nbytes <= size * self._slack]
        if not fitting:
            return self._device.allocate(size)
        best = min(fitting, key=lambda storage: storage.nbytes)
        self.free.remove(best)
        return best


class Memory:
    """The storage of a tensor and its views. With the last of them it goes back to its pool, if that still exists."""

    __slots__ = ("_pool", "device", "origin", "storage", "writer")

    def __init__(self, device: Device, storage: Storage, origin: Ticket | None = None, pool: Pool | None = None):
        self.device, self.storage = device, storage
        self.origin = origin
        """The recording that gives it its first values."""
        self.writer: Ticket | None = None
        """The last recording that overwrites it."""
        self._pool = weakref.ref(pool) if pool else None

    def __del__(self) -> None:
        if self._pool and (pool := self._pool()):
            pool.free.append(self.storage)

    def withhold(self) -> None:
        """Never reuse this storage: someone outside has its buffer."""
        self._pool = None

    def awaited(self) -> Ticket | None:
        """The recording that must be submitted before the values can be used."""
        if self.origin and self.origin.state != "submitted":
            return self.origin
        return self.writer if self.writer and self.writer.state == "open" else None

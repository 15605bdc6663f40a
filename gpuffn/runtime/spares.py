"""The storage of tensors that are gone, kept for a moment for the next results of the same size."""

import contextlib
import heapq

from gpuffn.runtime.storage import Ledger, Storage, storage_size

SLACK_BYTES = 32 << 20
"""Spares raise a program's peak of memory by no more than this."""


class Spares:
    """Work runs in order, so a storage whose last use is queued may be given to any later work.

    A finalizer may call `put` at any moment and in any thread. So each change to a heap is one call into C.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._heaps: dict[int, list[tuple[int, Storage]]] = {}
        """The spares by their `filled_bytes`, so that a tensor's padding is zero, as it is in a new buffer."""
        self._debt = 0
        """The bytes of new buffers that no release of spares has made up for. A large release leaves it below 0."""
        self.is_open = False
        """Whether `put` keeps a storage. It does only while a thread will call `sweep`."""

    @property
    def nbytes(self) -> int:
        return sum(storage_size(filled) * len(heap) for filled, heap in self._heaps.copy().items())

    def put(self, storage: Storage) -> None:
        heaps = self._heaps
        if self.is_open:
            self._ledger[storage.entry] = 0
            storage.is_stale = False
            heapq.heappush(heaps.setdefault(storage.filled_bytes, []), (storage.serial, storage))

    def take(self, nbytes: int) -> Storage | None:
        """The oldest spare of this size, so that each round of a loop gets the same buffers and finds its bind groups made."""
        try:
            _, storage = heapq.heappop(self._heaps[nbytes])
        except LookupError:
            return None
        self._ledger[storage.entry] = storage.nbytes
        return storage

    def make_room(self, nbytes: int) -> None:
        """Release spares to make up for a new buffer of this size. Call this before the buffer is made."""
        self._debt += nbytes
        if self._debt <= SLACK_BYTES:
            return
        for filled, heap in self._heaps.copy().items():
            size = storage_size(filled)
            wanted = max(0, -(-self._debt // size))
            count = min(len(heap), wanted)
            self._debt -= count * size
            del heap[len(heap) - count :]
        self._debt = min(0, self._debt)

    def sweep(self) -> None:
        """Release the spares that have not been used since the last sweep."""
        heaps = self._heaps
        self._heaps = {}
        for heap in heaps.copy().values():
            with contextlib.suppress(IndexError):  # Another thread may be taking from it too.
                while True:
                    _, storage = heap.pop()
                    if not storage.is_stale:
                        self.put(storage)
                        storage.is_stale = True

    def release_all(self) -> None:
        self._heaps = {}
        self._debt = 0

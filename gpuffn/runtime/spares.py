"""The storage of tensors that are gone, kept for a moment for the next results of the same size."""

import heapq

from gpuffn.runtime.storage import Ledger, Storage

SLACK_BYTES = 32 << 20
"""Spares raise a program's peak of memory by no more than this."""


class Spares:
    """Work runs in order, so a storage whose last use is queued may be given to any later work.

    A finalizer may call `put` at any moment and in any thread. So each change here is one call into C.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_size: dict[int, list[tuple[int, Storage]]] = {}
        self._wanted_sizes: set[int] = set()
        self._debt = 0
        """The bytes that were allocated while there were spares, less those that were released for them."""
        self.is_open = False
        """It takes storage only while something will call `release_unwanted`."""

    @property
    def nbytes(self) -> int:
        return sum(size * len(heap) for size, heap in self._by_size.copy().items())

    def put(self, storage: Storage) -> None:
        by_size = self._by_size
        if self.is_open:
            self._ledger[storage.entry] = 0
            heapq.heappush(by_size.setdefault(storage.nbytes, []), (storage.serial, storage))

    def take(self, size: int) -> Storage | None:
        """The oldest, so that each round of a loop gets the same buffers and finds its bind groups made."""
        self._wanted_sizes.add(size)
        try:
            _, storage = heapq.heappop(self._by_size[size])
        except LookupError:
            return None
        self._ledger[storage.entry] = size
        return storage

    def make_room(self, nbytes: int) -> None:
        """Call before a new buffer is made."""
        self._debt += nbytes
        if self._debt <= SLACK_BYTES:
            return
        heaps = self._by_size.copy()
        for size in sorted(heaps, key=self._wanted_sizes.__contains__):
            count = min(len(heaps[size]), max(0, -(-self._debt // size)))
            self._debt -= count * size
            del heaps[size][len(heaps[size]) - count :]
        self._debt = min(0, self._debt)

    def release_unwanted(self) -> None:
        """Release the sizes that nobody has asked for since the last call."""
        wanted, self._wanted_sizes = self._wanted_sizes, set()
        self._by_size = {size: heap for size, heap in self._by_size.copy().items() if size in wanted}

    def release_all(self) -> None:
        self._by_size = {}
        self._debt = 0

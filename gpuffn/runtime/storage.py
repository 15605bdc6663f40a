"""A buffer, and the count of the bytes that tensors hold."""

import itertools
import weakref
from typing import Any

ALIGNMENT = 256
"""The alignment of binding offsets. The spec's floor suits every adapter."""

Ledger = dict[object, int]
"""The bytes of each storage that is in use."""
_serials = itertools.count()


class Storage:
    """A buffer that counts towards `Device.allocated_bytes` for as long as it is referenced, unless it is a spare."""

    __slots__ = (
        "__weakref__",
        "buffer",
        "entry",
        "filled_bytes",
        "is_exposed",
        "is_stale",
        "nbytes",
        "on_host",
        "serial",
    )

    def __init__(self, buffer: Any, nbytes: int, ledger: Ledger, on_host: bool = False) -> None:
        self.buffer = buffer
        self.nbytes = nbytes
        self.on_host = on_host
        """It lies in the host's memory, which the GPU reads over the bus, and counts towards `Device.host_bytes`."""
        self.filled_bytes = nbytes
        """The size of the largest tensor that it has served. All that follows is still zero."""
        self.is_stale = False
        """It is a spare, and was one already at the last sweep."""
        self.serial = next(_serials)
        """It names the storage without keeping it alive, and unlike an id it is never used again."""
        self.is_exposed = False
        """The user has the buffer, and may read, write or destroy it at any moment."""
        self.entry = weakref.ref(self, ledger.pop)
        ledger[self.entry] = nbytes


def storage_size(nbytes: int) -> int:
    return max(16, -(-nbytes // 16) * 16)

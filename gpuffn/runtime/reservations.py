"""How much of a GPU's memory the driver gives out for some buffers, which is more than their sum.

wgpu-native takes memory in large blocks and packs buffers into them. Dawn wastes less, so this bounds it too.
"""

from collections.abc import Iterable, Sequence

from gpuffn.runtime.storage import ALIGNMENT

_FIRST_BLOCK_BYTES = 128 << 20
BLOCK_BYTES = 256 << 20
_UPLOAD_BYTES = 64 << 20  # Uploads pass through one block of this size, which may be in the GPU's memory too.
_DRIVER_BYTES = 32 << 20  # The driver has its own shaders and command buffers.


def reserved_bytes(sizes: Iterable[int]) -> int:
    """For buffers that are made in this order. Each goes into the latest block that has room."""
    total = _UPLOAD_BYTES + _DRIVER_BYTES + _FIRST_BLOCK_BYTES
    rooms = [_FIRST_BLOCK_BYTES]
    for size in sizes:
        size = -(-size // ALIGNMENT) * ALIGNMENT
        if size > BLOCK_BYTES:  # It gets an allocation of its own.
            total += size
            continue
        index = next((index for index in reversed(range(len(rooms))) if rooms[index] >= size), None)
        if index is None:
            total += BLOCK_BYTES
            rooms.append(BLOCK_BYTES - size)
        else:
            rooms[index] -= size
    return total


def fits(sizes: Sequence[int], limit: int, passing: Sequence[int] = ()) -> bool:
    """Whether the driver holds these buffers in `limit` bytes, with room for some `passing` ones too.

    Nothing makes the driver's first blocks smaller, so buffers that would fit those are judged by their sum alone.
    """
    total = sum(sizes)
    if total > limit:
        return False
    return total <= _FIRST_BLOCK_BYTES + BLOCK_BYTES or reserved_bytes([*sizes, *passing]) <= limit

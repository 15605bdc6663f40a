"""One attention layer's keys and values, in blocks. shaders/attention/cache.wgsl has the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.kernels.operands import groups
from gpuffn.kernels.pages import Pages
from gpuffn.kernels.positions import BLOCK
from gpuffn.runtime.device import Device

CACHE_DTYPES = ("f16", "q8_0")
MAX_HEAD_SIZE = 512
_OVERFLOW = 0x7E01  # as in shaders/attention/rope.wgsl


@dataclass(frozen=True)
class Heads:
    """The sizes of an attention layer: `count` heads of queries, `kv_count` of keys and values, each of `size` values."""

    MAX_SIZE: ClassVar[int] = MAX_HEAD_SIZE

    count: int
    kv_count: int
    size: int
    scale: float
    """It multiplies the scores, and is usually 1 / √size."""
    window: int | None = None
    """A token sees only this many positions, which end at its own."""
    causal: bool = True
    """Otherwise a token sees as far ahead as it sees back, which only a packed batch allows."""

    @property
    def padded_size(self) -> int:
        return groups(self.size, 8) * 8

    def words(self, dtype: str) -> int:
        """Of one key in the cache."""
        return self.padded_size // 2 if dtype == "f16" else self.padded_size // 4 + groups(self.padded_size, 64)


class KVCache:
    def __init__(self, device: Device, heads: Heads, dtype: str) -> None:
        words = BLOCK * heads.kv_count * 2 * heads.words(dtype)
        if 4 * words > device.span_bytes:
            raise UnsupportedError(f"One block of keys and values, {4 * words:,} bytes, is over the binding limit")
        self.heads = heads
        self.dtype = dtype
        self.pages = Pages(device, words, "u32")

    def arguments(self, part: int) -> dict[str, Any]:
        """For a kernel that binds one part."""
        cache = self.pages.parts[part]
        return {"cache": cache, "first_block": part * self.pages.per_part, "block_count": cache.shape[0]}

    def has_overflowed(self, table: Sequence[int], positions: range) -> bool:
        """Whether a key or a value of a sequence was too large for f16. It waits, and reads them all."""
        first_half = 0 if self.dtype == "f16" else self.heads.padded_size // 4
        for index in range(positions.start // BLOCK, groups(positions.stop, BLOCK)):
            words = self.pages.block(table[index]).numpy().reshape(BLOCK, -1, self.heads.words(self.dtype))
            if _OVERFLOW in words[: positions.stop - index * BLOCK, :, first_half:].copy().view(np.uint16):
                return True
        return False

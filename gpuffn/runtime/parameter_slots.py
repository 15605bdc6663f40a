"""One buffer for the parameters of all the dispatches that run only once."""

from typing import Any

import numpy as np

from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.commands import PARAMS_BYTES
from gpuffn.runtime.usage import Usage

PARAMETER_USAGE = Usage.UNIFORM | Usage.STORAGE | Usage.COPY_DST
_MOST_SLOTS = 4096


def slots_in_a_buffer(limits: dict[str, int]) -> int:
    return min(_MOST_SLOTS, limits["max-buffer-size"] // PARAMS_BYTES)


class ParameterSlots:
    """Each distinct set of parameters has a slot, so a loop uploads none after its first round."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self._backend = backend
        self.capacity = capacity
        self.buffer: Any = backend.gpu.create_buffer(size=capacity * PARAMS_BYTES, usage=PARAMETER_USAGE)
        self.offsets: dict[bytes, tuple[int]] = {}
        """Each set's offset, in the order of the slots. It is a tuple, which is how a bind group takes it."""
        self._bytes = bytearray(capacity * PARAMS_BYTES)
        self._uploaded = 0

    def add(self, params: bytes) -> tuple[int]:
        offset = len(self.offsets) * PARAMS_BYTES
        self._bytes[offset : offset + len(params)] = params
        self.offsets[params] = (offset,)
        return (offset,)

    def upload(self) -> int:
        """Write the new slots ahead of the next submit. Returns their bytes."""
        first = self._uploaded
        end = len(self.offsets) * PARAMS_BYTES
        if end > first:
            self._backend.write(self.buffer, first, np.frombuffer(self._bytes, np.uint8)[first:end])
            self._uploaded = end
        return end - first

    def start_again(self) -> None:
        """Empty the slots. Call this only when all that uses them has been submitted, so that later writes follow it."""
        self._uploaded = 0
        self.offsets.clear()

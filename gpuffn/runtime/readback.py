"""Copying from the GPU to the host."""

from collections.abc import Callable
from typing import Any

from gpuffn.runtime.commands import Copy, Range
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device, Storage, Usage
from gpuffn.runtime.watch import require_usable


class Readback:
    """A staging buffer. `start` queues a copy into it, so that more work can be queued before `result` waits."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._staging = device.allocate(nbytes, Usage.MAP_READ | Usage.COPY_DST)
        self._pending: tuple[Any, Milestone] | None = None

    def start(
        self, source: Storage, offset: int, nbytes: int, submit: Callable[[Copy], object] | None = None
    ) -> "Readback":
        """`submit` queues the copy along with other work."""
        if self._pending:  # an abandoned or interrupted read still holds the mapping
            self.result()
        device, staging, size = self._device, self._staging, -(-nbytes // 4) * 4
        with device.guard:
            require_usable([source.buffer])
            if submit:
                submit(Copy(Range(source, offset, size), Range(staging, 0, size)))
            else:
                encoder = device.wgpu.create_command_encoder()
                encoder.copy_buffer_to_buffer(source.buffer, offset, staging.buffer, 0, size)
                device.submit([encoder.finish()])
            # Plain "READ" would make another, empty submit, in case none has flushed the queue's writes.
            self._pending = staging.buffer.map_async("READ_NOSYNC"), device.completions.close()
        return self

    def result(self) -> memoryview:
        assert self._pending
        self._device.wait(*self._pending)
        return self._take()

    async def result_async(self) -> memoryview:
        assert self._pending
        await self._device.wait_async(*self._pending)
        return self._take()

    def _take(self) -> memoryview:
        staging = self._staging.buffer
        with self._device.guard:
            data: memoryview = staging.read_mapped()
            staging.unmap()
            self._pending = None
        return data

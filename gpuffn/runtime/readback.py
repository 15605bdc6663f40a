"""Copying from the GPU to the host."""

from collections.abc import Callable

from gpuffn.runtime.commands import Copy, Range
from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device, Storage
from gpuffn.runtime.usage import Usage
from gpuffn.runtime.watch import require_usable

_USAGE = Usage.MAP_READ | Usage.COPY_DST


class Readback:
    """A staging buffer. `start` queues a copy into it, so that more work can be queued before `result` waits."""

    _milestone: Milestone

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device, self._staging = device, device.allocate(nbytes, _USAGE)
        self._may_be_mapped = False

    def start(
        self, source: Storage, offset: int, nbytes: int, submit: Callable[[Copy], object] | None = None
    ) -> "Readback":
        """`submit` queues the copy along with other work."""
        device, size = self._device, -(-nbytes // 4) * 4
        if self._may_be_mapped:  # a read was interrupted, and a submit with a mapped buffer aborts the process
            self._staging = device.allocate(self._staging.nbytes, _USAGE)
            self._may_be_mapped = False
        with device.lock, device.guard:
            require_usable([source.buffer])
            if submit:
                submit(Copy(Range(source, offset, size), Range(self._staging, 0, size)))
            else:
                encoder = device.wgpu.create_command_encoder()
                encoder.copy_buffer_to_buffer(source.buffer, offset, self._staging.buffer, 0, size)
                device.submit([encoder.finish()])
            self._milestone = device.milestone()
        return self

    def result(self, run_tasks: bool = True) -> memoryview:
        self._device.wait(self._milestone, run_tasks)
        return self._take()

    async def result_async(self) -> memoryview:
        await self._device.wait_async(self._milestone)
        return self._take()

    def _take(self) -> memoryview:
        self._may_be_mapped = True
        data = self._device.read(self._staging)
        self._may_be_mapped = False
        return data

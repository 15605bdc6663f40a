"""Copying from the GPU to the host. The GPU's count of its passes comes along, and shows that the values were computed."""

from collections.abc import Callable
from typing import Any

from gpuffn.runtime.completions import Milestone
from gpuffn.runtime.device import Device
from gpuffn.runtime.pass_counter import COUNT_BYTES, Encode, Expected
from gpuffn.runtime.storage import Storage, storage_size
from gpuffn.runtime.usage import Usage
from gpuffn.runtime.watch import require_usable

_USAGE = Usage.MAP_READ | Usage.COPY_DST


class Readback:
    """A staging buffer. `start` queues a copy into it, so that more work can be queued before `result` waits."""

    _milestone: Milestone
    _expected: Expected

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._nbytes = _whole_words(nbytes)
        self._staging = self._allocate()
        self._may_be_mapped = False

    def _allocate(self) -> list[Storage]:
        """The values start the first buffer and the count ends the last. Only the largest tensors need two."""
        device = self._device
        if storage_size(self._nbytes + COUNT_BYTES) <= device.limits["max-buffer-size"]:
            return [device.allocate(self._nbytes + COUNT_BYTES, _USAGE)]
        return [device.allocate(self._nbytes, _USAGE), device.allocate(COUNT_BYTES, _USAGE)]

    def start(
        self, source: Storage, offset: int, nbytes: int, submit: Callable[[Encode], object] | None = None
    ) -> "Readback":
        """Queue the copy. If `submit` is given, that queues it, along with other work."""
        device = self._device
        if self._may_be_mapped:  # a read was interrupted, and a submit with a mapped buffer aborts the process
            self._staging = self._allocate()
            self._may_be_mapped = False

        def copy(encoder: Any) -> None:
            encoder.copy_buffer_to_buffer(source.buffer, offset, self._staging[0].buffer, 0, _whole_words(nbytes))
            device.pass_counter.copy_count(encoder, self._staging[-1].buffer)

        with device.lock, device.guard:
            require_usable([source.buffer])
            submit = submit or device.submit_commands
            submit(copy)
            self._expected = device.pass_counter.expected()
            self._milestone = device.milestone()
        return self

    def result(self, run_tasks: bool = True) -> memoryview:
        self._device.wait(self._milestone, run_tasks)
        return self._take()

    async def result_async(self) -> memoryview:
        await self._device.wait_async(self._milestone)
        return self._take()

    def _take(self) -> memoryview:
        device = self._device
        with device.lock:
            self._may_be_mapped = True
            contents = [device.read(buffer) for buffer in self._staging]
            self._may_be_mapped = False
            if not device.pass_counter.confirm(contents[-1], self._expected):
                device.guard.lose_for_dropped_work()
        return contents[0][: self._nbytes]


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4

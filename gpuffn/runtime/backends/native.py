"""wgpu-native, which the plain install has. This uses wgpu-py's private layer, so wgpu is pinned."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpuffn.runtime.adapter_info import AdapterInfo, describe
from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.backends.common import Signal, opening, submit_with_receipt, take_mapped
from gpuffn.runtime.backends.native_loading import load_bindings
from gpuffn.runtime.process import require_first_process
from gpuffn.runtime.usage import STORAGE_USAGE, Usage
from gpuffn.runtime.watch import extended, watch_device

_SPIN_SECONDS = 0.002  # a sleep may overshoot by a good part of this


class _Reports(threading.local):
    loss = False


_reports = _Reports()
"""`loss` is set when a call of this thread finds its device lost."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """wgpu warns of the feature behind `host_buffer` as a device opens, though it changes no other buffer."""
    return "MAPPABLE_PRIMARY_BUFFERS enabled" not in record.getMessage()


@functools.cache
def _bindings() -> Any:
    """The library is loaded on first use, so a memory plan and a device of Dawn's are spared that."""
    api = load_bindings()
    log = api.error_handler.log_error

    # wgpu-py only logs a loss, and lets the call that found it succeed.
    def log_error(message: str) -> None:
        _reports.loss |= message.startswith("The WGPU device was lost")
        log(message)

    api.error_handler.log_error = log_error
    logging.getLogger("wgpu").addFilter(_is_worth_logging)
    return api


class _NumberingQueue:
    submits = 0
    """The number of the last submit, the user's own included. They count up from 1."""

    def submit(self: Any, command_buffers: Iterable[Any]) -> None:
        self.submits = int(submit_with_receipt(_bindings(), "wgpuQueueSubmitForIndex", self, command_buffers))


class _Fence(NamedTuple):
    submits: int
    done: Signal | None
    """Where the device can be lost, this tells of the end of the work."""


class WgpuNative(Backend):
    name = "wgpu"
    host_feature = "mappable-primary-buffers"

    def __init__(self, info: AdapterInfo, features: frozenset[str], limits: Mapping[str, int], cache: Path) -> None:
        import wgpu

        self.api = wgpu
        self.bindings = _bindings()
        self.can_be_lost = not info.is_software
        with opening(wgpu, info):
            gpu = info.wgpu.request_device_sync(required_features=sorted(features), required_limits=limits)
        extended(gpu.queue, _NumberingQueue)
        self.gpu = watch_device(gpu)
        # The callbacks must last as long as any buffer, and each of those refers to the `GPUDevice`.
        self.gpu.mapped = Signal(self.bindings, "WGPUBufferMapCallback")
        self.gpu.signals = []
        self._finished_submits = 0

    @staticmethod
    def adapters() -> list[AdapterInfo]:
        return [describe(adapter) for adapter in _bindings().GPU().enumerate_adapters_sync()]

    def compile(self, label: str, code: str, checked: bool, width: int) -> Any:
        if checked:
            return self.gpu.create_shader_module(label=label, code=code)
        api = self.bindings
        source = api.new_struct_p("WGPUShaderSourceWGSL *", code=api.to_c_string_view(code))
        source.chain.sType = api.lib.WGPUSType_ShaderSourceWGSL
        descriptor = api.new_struct_p(
            "WGPUShaderModuleDescriptor *",
            nextInChain=api.ffi.cast("WGPUChainedStruct *", source),
            label=api.to_c_string_view(label),
        )
        handle = api.libf.wgpuDeviceCreateShaderModuleTrusted(self.gpu._internal, descriptor, 0)
        return api.GPUShaderModule(label, handle, self.gpu)

    def host_buffer(self, size: int) -> Any:
        """It is never mapped. wgpu gives a buffer that the host may read the host's own cached memory."""
        return self.gpu.create_buffer(size=size, usage=STORAGE_USAGE | Usage.MAP_READ)

    def fence(self) -> _Fence:
        if not self.can_be_lost:
            return _Fence(self.gpu.queue.submits, None)
        done = Signal(self.bindings, "WGPUQueueWorkDoneCallback")
        self.gpu.signals = [*(each for each in self.gpu.signals if not each.statuses), done]
        self.bindings.lib.wgpuQueueOnSubmittedWorkDone(self.gpu.queue._internal, done.info)
        return _Fence(self.gpu.queue.submits, done)

    def wait(self, fence: _Fence, require_live: Callable[[], None]) -> None:
        # A GPU is reset while it works, and wgpu's own wait would then abort the process. So that wait comes last.
        start = time.perf_counter()
        while fence.done and not fence.done.statuses:
            waited = time.perf_counter() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 64, 0.01))
            require_live()
        # It waits for one submit at a time, so that Ctrl-C is heard between them.
        while (number := self._finished_submits + 1) <= fence.submits:
            if number < fence.submits and self._poll():
                number = fence.submits
            self.bindings.lib.wgpuDevicePoll(self.gpu._internal, True, [number])
            self._finished_submits = number

    def _poll(self) -> bool:
        """Deliver the callbacks that are due. Returns whether the queue is empty."""
        return bool(self.bindings.lib.wgpuDevicePoll(self.gpu._internal, False, self.bindings.ffi.NULL))

    def read(self, buffer: Any) -> memoryview:
        api = self.bindings
        mapped = self.gpu.mapped
        self._poll()  # delivers the status of a read that was interrupted
        mapped.statuses.clear()
        api.libf.wgpuBufferMapAsync(buffer._internal, api.lib.WGPUMapMode_Read, 0, buffer.size, mapped.info)
        self._poll()
        while not mapped.statuses:  # another thread's wait has the status
            time.sleep(0)
            self._poll()
        return take_mapped(api, buffer, mapped.statuses[0] == api.lib.WGPUMapAsyncStatus_Success)

    def listen(self) -> None:
        require_first_process()
        _reports.loss = False  # it may be another device's, and a lost one reports it at every call

    def look_for_loss(self) -> None:
        """A submit or a wait that finds a loss aborts the process. These two calls only note it, and then report it."""
        api = self.bindings
        api.lib.wgpuInstanceProcessEvents(api.get_wgpu_instance())
        api.lib.wgpuCommandEncoderRelease(api.lib.wgpuDeviceCreateCommandEncoder(self.gpu._internal, api.ffi.NULL))

    def has_heard_loss(self) -> bool:
        return _reports.loss

    @property
    def tick_ns(self) -> float:
        return float(self.bindings.lib.wgpuQueueGetTimestampPeriod(self.gpu.queue._internal))

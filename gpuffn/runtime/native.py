"""The calls into wgpu-native that wgpu-py lacks, or makes too slowly. They use its private layer, so wgpu is pinned."""

import ctypes
import functools
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuffn.errors import DeviceError


class _Reports(threading.local):
    loss = False


reports = _Reports()
"""`loss` is set when a call of this thread finds its device lost."""


@functools.cache
def _api() -> Any:
    """Loading the library takes half a second, which a memory plan is spared."""
    from wgpu.backends.wgpu_native import _api

    return _api


@functools.cache
def _pass_functions() -> list[Any]:
    """Through ctypes, which costs about half of what cffi does. They keep the GIL, so a busy thread cannot stall a pass."""
    from wgpu.backends.wgpu_native._ffi import lib_path

    library = ctypes.PyDLL(lib_path)
    functions = [
        library[f"wgpuComputePassEncoder{name}"] for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
    ]
    for function in functions:
        function.restype = None
    return functions


def _handle(wgpu_object: Any) -> object:
    return ctypes.c_void_p.from_param(int(_api().ffi.cast("uintptr_t", wgpu_object._internal)))


@functools.cache
def _counted(offsets: tuple[int, ...]) -> tuple[object, object]:
    return ctypes.c_size_t.from_param(len(offsets)), ctypes.byref((ctypes.c_uint32 * len(offsets))(*offsets))


class Launch(NamedTuple):
    pipeline: Any
    bind_group: Any
    offsets: tuple[int, ...]
    grid: tuple[int, int, int] | None
    indirect: tuple[Any, int] | None


class ComputePass:
    """Launches that are encoded by C calls whose arguments are made once.

    The calls skip wgpu-py's capture of errors, since wgpu reports a pass's errors when its encoder is finished.
    """

    def __init__(self, first: Launch, timestamps: dict[str, Any] | None) -> None:
        self.launches, self._timestamps = [first], timestamps

    @functools.cached_property
    def _arguments(self) -> list[tuple[Any, ...]]:
        current, rows = None, []
        for pipeline, bind_group, offsets, grid, indirect in self.launches:
            change = None if pipeline is current else _handle(current := pipeline)
            rows.append((change, _handle(bind_group), *_counted(offsets), *(grid or (0, 0, 0)), indirect))
        return rows

    def encode(self, encoder: Any) -> None:
        compute = encoder.begin_compute_pass(timestamp_writes=self._timestamps)
        handle, (set_pipeline, set_bind_group, dispatch) = _handle(compute), _pass_functions()
        for pipeline, bind_group, count, offsets, x, y, z, indirect in self._arguments:
            if pipeline is not None:
                set_pipeline(handle, pipeline)
            set_bind_group(handle, 0, bind_group, count, offsets)
            if indirect:
                compute.dispatch_workgroups_indirect(*indirect)
            else:
                dispatch(handle, x, y, z)
        compute.end()


def create_unchecked_module(device: Any, label: str, code: str) -> Any:
    """A shader module without the bounds checks and loop counters that wgpu adds."""
    api = _api()
    source = api.new_struct_p("WGPUShaderSourceWGSL *", code=api.to_c_string_view(code))
    source.chain.sType = api.lib.WGPUSType_ShaderSourceWGSL
    chain = api.ffi.cast("WGPUChainedStruct *", source)
    descriptor = api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain, label=api.to_c_string_view(label))
    handle = api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return api.GPUShaderModule(label, handle, device)


@functools.cache
def report_losses() -> None:
    """wgpu-py only logs a loss, and lets the call that found it succeed."""
    handler = _api().error_handler
    log = handler.log_error

    def log_error(message: str) -> None:
        reports.loss |= message.startswith("The WGPU device was lost")
        log(message)

    handler.log_error = log_error


def submit(queue: Any, command_buffers: Iterable[Any]) -> int:
    """Returns the submit's number. They count up from 1."""
    handles = [each._internal for each in command_buffers]
    return int(_api().libf.wgpuQueueSubmitForIndex(queue._internal, len(handles), handles))


def is_idle(device: Any) -> bool:
    api = _api()
    return bool(api.lib.wgpuDevicePoll(device._internal, False, api.ffi.NULL))


def wait_for(device: Any, submit_number: int) -> None:
    _api().lib.wgpuDevicePoll(device._internal, True, [submit_number])


async def let_other_tasks_run() -> None:
    """Under asyncio or trio."""
    from wgpu._async import async_sleep

    await async_sleep(0)


def look_for_loss(device: Any) -> None:
    """A submit or a wait that finds a loss aborts the process. These two calls only note it, and then report it."""
    api = _api()
    api.lib.wgpuInstanceProcessEvents(api.get_wgpu_instance())
    api.lib.wgpuCommandEncoderRelease(api.lib.wgpuDeviceCreateCommandEncoder(device._internal, api.ffi.NULL))


class Signal:
    """A callback for wgpu that is a list's `append`, which no Ctrl-C can interrupt. It must outlast its call."""

    def __init__(self, kind: str) -> None:
        ffi, lib = _api().ffi, _api().lib
        self.statuses: list[int] = []
        self._callback = ffi.callback("void(uint32_t)", self.statuses.append)  # it ignores later arguments
        self.info = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": ffi.cast(kind, self._callback)}


class WorkDone(Signal):
    def __init__(self) -> None:
        super().__init__("WGPUQueueWorkDoneCallback")

    def follow(self, queue: Any) -> None:
        _api().lib.wgpuQueueOnSubmittedWorkDone(queue._internal, self.info)


class Mapper(Signal):
    """Reads buffers that the GPU has finished with."""

    def __init__(self) -> None:
        super().__init__("WGPUBufferMapCallback")

    def read(self, device: Any, buffer: Any) -> memoryview:
        api, handle, size = _api(), buffer._internal, buffer.size
        is_idle(device)  # delivers the status of a read that was interrupted
        self.statuses.clear()
        api.libf.wgpuBufferMapAsync(handle, api.lib.WGPUMapMode_Read, 0, size, self.info)
        is_idle(device)
        while not self.statuses:  # another thread's wait has the status
            time.sleep(0)
            is_idle(device)
        if self.statuses[0] != api.lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("The device did not finish the work: its result cannot be read")
        data = bytearray(api.ffi.buffer(api.lib.wgpuBufferGetConstMappedRange(handle, 0, size), size))
        api.libf.wgpuBufferUnmap(handle)
        return memoryview(data)


def tick_ns(device: Any) -> float:
    """Timestamps are in ticks, which are not nanoseconds on most GPUs."""
    return float(_api().lib.wgpuQueueGetTimestampPeriod(device.queue._internal))

"""What wgpu-native and Dawn both need."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from gpuffn.errors import DeviceError
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.host import spreading_llvmpipe_threads
from gpuffn.runtime.interrupts import keep_interrupts_in_finalizers
from gpuffn.runtime.process import require_first_process


def is_loss(error: BaseException | None) -> bool:
    return "device is lost" in str(error)


@contextlib.contextmanager
def opening(api: Any, info: AdapterInfo) -> Iterator[None]:
    """The block in which a device is requested."""
    require_first_process()
    keep_interrupts_in_finalizers()
    try:
        with spreading_llvmpipe_threads() if info.name.startswith("llvmpipe") else contextlib.nullcontext():
            yield
    except (api.GPUError, RuntimeError) as error:
        # wgpu calls most of a driver's refusals a lost device, which would mislead: there never was one.
        reason = "the driver refused" if is_loss(error) else str(error)
        raise DeviceError(f"No device could be created on {info.name}: {reason}") from error


def submit_with_receipt(bindings: Any, function: str, queue: Any, command_buffers: Iterable[Any]) -> Any:
    """Call the library's `function`, which submits, and return its result. Each command buffer gets a `receipt` of it.

    The call and the receipt are one step in C, so Ctrl-C cannot come between them.
    """
    receipt: list[Any] = []
    handles = []
    for each in command_buffers:
        each.receipt = receipt
        handles.append(each._internal)
    call = map(getattr(bindings.lib, function), [queue._internal], [len(handles)], [handles])
    bindings.libf._make_proxy_func(function, receipt.extend)(call)  # The proxy raises WebGPU's errors.
    return receipt[0]


class Signal:
    """A callback that is a list's `append`, which no Ctrl-C can interrupt. It must outlast its call."""

    def __init__(self, bindings: Any, kind: str) -> None:
        """`kind` is the callback's name in webgpu.h."""
        ffi = bindings.ffi
        self.statuses: list[int] = []
        self._callback = ffi.callback("void(uint32_t)", self.statuses.append)  # it ignores later arguments
        fields = {"mode": bindings.lib.WGPUCallbackMode_AllowProcessEvents, "callback": ffi.cast(kind, self._callback)}
        self._info = ffi.new(f"{kind}Info *", fields)  # passed as a dict, its other fields would not be zeroed
        self.info = self._info[0]


def take_mapped(bindings: Any, buffer: Any, is_mapped: bool) -> memoryview:
    """Copy the bytes of a buffer that was asked to be mapped, and unmap it."""
    if not is_mapped:
        raise DeviceError("The device did not finish the work: its result cannot be read")
    address = bindings.lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, buffer.size)
    data = bytearray(bindings.ffi.buffer(address, buffer.size))
    bindings.libf.wgpuBufferUnmap(buffer._internal)
    return memoryview(data)

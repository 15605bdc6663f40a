"""Dawn, which reaches a GPU's matrix units. This uses wgpudawn's private layer, so the extra pins that package."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuffn.checks import Array
from gpuffn.runtime.adapter_info import VENDORS, AdapterInfo, MatrixUnits, describe
from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.backends.common import Signal, opening, submit_with_receipt, take_mapped
from gpuffn.runtime.backends.dawn_cache import keeping_pipelines
from gpuffn.runtime.process import require_first_process
from gpuffn.runtime.usage import STORAGE_USAGE
from gpuffn.runtime.watch import extended, watch_buffer, watch_device

MATRIX_FEATURES = frozenset(
    {"chromium-experimental-subgroup-matrix", "shader-f16", "subgroup", "subgroup-size-control"}
)
_GRAPHICS_APIS = ("Vulkan", "Metal", "D3D12")
_MATRIX_SIDES = {8, 16}  # those that divide the tiles of gpuffn's shaders
_ENABLED_TOGGLES = [
    "allow_unsafe_apis",  # matrix units are experimental
    "vulkan_enable_f16_on_nvidia",
    # `disable_robustness` is not here: it covers a whole device, so users' kernels would lose their bounds checks.
    "disable_workgroup_init",  # wgpu-native does not zero workgroup memory either
]
_DISABLED_TOGGLES = ["timestamp_quantization", "enable_spirv_validation"]
# wgpu-native needs no directive for subgroups, and lets their calls stand in any flow.
_SUBGROUP_DIRECTIVES = "enable subgroups; diagnostic(off, subgroup_uniformity); "
_WARNING = re.compile(rb"^Warning: .*\n(?:(?: .*)?\n)*", re.MULTILINE)
_WIDEST_PINNED = 256  # a driver limits the subgroups in a workgroup
_WAIT_NS = 20_000_000  # Ctrl-C is heard between waits
_redirecting = threading.Lock()


def is_installed() -> bool:
    return importlib.util.find_spec("wgpudawn") is not None


@functools.cache
def _bindings() -> Any:
    from wgpudawn.backends.dawn import _api, _helpers, extras

    if _helpers._the_instance is None:  # a program that has used wgpudawn itself keeps its own settings
        extras.set_instance_extras(enable_toggles=_ENABLED_TOGGLES, disable_toggles=_DISABLED_TOGGLES)
    return _api


@functools.cache
def _signal(kind: str) -> Signal:
    """Dawn may call back at any time until the process ends."""
    return Signal(_bindings(), kind)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Dawn prints one for each driver that it passes over and each limit that it rounds, and wgpudawn cannot stop that."""
    with _redirecting, tempfile.TemporaryFile() as printed, os.fdopen(os.dup(2), "wb") as standard_error:
        try:
            os.dup2(printed.fileno(), 2)
            yield
        finally:
            os.dup2(standard_error.fileno(), 2)
            printed.seek(0)
            standard_error.write(_WARNING.sub(b"", printed.read()))


def _fresh_adapters() -> list[Any]:
    """Each `GPUAdapter` gives only one device. Its `position` finds another for the same GPU."""
    with _without_warnings():
        # The public call would list only one of two GPUs of the same make.
        found: list[Any] = _bindings().GPU()._enumerate_all_adapters()
    for position, adapter in enumerate(found):
        adapter.position = position
    return found


def _matrix_units(adapter: Any) -> MatrixUnits | None:
    """The largest shape of f16 products with f32 sums."""
    from wgpudawn.backends.dawn import extras

    shapes = [
        MatrixUnits(each["m"], each["n"], each["k"], each["min_subgroup_size"])
        for each in extras.get_adapter_properties(adapter)["subgroup_matrix_configs"]
        if (each["component_type"], each["result_component_type"]) == ("f16", "f32")
        and {each["m"], each["n"], each["k"]} <= _MATRIX_SIDES
    ]
    return max(shapes, key=lambda shape: shape.m * shape.n * shape.k, default=None)


def _describe(adapter: Any) -> AdapterInfo:
    info = describe(adapter)
    # gpuffn names features as wgpu-native does.
    features = frozenset("subgroup" if each == "subgroups" else each for each in info.features)
    matrix_units = _matrix_units(adapter) if features >= MATRIX_FEATURES else None
    return dataclasses.replace(info, webgpu=Dawn.name, features=features, matrix_units=matrix_units)


class _Queue:
    def submit(self, command_buffers: Iterable[Any]) -> None:
        submit_with_receipt(_bindings(), "wgpuQueueSubmit", self, command_buffers)


class Dawn(Backend):
    name = "dawn"
    host_feature = "host-mapped-pointer"

    def __init__(self, info: AdapterInfo, features: frozenset[str], limits: Mapping[str, int], cache: Path) -> None:
        import wgpudawn

        self.api = wgpudawn
        self.bindings = _bindings()
        self._directives = _SUBGROUP_DIRECTIVES if "subgroup" in features else ""
        # Left alone, Dawn asks for twice the narrowest subgroup. On Intel that halves the registers, and products spill.
        is_pinned = VENDORS.get(info.vendor_id) == "intel" and features >= MATRIX_FEATURES
        self._lanes = info.matrix_units.lanes if is_pinned and info.matrix_units else 0
        wanted = ["subgroups" if each == "subgroup" else each for each in sorted(features)]
        wanted.append("implicit-device-synchronization")  # finalizers and waits run outside the device's lock
        with opening(wgpudawn, info), keeping_pipelines(self.bindings, cache):
            adapter = _fresh_adapters()[info.wgpu.position]
            self.gpu = watch_device(adapter.request_device_sync(required_features=wanted, required_limits=limits))
        extended(self.gpu.queue, _Queue)
        self._instance = self.bindings.get_wgpu_instance()
        self._loss = self.bindings.lib.wgpuDeviceGetLostFuture(self.gpu._internal).id
        self._is_lost = False

    @staticmethod
    def adapters() -> list[AdapterInfo]:
        return [_describe(each) for each in _fresh_adapters() if each.info["backend_type"] in _GRAPHICS_APIS]

    def compile(self, label: str, code: str, checked: bool, width: int) -> Any:
        directives = self._directives if "subgroup" in code else ""
        if self._lanes and width % self._lanes == 0 and width <= _WIDEST_PINNED and "@subgroup_size" not in code:
            directives = f"enable subgroup_size_control; {self._directives}"
            code = code.replace("@compute", f"@compute @subgroup_size({self._lanes})")
        return self.gpu.create_shader_module(label=label, code=directives + code)

    def host_buffer(self, size: int) -> Any:
        """Dawn keeps a storage buffer of its own making on the GPU even if it can be mapped, so it gets our pages."""
        from wgpudawn.backends.dawn import extras

        pages = extras.allocate_host_memory(self.gpu, size)
        return watch_buffer(extras.create_buffer_from_host_memory(self.gpu, pages, usage=STORAGE_USAGE))

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """wgpudawn's own call leaves a pinned memoryview in a traceback, and Python crashes when it collects that."""
        api = self.bindings
        source = api.ffi.from_buffer(data)
        api.libf.wgpuQueueWriteBuffer(self.gpu.queue._internal, buffer._internal, offset, source, data.nbytes)

    def _has_happened(self, future: int, within_ns: int = 0) -> bool:
        awaited = self.bindings.ffi.new("WGPUFutureWaitInfo *", {"future": {"id": future}})
        self.bindings.libf.wgpuInstanceWaitAny(self._instance, 1, awaited, within_ns)
        return bool(awaited.completed)

    def fence(self) -> int:
        done = _signal("WGPUQueueWorkDoneCallback")
        done.statuses.clear()  # they report success even on a lost device, so nothing reads them
        return int(self.bindings.libf.wgpuQueueOnSubmittedWorkDone(self.gpu.queue._internal, done.info).id)

    def wait(self, fence: int, require_live: Callable[[], None]) -> None:
        while not self._has_happened(fence, _WAIT_NS):
            require_live()
        require_live()

    def read(self, buffer: Any) -> memoryview:
        api = self.bindings
        mapped = _signal("WGPUBufferMapCallback")
        mapped.statuses.clear()  # all devices share them, so the buffer itself is asked
        future = api.libf.wgpuBufferMapAsync(buffer._internal, api.lib.WGPUMapMode_Read, 0, buffer.size, mapped.info)
        while not self._has_happened(future.id, _WAIT_NS):
            pass
        self.look_for_loss()
        state = api.lib.wgpuBufferGetMapState(buffer._internal)
        return take_mapped(api, buffer, state == api.lib.WGPUBufferMapState_Mapped)

    def listen(self) -> None:
        require_first_process()

    def look_for_loss(self) -> None:
        self.bindings.libf.wgpuInstanceProcessEvents(self._instance)  # this also frees what finished work has used
        self._is_lost = self._has_happened(self._loss)

    def has_heard_loss(self) -> bool:
        return self._is_lost

"""The calls into wgpu-native that wgpu-py lacks, or makes too slowly. They use its private layer, so wgpu is pinned."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuffn.runtime.commands import Grid


@functools.cache
def _api() -> Any:
    """Loading the library takes half a second, which a memory plan is spared."""
    from wgpu.backends.wgpu_native import _api

    return _api


class Launch(NamedTuple):
    pipeline: Any
    bind_group: Any
    offsets: tuple[int, ...]
    grid: Grid | None
    indirect: tuple[Any, int] | None


class ComputePass:
    """Launches that are encoded by C calls whose arguments are made once.

    The calls skip wgpu-py's capture of errors, since wgpu reports a pass's errors when its encoder is finished.
    """

    def __init__(self, first: Launch, timestamps: dict[str, Any] | None) -> None:
        self.launches, self._timestamps = [first], timestamps

    @functools.cached_property
    def _calls(self) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
        lib, ffi, current = _api().lib, _api().ffi, None
        calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        for pipeline, bind_group, offsets, grid, indirect in self.launches:
            if pipeline is not current:
                calls.append((lib.wgpuComputePassEncoderSetPipeline, ((current := pipeline)._internal,)))
            group = 0, bind_group._internal, len(offsets), ffi.new("uint32_t[]", offsets)
            calls.append((lib.wgpuComputePassEncoderSetBindGroup, group))
            if grid:
                calls.append((lib.wgpuComputePassEncoderDispatchWorkgroups, grid))
            elif indirect:
                calls.append(
                    (lib.wgpuComputePassEncoderDispatchWorkgroupsIndirect, (indirect[0]._internal, indirect[1]))
                )
        return calls

    def encode(self, encoder: Any) -> None:
        compute = encoder.begin_compute_pass(timestamp_writes=self._timestamps)
        handle = compute._internal
        for call, arguments in self._calls:
            call(handle, *arguments)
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


def tick_ns(device: Any) -> float:
    """Timestamps are in ticks, which are not nanoseconds on most GPUs."""
    return float(_api().lib.wgpuQueueGetTimestampPeriod(device.queue._internal))

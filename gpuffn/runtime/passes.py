"""Compute passes, encoded by direct calls into the implementation's C library."""

import ctypes
import functools
from typing import Any, NamedTuple

from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.pass_counter import PassCounter


@functools.cache
def _pass_functions(bindings: Any) -> list[Any]:
    """The C functions through ctypes, which costs half of what cffi does. They keep the GIL, so no thread stalls a pass."""
    names = (f"wgpuComputePassEncoder{name}" for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups"))
    pointers = (bindings.ffi.addressof(bindings.lib, name) for name in names)
    return [ctypes.PYFUNCTYPE(None)(int(bindings.ffi.cast("uintptr_t", pointer))) for pointer in pointers]


@functools.cache
def _c_offsets(offsets: tuple[int, ...]) -> tuple[object, object]:
    """Dynamic offsets as C takes them: a count and a pointer."""
    array = (ctypes.c_uint32 * len(offsets))(*offsets)
    return ctypes.c_size_t.from_param(len(offsets)), ctypes.byref(array)


class Launch(NamedTuple):
    """A dispatch that has its bind group, and is ready to be encoded."""

    pipeline: Any
    bind_group: Any
    offsets: tuple[int, ...]
    grid: tuple[int, int, int] | None
    indirect: tuple[Any, int] | None


class ComputePass:
    """Launches that are encoded by C calls whose arguments are made once.

    The calls skip wgpu-py's capture of errors, since WebGPU reports a pass's errors when its encoder is finished.
    """

    def __init__(self, backend: Backend, first: Launch, timestamps: dict[str, Any] | None) -> None:
        self._backend = backend
        self.launches = [first]
        self._timestamps = timestamps

    def _handle(self, wgpu_object: Any) -> object:
        """An object's C handle. It is kept on the object, since a pipeline or a bind group is used again and again."""
        try:
            return wgpu_object.c_handle
        except AttributeError:
            address = int(self._backend.bindings.ffi.cast("uintptr_t", wgpu_object._internal))
            wgpu_object.c_handle = ctypes.c_void_p.from_param(address)
            return wgpu_object.c_handle

    @functools.cached_property
    def _arguments(self) -> list[tuple[Any, ...]]:
        current = None
        rows = []
        for pipeline, bind_group, offsets, grid, indirect in self.launches:
            new_pipeline = None if pipeline is current else self._handle(pipeline)
            current = pipeline
            offset_count, offset_array = _c_offsets(offsets)
            x, y, z = grid or (0, 0, 0)
            rows.append((new_pipeline, self._handle(bind_group), offset_count, offset_array, x, y, z, indirect))
        return rows

    def encode(self, encoder: Any, counter: PassCounter | None = None) -> bool:
        """Returns whether the pass adds to `counter`. A timed one does not, since that would be timed too."""
        compute = encoder.begin_compute_pass(timestamp_writes=self._timestamps)
        handle = self._handle(compute)
        set_pipeline, set_bind_group, dispatch = _pass_functions(self._backend.bindings)
        for pipeline, bind_group, count, offsets, x, y, z, indirect in self._arguments:
            if pipeline is not None:
                set_pipeline(handle, pipeline)
            set_bind_group(handle, 0, bind_group, count, offsets)
            if indirect:
                compute.dispatch_workgroups_indirect(*indirect)
            else:
                dispatch(handle, x, y, z)
        is_counted = False
        if counter and not self._timestamps:
            counter.count(compute)
            is_counted = True
        compute.end()
        return is_counted

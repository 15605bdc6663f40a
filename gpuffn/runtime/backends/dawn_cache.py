"""Dawn's compiled shaders and pipelines, kept on disk between runs.

Dawn's keys cover its version, the adapter and the driver. It also stores a hash with each value, and takes a damaged
one for a miss.
"""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuffn.runtime.adapter_cache import replace_file

_CACHE_DESCRIPTOR_TYPE = 0x50007
_CALLBACK_ARGUMENTS = "size_t, uint8_t *, size_t, uint8_t *, void *, void *"
_patching = threading.Lock()


class _CallbackInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("next", "callback", "userdata1", "userdata2"))


class _CacheDescriptor(ctypes.Structure):
    """WGPUDawnCacheDeviceDescriptor, which wgpudawn does not declare."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("type", ctypes.c_uint32),
        ("isolation_key", ctypes.c_char_p),
        ("isolation_key_length", ctypes.c_size_t),
        ("load", _CallbackInfo),
        ("store", _CallbackInfo),
    )


@functools.cache
def _callbacks(ffi: Any, folder: Path) -> tuple[Any, Any]:
    """The callbacks that load and store. They last as long as the process. One that Ctrl-C cuts short counts as a miss."""

    def path_of(size: int, key: Any) -> Path:
        return folder / hashlib.sha256(ffi.buffer(key, size)).hexdigest()

    def load(key_size: int, key: Any, size: int, value: Any, *_: object) -> int:
        """Dawn asks twice: for the size, and then for the bytes."""
        try:
            if not size:
                return path_of(key_size, key).stat().st_size
            with path_of(key_size, key).open("rb") as file:
                return file.readinto(ffi.buffer(value, size))
        except OSError:
            return 0

    def store(key_size: int, key: Any, size: int, value: Any, *_: object) -> None:
        with contextlib.suppress(OSError):
            replace_file(path_of(key_size, key), ffi.buffer(value, size)[:])

    return ffi.callback(f"size_t({_CALLBACK_ARGUMENTS})", load), ffi.callback(f"void({_CALLBACK_ARGUMENTS})", store)


@contextlib.contextmanager
def keeping_pipelines(bindings: Any, folder: Path) -> Iterator[None]:
    """A device that is requested in this block keeps its pipelines in `folder`.

    wgpudawn chains only its toggles to the request, so the cache's descriptor is put in front of those.
    """
    ffi = bindings.ffi
    load, store = (_CallbackInfo(callback=int(ffi.cast("uintptr_t", each))) for each in _callbacks(ffi, folder))
    descriptor = _CacheDescriptor(type=_CACHE_DESCRIPTOR_TYPE, load=load, store=store)

    def chained(*arguments: object) -> Any:
        descriptor.next = int(ffi.cast("uintptr_t", toggles(*arguments)))
        return ffi.cast("WGPUChainedStruct *", ctypes.addressof(descriptor))

    with _patching:
        toggles = bindings.new_toggles_struct
        try:
            bindings.new_toggles_struct = chained
            yield
        finally:
            bindings.new_toggles_struct = toggles

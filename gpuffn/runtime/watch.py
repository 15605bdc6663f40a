"""wgpu-native aborts the process when a submit uses a destroyed or mapped buffer, and has no way to ask beforehand.

So a device's WebGPU objects become subclasses that remember what they use and whether they were destroyed.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any

from gpuffn.errors import StateError
from gpuffn.runtime.usage import Usage


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})  # wgpu counts its objects by class name


def extended(target: Any, mixin: type, **attributes: object) -> Any:
    base: type = type(target)
    target.__class__ = _subclass(mixin, base)
    vars(target).update(attributes)
    return target


def buffers_of(value: object) -> list[Any]:
    """The buffers that a buffer, a bind group or a binding's resource stands for."""
    value = value.get("buffer") if isinstance(value, dict) else getattr(value, "buffer", value)
    return [value] if hasattr(value, "map_state") else getattr(value, "bound_buffers", [])


class _Destroyable:
    is_destroyed = False
    destroyed_count = 0

    def destroy(self) -> None:
        self.is_destroyed = True
        _Destroyable.destroyed_count += 1
        super().destroy()  # type: ignore[misc]


class _Device(_Destroyable):
    process: int
    lock: Any
    """The lock of the `Device`."""

    def destroy(self) -> None:
        with self.lock:  # A thread may be submitting what was gathered.
            super().destroy()

    def _create_buffer(self, *args: object) -> Any:
        return watch_buffer(super()._create_buffer(*args))  # type: ignore[misc]

    def create_bind_group(self, *, entries: Any, **options: object) -> Any:
        group = super().create_bind_group(entries=entries, **options)  # type: ignore[misc]
        group.bound_buffers = [buffer for entry in entries for buffer in buffers_of(entry["resource"])]
        return group

    def _release(self) -> None:
        if os.getpid() == self.process:  # in a forked child it would wait for threads that are not there
            super()._release()  # type: ignore[misc]


def _noting(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: object, **kwargs: object) -> Any:
        self.used_buffers += [buffer for value in (*args, *kwargs.values()) for buffer in buffers_of(value)]
        result = getattr(super(_Encoder, self), name)(*args, **kwargs)
        return extended(result, _Encoder, used_buffers=self.used_buffers) if name == "begin_compute_pass" else result

    return method


class _Encoder:
    """A command encoder or one of its compute passes."""


_METHODS_THAT_USE_BUFFERS = (
    "begin_compute_pass",
    "clear_buffer",
    "copy_buffer_to_buffer",
    "copy_buffer_to_texture",
    "copy_texture_to_buffer",
    "resolve_query_set",
    "set_bind_group",
    "dispatch_workgroups_indirect",
)
for _name in _METHODS_THAT_USE_BUFFERS:
    setattr(_Encoder, _name, _noting(_name))


def watch_buffer(buffer: Any) -> Any:
    return extended(buffer, _Destroyable)


def watch_device(device: Any) -> Any:
    return extended(device, _Device, process=os.getpid())


def watch_encoder(encoder: Any) -> Any:
    """Give an encoder a list, `used_buffers`, which grows with each command."""
    return extended(encoder, _Encoder, used_buffers=[])


def require_usable(buffers: Iterable[Any]) -> None:
    for buffer in buffers:
        if buffer.is_destroyed or buffer.map_state != "unmapped":
            state = "was destroyed" if buffer.is_destroyed else "is mapped"
            raise StateError(f"A buffer of {buffer.size:,} bytes that this work uses {state}")


class UsableBuffers:
    """`require_usable` for many buffers and many times. Few can be mapped, and few are ever destroyed."""

    def __init__(self, buffers: Collection[Any]) -> None:
        self._buffers = buffers
        self._destroyed_count = 0
        mappable = Usage.MAP_READ | Usage.MAP_WRITE
        self._doubtful = [buffer for buffer in buffers if buffer.usage & mappable or buffer.map_state != "unmapped"]

    def require(self) -> None:
        count = _Destroyable.destroyed_count
        require_usable(self._doubtful if count == self._destroyed_count else self._buffers)
        self._destroyed_count = count

"""Finding and choosing adapters."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, DeviceError
from gpuffn.runtime import vulkan_memory
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.backends import BACKENDS, dawn
from gpuffn.runtime.process import require_first_process

_BEST_FIRST = ("discrete", "integrated", "other", "software")
_IMPLEMENTATIONS = ("wgpu", "dawn")


@contextlib.contextmanager
def _runtime_folder() -> Iterator[None]:
    """Without a runtime folder, Mesa prints errors about Wayland. The folder must be real: Mesa makes files there."""
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["XDG_RUNTIME_DIR"]


def _rank(info: AdapterInfo) -> tuple[int, bool]:
    return _BEST_FIRST.index(info.kind), info.backend.startswith("OpenGL")


@functools.cache
def _adapters_of(webgpu: str) -> tuple[AdapterInfo, ...]:
    if webgpu == "dawn" and not dawn.is_installed():
        raise DeviceError("Dawn is not installed. It comes with gpuffn's extra 'dawn'.")
    with _runtime_folder():
        return tuple(sorted(BACKENDS[webgpu].adapters(), key=_rank))


def _twin(info: AdapterInfo, webgpu: str) -> AdapterInfo | None:
    """The same adapter through an implementation. Both list the GPUs of one make in the driver's order."""
    own = [each.wgpu for each in _adapters_of(info.webgpu) if each.name == info.name]
    others = [each for each in _adapters_of(webgpu) if each.name == info.name]
    for adapter, other in zip(own, others, strict=False):
        if adapter is info.wgpu:
            return other
    return None


def _named_implementation() -> str | None:
    name = os.environ.get("GPUFFN_WEBGPU")
    return checks.choice("$GPUFFN_WEBGPU", name, _IMPLEMENTATIONS) if name else None


def _enumerate() -> Iterator[AdapterInfo]:
    """The adapters, best first. wgpu-native is slow to load, so it waits until Dawn's discrete GPUs are passed over."""
    require_first_process()
    named = _named_implementation()
    if named or not dawn.is_installed():
        yield from _adapters_of(named or "wgpu")
        return
    of_dawn = [info for info in _adapters_of("dawn") if info.matrix_units]
    yield from (info for info in of_dawn if info.kind == "discrete")
    twins = [_twin(info, "wgpu") for info in of_dawn]
    taken = {twin.wgpu for twin in twins if twin}
    rest = [info for info in of_dawn if info.kind != "discrete"]
    rest += [info for info in _adapters_of("wgpu") if info.wgpu not in taken]
    yield from sorted(rest, key=_rank)


def adapters() -> list[AdapterInfo]:
    """The adapters, best first: discrete, integrated, software, and each kind's OpenGL ones last."""
    return list(_enumerate())


def free_gpu_bytes(info: AdapterInfo) -> int | None:
    """How much of the adapter's own memory is free, where that can be known."""
    with _runtime_folder():
        return vulkan_memory.free_bytes(info)


def driver_advice() -> str:
    if sys.platform == "linux":
        return (
            "Install a Vulkan driver: your GPU vendor's, or Mesa's, which has a software one too "
            "(Debian, Ubuntu: apt-get install mesa-vulkan-drivers libvulkan1; "
            "Fedora: dnf install mesa-vulkan-drivers; Arch: pacman -S vulkan-swrast)."
        )
    if sys.platform == "darwin":
        return "Metal is part of macOS, so there is nothing to install; a virtual machine needs its GPU passed through."
    return "Install your GPU vendor's current driver, which brings Direct3D 12 and Vulkan."


def _find(wanted: int | str | None) -> AdapterInfo:
    argument = "adapter"
    if wanted is None:
        argument = "$GPUFFN_ADAPTER"
        wanted = os.environ.get("GPUFFN_ADAPTER") or 0
    if isinstance(wanted, bool) or not isinstance(wanted, int | str):
        raise ArgumentTypeError(f"adapter must be an index or part of a name, got {wanted!r}")
    # "3060" is part of a name, but "2" is an index even where some name has a 2 in it.
    text = str(wanted).casefold()
    is_index = isinstance(wanted, int) or (text.isdigit() and len(text) < 3)
    for index, info in enumerate(_enumerate()):
        matches = text == str(index) if is_index else text in info.name.casefold()
        if matches:
            return info
    listing = "; ".join(f"{index}: {info.name}" for index, info in enumerate(_enumerate()))
    if not listing:
        advice = "Dawn needs a recent driver, and has no OpenGL. " if _named_implementation() == "dawn" else ""
        raise DeviceError(f"No WebGPU adapter was found. {advice}{driver_advice()}")
    raise ArgumentError(f"{argument} must be the index or part of the name of an adapter ({listing}), got {wanted!r}")


def choose_adapter(wanted: int | str | AdapterInfo | None, webgpu: str | None = None) -> AdapterInfo:
    info = wanted if isinstance(wanted, AdapterInfo) else _find(wanted)
    if webgpu is None or checks.choice("webgpu", webgpu, _IMPLEMENTATIONS) == info.webgpu:
        return info
    if twin := _twin(info, webgpu):
        return twin
    offered = ", ".join(each.name for each in _adapters_of(webgpu)) or "no adapter at all"
    raise DeviceError(f"{info.name} cannot be opened with webgpu={webgpu!r}, which has {offered}")


def stand_in_for_dawn(info: AdapterInfo) -> AdapterInfo | None:
    """An adapter of Dawn's through wgpu-native, unless $GPUFFN_WEBGPU asks for Dawn."""
    return _twin(info, "wgpu") if info.webgpu == "dawn" and not _named_implementation() else None


def default_adapters() -> Iterator[AdapterInfo]:
    """The adapters that may serve as the default, best first. One that $GPUFFN_ADAPTER names has no stand-in.

    Dawn is an alpha, so unless it was asked for, each of its adapters is followed by the same one through wgpu-native.
    """
    first = choose_adapter(None)
    candidates = [first] if os.environ.get("GPUFFN_ADAPTER") else _enumerate()
    for info in candidates:
        yield info
        if twin := stand_in_for_dawn(info):
            yield twin

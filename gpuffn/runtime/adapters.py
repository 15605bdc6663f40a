"""Finding and choosing adapters."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import wgpu

from gpuffn.errors import ArgumentError, ArgumentTypeError, DeviceError
from gpuffn.runtime.guard import require_first_process

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_BEST_FIRST = ("discrete", "integrated", "other", "software")


@dataclass(frozen=True)
class AdapterInfo:
    """One GPU, or a software stand-in for one, through one back end. `gf.adapters()` lists them."""

    name: str
    backend: str
    kind: str
    """"discrete", "integrated", "software", or "other" where the driver does not say."""
    driver: str
    limits: dict[str, int] = field(repr=False, compare=False)
    features: frozenset[str] = field(repr=False)
    wgpu: Any = field(repr=False, compare=False)
    vendor_id: int = field(default=0, repr=False)

    @property
    def is_software(self) -> bool:
        """Whether its shaders run on the CPU."""
        return self.kind == "software"


def _describe(adapter: Any) -> AdapterInfo:
    info = adapter.info
    return AdapterInfo(
        name=f"{info['device']} via {info['backend_type']}",
        backend=info["backend_type"],
        kind=_KINDS.get(info["adapter_type"], "other"),
        driver=info["description"],
        limits=dict(adapter.limits),
        features=frozenset(adapter.features),
        wgpu=adapter,
        vendor_id=info["vendor_id"],
    )


@contextlib.contextmanager
def _runtime_folder() -> Iterator[None]:
    """With none, Mesa prints errors about Wayland, which compute never needs. It must be real: Mesa makes files there."""
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["XDG_RUNTIME_DIR"]


@functools.cache
def _enumerate() -> tuple[AdapterInfo, ...]:
    with _runtime_folder():
        found = [_describe(adapter) for adapter in wgpu.gpu.enumerate_adapters_sync()]
    return tuple(sorted(found, key=lambda info: (_BEST_FIRST.index(info.kind), info.backend.startswith("OpenGL"))))


def adapters() -> list[AdapterInfo]:
    """The adapters, best first: discrete, integrated, software, and each kind's OpenGL ones last."""
    require_first_process()
    return list(_enumerate())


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


def choose_adapter(wanted: int | str | AdapterInfo | None) -> AdapterInfo:
    if isinstance(wanted, AdapterInfo):
        return wanted
    found = adapters()
    if not found:
        raise DeviceError(f"No WebGPU adapter was found. {driver_advice()}")
    argument = "adapter"
    if wanted is None:
        argument, wanted = "$GPUFFN_ADAPTER", os.environ.get("GPUFFN_ADAPTER") or 0
    if isinstance(wanted, bool) or not isinstance(wanted, int | str):
        raise ArgumentTypeError(f"adapter must be an index or part of a name, got {wanted!r}")
    for index, info in enumerate(found):
        if str(wanted) == str(index):
            return info
    # "3060" is part of a name, but "2" is an index even where some name has a 2 in it.
    if isinstance(wanted, str) and not (wanted.isdigit() and len(wanted) < 3):
        for info in found:
            if wanted.casefold() in info.name.casefold():
                return info
    listing = "; ".join(f"{index}: {info.name}" for index, info in enumerate(found))
    raise ArgumentError(f"{argument} must be the index or part of the name of an adapter ({listing}), got {wanted!r}")


def default_adapters() -> list[AdapterInfo]:
    """Those that may serve as the default, best first. One that $GPUFFN_ADAPTER names has no stand-in."""
    first = choose_adapter(None)
    return [first] if os.environ.get("GPUFFN_ADAPTER") else adapters()

"""All that differs between the implementations of WebGPU.

Both have wgpu-py's Python API, so the runtime makes buffers, bind groups and encoders through `Backend.gpu` itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from gpuffn.checks import Array
from gpuffn.runtime.adapter_info import AdapterInfo


class Compiled(NamedTuple):
    """A compute pipeline, with its bind group layout and the text that it was compiled from."""

    pipeline: Any
    layout: Any
    wgsl: str


class Backend(ABC):
    """One open device. Only `wait` may be called without that device's lock."""

    name: ClassVar[str]
    api: Any
    """The package, for its classes and its exceptions."""
    bindings: Any
    """The package's private module that has cffi's `ffi` and `lib`."""
    gpu: Any
    """The `GPUDevice`."""
    runs_shaders = True
    host_feature: ClassVar[str]
    """The feature that `host_buffer` needs."""

    @abstractmethod
    def __init__(self, info: AdapterInfo, features: frozenset[str], limits: Mapping[str, int], cache: Path) -> None:
        """Open the device, or raise `DeviceError`. Compiled pipelines may be kept in the folder `cache`."""

    @staticmethod
    @abstractmethod
    def adapters() -> list[AdapterInfo]: ...

    @abstractmethod
    def compile(self, label: str, code: str, checked: bool, width: int) -> Any:
        """A `GPUShaderModule`. Unless it must be `checked`, its bounds checks may be left out.

        `width` is the size of its workgroup if that has one axis, and otherwise 1.
        """

    @abstractmethod
    def host_buffer(self, size: int) -> Any:
        """A zeroed storage buffer in the host's memory."""

    def build_pipeline(self, build: Callable[[], Compiled]) -> Compiled:
        """Get a kernel's pipeline. `build` composes and compiles its text, which is slow, so it is called only if needed."""
        return build()

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """Copy contiguous bytes into a buffer, ahead of the next submit."""
        self.gpu.queue.write_buffer(buffer, offset, data)

    def was_submitted(self, command_buffer: Any) -> bool:
        """Whether the driver got it, even if Ctrl-C cut that call short."""
        return bool(getattr(command_buffer, "receipt", None))

    @abstractmethod
    def fence(self) -> Any:
        """Something that stands for all the work that has been submitted so far."""

    @abstractmethod
    def wait(self, fence: Any, require_live: Callable[[], None]) -> None:
        """Return once the work is done. Ctrl-C is heard meanwhile, and `require_live` raises if the device is lost."""

    @abstractmethod
    def read(self, buffer: Any) -> memoryview:
        """A copy of a buffer for mapping that no unfinished work uses."""

    @abstractmethod
    def listen(self) -> None:
        """Note that this thread is about to make some calls, after which `has_heard_loss` tells what they found."""

    @abstractmethod
    def look_for_loss(self) -> None:
        """Ask the driver whether the device is lost."""

    @abstractmethod
    def has_heard_loss(self) -> bool: ...

    @property
    def tick_ns(self) -> float:
        """The length of a timestamp's tick."""
        return 1.0

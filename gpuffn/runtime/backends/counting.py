"""No implementation at all, for the device that only counts bytes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.backends.base import Backend, Compiled


class _Nothing:
    """Stands for every WebGPU object, and for what each of their methods returns."""

    is_destroyed = False
    map_state = "unmapped"
    usage = 0

    def __getattr__(self, name: str) -> "_Nothing":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Nothing":
        return self


class _NeverRaisedError(Exception):
    pass


class Counting(Backend):
    name = "none"
    runs_shaders = False
    host_feature = ""
    api = SimpleNamespace(__version__="", GPUError=_NeverRaisedError, GPUOutOfMemoryError=_NeverRaisedError)

    def __init__(self, info: AdapterInfo, features: frozenset[str], limits: Mapping[str, int], cache: Path) -> None:
        self.gpu = _Nothing()

    @staticmethod
    def adapters() -> list[AdapterInfo]:
        return []

    def compile(self, label: str, code: str, checked: bool, width: int) -> Any:
        return self.gpu

    def host_buffer(self, size: int) -> Any:
        return self.gpu

    def build_pipeline(self, build: Callable[[], Compiled]) -> Compiled:
        return Compiled(pipeline=None, layout=None, wgsl="")

    def fence(self) -> None:
        pass

    def wait(self, fence: None, require_live: Callable[[], None]) -> None:
        pass

    def read(self, buffer: Any) -> memoryview:
        raise NotImplementedError("A device that only counts has no values to read")

    def listen(self) -> None:
        pass

    def look_for_loss(self) -> None:
        pass

    def has_heard_loss(self) -> bool:
        return False

"""What lies under a device: wgpu-native, Dawn, or nothing at all. `base.Backend` is all that the runtime knows of them."""

from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.backends.counting import Counting
from gpuffn.runtime.backends.dawn import Dawn
from gpuffn.runtime.backends.native import WgpuNative

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (WgpuNative, Dawn, Counting)}

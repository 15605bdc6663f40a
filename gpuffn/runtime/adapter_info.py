"""What is known of an adapter before a device is opened on it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}


class MatrixUnits(NamedTuple):
    """A subgroup of `lanes` multiplies an m × k matrix of f16 by a k × n one, and adds the result to sums in f32."""

    m: int
    n: int
    k: int
    lanes: int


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
    webgpu: str = "wgpu"
    """The implementation of WebGPU that opens it: "wgpu" or "dawn"."""
    matrix_units: MatrixUnits | None = field(default=None, repr=False)

    @property
    def is_software(self) -> bool:
        """Whether its shaders run on the CPU."""
        return self.kind == "software"

    @property
    def may_use_host_memory(self) -> bool:
        """Only a GPU with memory of its own gains from that. A software adapter stands in for one, to check values."""
        return self.kind in ("discrete", "software")


def describe(adapter: Any) -> AdapterInfo:
    """`adapter` is a `GPUAdapter` of either implementation."""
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

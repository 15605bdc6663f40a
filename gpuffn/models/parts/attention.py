"""The attention sublayer."""

from dataclasses import InitVar, dataclass

import numpy as np

from gpuffn.errors import FileError
from gpuffn.io.gguf_names import MAX_LAYERS
from gpuffn.io.settings import Settings
from gpuffn.kernels.attention import MAX_HEAD_SIZE, HeadNorms, Heads, KVCache, record_attention, record_rotation
from gpuffn.kernels.matmul import Norm
from gpuffn.models.parts.layers import Norms, Projection, Step, projection
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import Rope
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify.uses import AttentionUse


def read_heads(config: Settings, sliding: bool = False, scale: float | None = None) -> Heads:
    count = config.integer("num_attention_heads")
    kv_count = config.integer("num_key_value_heads", count)
    size = config.integer("head_dim", config.integer("hidden_size") // count, 4, MAX_HEAD_SIZE)
    if count % kv_count or size % 2:
        raise FileError(
            f"{config.origin}: the key and value heads must divide the heads, and a head's size be even, "
            f"got {kv_count}, {count} and {size}"
        )
    return Heads(count, kv_count, size, scale or size**-0.5, config.integer("sliding_window") if sliding else None)


def layer_count(config: Settings) -> int:
    return config.integer("num_hidden_layers", maximum=MAX_LAYERS)


def layer_types(config: Settings, default: list[str], other: str = "sliding_attention") -> list[str]:
    """Each layer's type, which is "full_attention" or `other`."""
    if config.get("layer_types") is None:
        return default
    types = config.items("layer_types", str, layer_count(config))
    for kind in types:
        config.updated({"layer_types": kind}).require("layer_types", "full_attention", other)
    return types


def every(period: int, layers: int, other: str = "sliding_attention") -> list[str]:
    """Full attention in every `period`th layer."""
    return [other if (index + 1) % period else "full_attention" for index in range(layers)]


def head_norms(attention: Loader, norms: Norms, heads: Heads, keys: bool = True, values: bool = False) -> HeadNorms:
    weights = np.ones((3, heads.size))
    for index, name in enumerate(["q_norm", "k_norm"][: 1 + keys]):
        weights[index] = norms.values(attention, name, heads.size)
    return HeadNorms(attention.tensor(weights), norms.eps, values)


def qkv_projection(attention: Loader, norm: Norm, heads: Heads, kinds: str = "qkv") -> Projection:
    rows = {f"{kind}_proj": (heads.count if kind == "q" else heads.kv_count) * heads.size for kind in kinds}
    return projection(attention, "qkv", rows, norm.weight.size, norm)


@dataclass(eq=False)
class Attention:
    loader: InitVar[Loader]  # which refers to this layer, so keeping it would leave the weights to the cycle collector
    heads: Heads
    rope: Rope
    qkv: Projection
    norms: HeadNorms | None = None
    gate: Projection | None = None
    """Of the layer's input; it multiplies what attention gives."""
    shares: "Attention | None" = None
    """The earlier layer whose keys and values this one reads."""

    def __post_init__(self, loader: Loader) -> None:
        hidden, width = self.qkv.weights[0].shape[1], self.heads.count * self.heads.size
        self._output = projection(loader, "attention_output", {"o_proj": hidden}, width)
        if not self.shares:
            loader.loading.stateful.append(self)

    def allocate(self, device: Device, slots: int, capacity: int) -> KVCache:
        return KVCache(device, self.heads, slots, capacity)

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
        recorder, positions, cache = step.recorder, step.positions, step.states[self.shares or self]
        angles, heads, projections = step.states[self.rope], self.heads, self.qkv(step, x)
        with step.proven(AttentionUse(heads.size, heads.count // heads.kv_count, angles.interleaved, bool(self.norms))):
            queries = record_rotation(recorder, projections, positions, heads, angles, cache, self.norms)
            del projections  # attention may have its memory
            mixed = record_attention(recorder, queries, positions, heads, cache)
        if self.gate:
            mixed = self.gate(step, x, multiplier=Strided.of(mixed))
        return self._output(step, mixed, residual=residual)

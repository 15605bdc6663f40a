"""What lies between a layer's Q, K and V and its output projection."""

import numpy as np

from gpuffn.io.loader import Loader
from gpuffn.kernels.attention import record_attention
from gpuffn.kernels.attention_schedules import attention_passes, takes_matrix_units
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.rotation import HeadNorms
from gpuffn.models.batch import Batch, Packing
from gpuffn.models.cache import Cache, KVSpec
from gpuffn.models.config import DecoderConfig
from gpuffn.models.packed_attention import packed_attention, with_rope
from gpuffn.models.rope import Rope
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.common import recorder
from gpuffn.ops.norms import rms_norm
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import AttentionUse


class QKNorm(Module):
    """An RMSNorm of each head, before RoPE. The rows of its weight are q_norm's, k_norm's, and ones for the values."""

    def __init__(
        self, config: DecoderConfig, weights: Loader, size: int, keys: bool = True, values: bool = False
    ) -> None:
        rows = np.ones((3, size))
        for index, name in enumerate(["q_norm", "k_norm"] if keys else ["q_norm"]):
            rows[index] = weights.values(f"{name}.weight", size) + config.norm_offset
        self.weight, self.eps, self.values_too = Parameter(rows, device=weights.device), config.rms_norm_eps, values


class DotProductAttention(Module):
    def __init__(
        self,
        heads: Heads,
        rope: Rope,
        norm: QKNorm | None = None,
        shared: KVSpec | None = None,
        sinks: Parameter | None = None,
    ) -> None:
        """With `shared`, it reads the keys and values of an earlier layer. A sink is a head's score for no position."""
        self.heads, self.rope, self.norm, self.kv, self.sinks = heads, rope, norm, shared or KVSpec(heads), sinks
        self.kv.is_shared = shared is not None

    def _packed(self, qkv: Tensor, packing: Packing) -> Tensor:
        heads, norm, rows = self.heads, self.norm, qkv.reshape(len(qkv), -1, self.heads.size)

        def normed(x: Tensor, kind: int) -> Tensor:
            return rms_norm(x, norm.weight[kind], norm.eps) if norm and kind < 2 + norm.values_too else x

        if rows.shape[1] > heads.count:
            keys = with_rope(normed(rows[:, heads.count : heads.count + heads.kv_count], 1), packing, self.rope)
            values = normed(rows[:, -heads.kv_count :], 2)
            if self.kv.is_shared:
                packing.shared[self.kv] = keys, values
        else:
            keys, values = packing.shared[self.kv]
        queries = with_rope(normed(rows[:, : heads.count], 0), packing, self.rope, is_query=True)
        return packed_attention(queries, keys, values, packing, heads)

    def __call__(self, qkv: Tensor, batch: Batch, cache: Cache | None) -> Tensor:
        """Apply the norm and RoPE, cache the keys and values, and give softmax(Q · Kᵀ · scale) · V over each sequence.

        A row of `qkv` may lack V, where the keys are the values too, or K and V, where they are another layer's.
        """
        if isinstance(positions := batch.positions, Packing):
            return self._packed(qkv, positions)
        assert cache
        heads, kv = self.heads, cache[self.kv]
        norms = None if self.norm is None else HeadNorms(self.norm.weight, self.norm.eps, self.norm.values_too)
        use = AttentionUse(
            heads.size,
            heads.count // heads.kv_count,
            interleaved=self.rope.config.interleaved,
            normed=bool(norms),
            cache_dtype=kv.dtype,
            in_passes=len(attention_passes(qkv.device, positions, heads)) > 1,
            sinks=self.sinks is not None,
            on_matrices=takes_matrix_units(qkv.device, positions, heads, batch.precision),
        )
        with proven(qkv.device, use):
            angles = cache[self.rope]
            output = record_attention(recorder(), qkv, positions, heads, angles, kv, norms, self.sinks, batch.precision)
        track_without_rule("Attention over a cache", [qkv, norms and norms.weights], [output])
        return output

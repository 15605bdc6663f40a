"""Causal attention over the cache: what lies between a layer's Q, K and V and its output projection."""

import numpy as np

from gpuffn.io.loader import Loader
from gpuffn.kernels.attention import attention_passes, record_attention
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.rotation import HeadNorms
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache, KVSpec
from gpuffn.models.config import DecoderConfig
from gpuffn.models.rope import Rope
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.common import recorder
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


class CausalAttention(Module):
    def __init__(self, heads: Heads, rope: Rope, norm: QKNorm | None = None, shared: KVSpec | None = None) -> None:
        """With `shared`, it reads the keys and values of an earlier layer."""
        self.heads, self.rope, self.norm, self.kv = heads, rope, norm, shared or KVSpec(heads)

    def __call__(self, qkv: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Apply the norm and RoPE, cache the keys and values, and give softmax(Q · Kᵀ · scale) · V over each sequence.

        A row of `qkv` may lack V, where the keys are the values too, or K and V, where they are another layer's.
        """
        heads, kv, positions = self.heads, cache[self.kv], batch.positions
        norms = None if self.norm is None else HeadNorms(self.norm.weight, self.norm.eps, self.norm.values_too)
        options = (
            self.rope.config.interleaved,
            bool(norms),
            kv.dtype,
            len(attention_passes(qkv.device, positions, heads)) > 1,
        )
        with proven(qkv.device, AttentionUse(heads.size, heads.count // heads.kv_count, *options)):
            output = record_attention(recorder(), qkv, positions, heads, cache[self.rope], kv, norms)
        track_without_rule("Attention over a cache", [qkv, norms and norms.weights], [output])
        return output

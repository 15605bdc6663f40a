"""Causal attention over the cache: what lies between a layer's Q, K and V and its output projection."""

import numpy as np

from gpuffn.io.loader import Loader
from gpuffn.kernels.attention import HeadNorms, Heads, record_attention, record_rotation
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
    """It is two calls, so that the memory of Q, K and V is free again before the second."""

    def __init__(self, heads: Heads, rope: Rope, norm: QKNorm | None = None, shared: KVSpec | None = None) -> None:
        """With `shared`, it reads the keys and values of an earlier layer."""
        self.heads, self.rope, self.norm, self.kv = heads, rope, norm, shared or KVSpec(heads)
        self._use = AttentionUse(heads.size, heads.count // heads.kv_count, rope.config.interleaved, norm is not None)

    def rotate_and_store(self, qkv: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Apply the norm and RoPE, put the keys and values into the cache, and return the queries.

        A row of `qkv` may lack V, where the keys are the values too, or K and V, where they are another layer's.
        """
        norms = None if self.norm is None else HeadNorms(self.norm.weight, self.norm.eps, self.norm.values_too)
        with proven(qkv.device, self._use):
            queries = record_rotation(
                recorder(), qkv, batch.positions, self.heads, cache[self.rope], cache[self.kv], norms
            )
        track_without_rule("Attention over a cache", [qkv, norms and norms.weights], [queries])
        return queries

    def __call__(self, queries: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """softmax(Q · Kᵀ · scale) · V, each query over its own sequence so far."""
        with proven(queries.device, self._use):
            output = record_attention(recorder(), queries, batch.positions, self.heads, cache[self.kv])
        track_without_rule("Attention over a cache", [queries], [output])
        return output

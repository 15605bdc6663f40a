"""What lies between a transformer layer's Q, K and V and its output projection."""

from dataclasses import replace

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.kernels.kv_cache import MAX_HEAD_SIZE, Heads
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rotation import HeadNorms
from gpuffn.nn.batch import Batch
from gpuffn.nn.cache import KVSpec
from gpuffn.nn.inputs import PackedBatch, PagedBatch
from gpuffn.nn.layer import FeedForward
from gpuffn.nn.module import Parameter
from gpuffn.nn.placeholders import Scope, Source, constant, stored_as
from gpuffn.nn.rope import RoPE
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.sequence_attention import packed_attention, paged_attention
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_QUERY, _KEY, _VALUE = range(3)
# The kernel that fills the cache always turns some pairs, so without RoPE it turns one by nothing.
_NO_TURN = RoPE(2, frequencies=[0.0])


def _require_heads(heads: Heads) -> None:
    if not isinstance(heads, Heads):
        raise ArgumentTypeError(f"heads must be an nn.Heads, got {heads!r:.60}")
    checks.integer("the size of a head", heads.size, 1, MAX_HEAD_SIZE)
    if checks.integer("the number of heads", heads.count) % checks.integer("the number of key heads", heads.kv_count):
        raise ArgumentError(f"the key and value heads must divide the heads, got {heads.kv_count} and {heads.count}")
    if heads.window is not None:
        checks.integer("window", heads.window)


def _with_rows_of_ones(rows: list[Array]) -> Array:
    """A checkpoint has no weight for the values' norm, and none for the keys' where those are another layer's."""
    return np.stack([*rows, *[np.ones_like(rows[0])] * (3 - len(rows))])


class PagedAttention(FeedForward):
    """softmax(Q · Kᵀ · scale) · V within each sequence of a batch, after the heads' norms and `rope`.

    On a `PagedBatch` it adds the new keys and values to the cache, and reads the earlier ones there. On a
    `PackedBatch` it needs no cache, and has a gradient.

    With `norm_eps`, each head of Q and K goes through an RMSNorm first, and with `norms_values` each head of V too.
    A checkpoint has those weights beside this layer, as "q_norm.weight" and "k_norm.weight". With `sinks`, each head
    has a score for attending to nothing, which is beside this layer too. With `shares`, it reads the keys and values of
    that earlier layer. With `sees_images_whole`, an image's tokens also attend to the later ones of that image.
    """

    keeps_floats = True

    def __init__(
        self,
        heads: Heads,
        rope: RoPE | None = None,
        *,
        norm_eps: float | None = None,
        norms_values: bool = False,
        sinks: bool = False,
        shares: "PagedAttention | None" = None,
        sees_images_whole: bool = False,
        device: Device | None = None,
    ) -> None:
        _require_heads(heads)
        if rope and rope.size > heads.size:
            raise ArgumentError(f"rope must turn at most a head's {heads.size} values, got {rope.size}")
        if shares and shares.heads != heads:
            raise ArgumentError(f"shares must be a layer with the same heads, got {shares.heads}")
        if norms_values and norm_eps is None:
            raise ArgumentError("norms_values needs norm_eps")
        super().__init__(device)
        self.heads: Heads = heads
        self.has_rope = rope is not None
        self.rope = rope or _NO_TURN
        self.reads_shared = shares is not None
        self.kv: KVSpec = shares.kv if shares else KVSpec(heads)
        if shares:
            shares.kv.is_shared = True
        self.sees_images_whole = sees_images_whole
        self.norm_eps = norm_eps
        self.norms_values = norms_values
        self.norm_weights = None
        """Its rows are for the queries, the keys and the values."""
        if norm_eps is not None:
            names = ["q_norm.weight"] if shares else ["q_norm.weight", "k_norm.weight"]
            self.norm_weights = stored_as(
                Parameter(constant(1.0, 3, heads.size), device=self.device),
                sources=[Source(name, (heads.size,)) for name in names],
                scope=Scope.PARENT,
                combine=_with_rows_of_ones,
            )
        self.sinks = None
        if sinks:
            self.sinks = Parameter(constant(0.0, heads.count), device=self.device)
            stored_as(self.sinks, sources=[Source("sinks", (heads.count,))], scope=Scope.PARENT)

    def _require_rows(self, qkv: Tensor, tokens: int) -> None:
        queries = self.heads.count * self.heads.size
        keys = self.heads.kv_count * self.heads.size
        widths = [queries] if self.reads_shared else [queries + 2 * keys, queries + keys]
        if qkv.shape not in [(tokens, width) for width in widths]:
            raise ArgumentError(f"qkv must have shape {(tokens, widths[0])}, got {qkv.shape}")

    def _normed(self, x: Tensor, kind: int) -> Tensor:
        if self.norm_weights is None or self.norm_eps is None or (kind == _VALUE and not self.norms_values):
            return x
        return rms_norm(x, self.norm_weights[kind], self.norm_eps)

    def _turned(self, x: Tensor, batch: PackedBatch) -> Tensor:
        return self.rope.turned(x, batch.positions) if self.has_rope else x

    def _packed(self, qkv: Tensor, batch: PackedBatch, distance_bias: Tensor | None) -> Tensor:
        self._require_rows(qkv, len(batch.ids))
        if self.rope.long_after and batch.longest > self.rope.long_after:
            raise UnsupportedError(f"Under LongRoPE, a packed sequence has at most {self.rope.long_after} tokens")
        heads = self.heads
        by_head = qkv.reshape(len(qkv), -1, heads.size)
        if self.reads_shared:
            keys, values = batch.shared[self.kv]
        else:
            keys = self._turned(self._normed(by_head[:, heads.count : heads.count + heads.kv_count], _KEY), batch)
            values = self._normed(by_head[:, -heads.kv_count :], _VALUE)
            if self.kv.is_shared:
                batch.shared[self.kv] = keys, values
        queries = self._turned(self._normed(by_head[:, : heads.count], _QUERY), batch)
        queries = self.rope.grown(queries, batch.positions)
        return packed_attention(queries, keys, values, batch.spans, heads, self.sinks, distance_bias)

    def _paged(self, qkv: Tensor, batch: PagedBatch) -> Tensor:
        self._require_rows(qkv, len(batch.given_ids))
        if not self.reads_shared:
            batch.claim(self.kv)
        norms = None
        if self.norm_weights is not None and self.norm_eps is not None:
            norms = HeadNorms(self.norm_weights, self.norm_eps, self.norms_values)
        return paged_attention(
            qkv,
            replace(batch.places, looks_ahead=self.sees_images_whole and batch.places.has_images),
            batch.cache[self.kv],
            batch.cache[self.rope],
            norms=norms,
            sinks=self.sinks,
            precision=self.precision,
        )

    def __call__(
        self,
        qkv: Operand,
        batch: Batch,
        *,
        distance_bias: Tensor | None = None,
        recorder: CommandRecorder | None = None,
    ) -> Tensor:
        """From a row for each token, with Q, K and V side by side, to [tokens, heads · head size].

        A row has no V where the keys are the values too, and only Q where the layer `shares` another's.
        `distance_bias` is [heads, 2 · tokens − 1], for a packed batch. It is added to the scores, by how far the key
        is after the query: its middle column is for a distance of 0.
        """
        if isinstance(batch, PackedBatch):
            return self._apply(qkv, recorder, lambda x: self._packed(x, batch, distance_bias))
        if not isinstance(batch, PagedBatch):
            raise ArgumentTypeError(f"batch must be an nn.PagedBatch or an nn.PackedBatch, got {batch!r:.60}")
        if distance_bias is not None or not self.heads.causal:
            raise UnsupportedError("Attention over a cache is causal, and takes no distance_bias")
        return self._apply(qkv, recorder, lambda x: self._paged(x, batch))

"""Llama 2 and 3: pre-norm layers of grouped-query attention with RoPE, and a gated MLP.

Modules have the checkpoint's names, and `weights["mlp"]` is the part of the checkpoint under one. A `norm=` is applied
to a product's input and a `residual=` is added to its output, both in the product's own dispatch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache
from gpuffn.models.config import DecoderConfig, common_fields, layer_count, layer_types, read_heads
from gpuffn.models.decoder import Decoder, embedding_and_head
from gpuffn.models.layers import Linear, RMSNorm, gated
from gpuffn.models.rope import Rope, RopeConfig, read_rope
from gpuffn.nn.module import Module
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings


@dataclass(frozen=True)
class LlamaConfig(DecoderConfig):
    """Beside hidden_size, hidden_act, rms_norm_eps and the other settings that every decoder has."""

    heads: tuple[Heads, ...]
    """For each layer: the numbers of query heads and of key and value heads, their size, and any window."""
    rope: RopeConfig


def llama_config(settings: Settings, window: bool = False) -> LlamaConfig:
    """With `window`, as in Mistral, a layer sees only the latest tokens unless its type is full attention."""
    settings = settings.with_defaults(max_position_embeddings=2048)
    settings.require("mlp_bias", False)
    types = layer_types(settings, default=["sliding_attention"] * layer_count(settings))
    heads = tuple(read_heads(settings, sliding=window and kind == "sliding_attention") for kind in types)
    return LlamaConfig(**common_fields(settings), heads=heads, rope=read_rope(settings, heads[0].size))


class Attention(Module):
    def __init__(self, config: DecoderConfig, weights: Loader, heads: Heads, rope: Rope) -> None:
        hidden, q, kv = config.hidden_size, heads.count * heads.size, heads.kv_count * heads.size
        self.qkv_proj = Linear.load(weights, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, label="qkv")
        self.attention = DotProductAttention(heads, rope)
        self.o_proj = Linear.load(weights, {"o_proj": hidden}, q, label="attention_output")

    def __call__(
        self,
        x: Tensor,
        batch: Batch,
        cache: Cache | None,
        *,
        norm: RMSNorm,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        # RoPE rotates Q and K, and K and V join those of the earlier tokens in the cache.
        h = self.attention(self.qkv_proj(x, norm=norm), batch, cache)
        return self.o_proj(h, scale=scale, residual=residual)


class MLP(Module):
    def __init__(self, config: DecoderConfig, weights: Loader) -> None:
        hidden, self.activation = config.hidden_size, config.hidden_act
        self.gate_proj = Linear.load(weights, {"gate_proj": None}, hidden, label="gate", bias=False)
        width = self.gate_proj.out_features  # whatever the checkpoint has
        self.up_proj = Linear.load(weights, {"up_proj": width}, hidden, label="up", bias=False)
        self.down_proj = Linear.load(weights, {"down_proj": hidden}, width, label="ffn_down")

    def __call__(self, x: Tensor, *, norm: RMSNorm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        h = gated(x, self.gate_proj, self.up_proj, norm=norm, activation=self.activation)  # act(gate(x)) · up(x)
        return self.down_proj(h, scale=scale, residual=residual)


class DecoderLayer(Module):
    def __init__(
        self, config: DecoderConfig, weights: Loader, self_attn: Attention, mlp: Callable[..., Tensor]
    ) -> None:
        self.input_layernorm = RMSNorm(config, weights["input_layernorm"])
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config, weights["post_attention_layernorm"])
        self.mlp = mlp

    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None) -> Tensor:
        x = self.self_attn(x, batch, cache, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x)


class Llama(Decoder):
    # Llama's relatives change these.
    layer_class, attention_class = DecoderLayer, Attention
    mlp_class: Callable[..., Callable[..., Tensor]] = MLP

    def __init__(self, config: LlamaConfig, weights: Loader) -> None:
        self.config, rope = config, Rope(config.rope, weights)
        self.layers: list[Any] = []
        for index, heads in enumerate(config.heads):
            layer = weights[f"layers.{index}"]
            self_attn = self.attention_class(config, layer["self_attn"], heads, rope)
            self.layers.append(self.layer_class(config, layer, self_attn, self.mlp_class(config, layer["mlp"])))
        self.embed_tokens, self.lm_head = embedding_and_head(config, weights)
        self.norm = RMSNorm(config, weights["norm"])

    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        """[tokens, hidden size]. For the tokens that need them, `logits(x)` is `lm_head(x, norm=self.norm)`."""
        x = self.embed_tokens(batch)
        for layer in self.layers:
            x = layer(x, batch, cache)
        return x

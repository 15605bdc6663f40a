"""Qwen2, which is Llama with biases on Q, K and V, and Qwen3, which drops them and norms each head's Q and K."""

from dataclasses import replace

from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention, QKNorm
from gpuffn.models.config import DecoderConfig, common_fields, layer_count, layer_types, read_experts, read_heads
from gpuffn.models.experts import mlp_or_experts
from gpuffn.models.llama import Attention, Llama, LlamaConfig
from gpuffn.models.rope import Rope, read_rope
from gpuffn.settings import Settings


def qwen2_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    settings.require("dual_chunk_attention_config")
    layers, windowed = layer_count(settings), settings.get("use_sliding_window") and settings.get("sliding_window")
    full = settings.integer("max_window_layers", 28, 0) if windowed else layers
    default = ["full_attention" if index < full else "sliding_attention" for index in range(layers)]
    heads = tuple(read_heads(settings, sliding=kind == "sliding_attention") for kind in layer_types(settings, default))
    return LlamaConfig(**common_fields(settings), heads=heads, rope=read_rope(settings, heads[0].size))


def qwen3_config(settings: Settings) -> LlamaConfig:
    return qwen2_config(settings.with_defaults(head_dim=128))


def qwen3_moe_config(settings: Settings) -> LlamaConfig:
    dense = qwen2_config(settings.with_defaults(num_key_value_heads=4).updated({"max_window_layers": 0}))
    experts = replace(read_experts(settings, 8), renormalize=bool(settings.get("norm_topk_prob")))
    return replace(dense, experts=experts)


class Qwen3Attention(Attention):
    def __init__(self, config: DecoderConfig, weights: Loader, heads: Heads, rope: Rope) -> None:
        super().__init__(config, weights, heads, rope)
        self.attention = DotProductAttention(heads, rope, norm=QKNorm(config, weights, heads.size))


class Qwen3(Llama):
    attention_class, mlp_class = Qwen3Attention, staticmethod(mlp_or_experts)

"""Qwen2, which is Llama with biases on Q, K and V, and Qwen3, which drops them and norms each head's Q and K."""

from gpuffn import nn
from gpuffn.io.family import Family
from gpuffn.io.shapes import Shapes
from gpuffn.models.config import FULL, SLIDING, DecoderConfig, decoder_config, layer_count, layer_types, read_heads
from gpuffn.models.decoder_gguf import DECODER, with_experts
from gpuffn.models.experts import ExpertsConfig, convert_experts, read_experts
from gpuffn.models.llama import Attention, Llama
from gpuffn.models.rope import read_rope
from gpuffn.settings import Settings


def qwen2_config(settings: Settings, shapes: Shapes, experts: ExpertsConfig | None = None) -> DecoderConfig:
    settings = settings.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    settings.require("dual_chunk_attention_config")
    layers = layer_count(settings)
    has_window = settings.get("use_sliding_window") and settings.get("sliding_window")
    full_layers = settings.integer("max_window_layers", 28, 0) if has_window else layers
    types = layer_types(settings, [FULL if index < full_layers else SLIDING for index in range(layers)])
    heads = [read_heads(settings, sliding=kind == SLIDING) for kind in types]
    return decoder_config(settings, shapes, heads, read_rope(settings, shapes, heads[0].size), experts=experts)


def qwen3_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    return qwen2_config(settings.with_defaults(head_dim=128), shapes)


def qwen3_moe_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    chosen = settings.integer("num_experts_per_tok", 8)
    experts = read_experts(shapes, chosen, renormalize=bool(settings.get("norm_topk_prob")))
    settings = settings.with_defaults(num_key_value_heads=4).updated({"max_window_layers": 0})
    return qwen2_config(settings, shapes, experts)


class Qwen3Attention(Attention):
    def make_attention(self, config: DecoderConfig, heads: nn.Heads, rope: nn.RoPE | None) -> nn.PagedAttention:
        return nn.PagedAttention(heads, rope, norm_eps=config.rms_norm_eps)


class Qwen3(Llama):
    attention_class = Qwen3Attention


FAMILIES = [
    Family("qwen2", qwen2_config, Llama, [DECODER.extended("qwen2")]),
    Family("qwen3", qwen3_config, Qwen3, [DECODER.extended("qwen3")]),
    Family("qwen3_moe", qwen3_moe_config, Qwen3, [with_experts(DECODER, "qwen3moe")], convert=convert_experts),
]

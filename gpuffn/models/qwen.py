"""Qwen2, which is Llama with biases on Q, K and V, and Qwen3, which drops them and norms each head's Q and K."""

from gpuffn.io.settings import Settings
from gpuffn.models.parts.attention import Attention, head_norms, layer_count, layer_types, qkv_projection, read_heads
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import MLP, Block, Norms, activation
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import read_rope, rope_settings


def qwen2(root: Loader, config: Settings, normed_heads: bool = False) -> Decoder:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    config.require("dual_chunk_attention_config")
    norms, layers = Norms(config), layer_count(config)
    rope = read_rope(root, rope_settings(config), read_heads(config).size)
    windowed = config.get("use_sliding_window") and config.get("sliding_window")
    full = config.integer("max_window_layers", 28, 0) if windowed else layers
    types = layer_types(config, ["full_attention" if index < full else "sliding_attention" for index in range(layers)])

    def block(layer: Loader, kind: str) -> Block:
        attention, heads = layer["self_attn"], read_heads(config, sliding=kind == "sliding_attention")
        qkv = qkv_projection(attention, norms(layer, "input_layernorm"), heads)
        mixer = Attention(attention, heads, rope, qkv, head_norms(attention, norms, heads) if normed_heads else None)
        return Block(mixer, MLP(layer["mlp"], norms(layer, "post_attention_layernorm"), activation(config)))

    return Decoder(root, config, norms, [block(root[f"layers.{index}"], kind) for index, kind in enumerate(types)])


def qwen3(root: Loader, config: Settings) -> Decoder:
    return qwen2(root, config.with_defaults(head_dim=128), normed_heads=True)

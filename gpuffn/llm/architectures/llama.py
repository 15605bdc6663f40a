"""Llama 2 and 3, and Mistral, which is Llama with a sliding window."""

from gpuffn.llm.checkpoints.settings import Settings
from gpuffn.llm.parts.attention import Attention, layer_count, qkv_projection, read_heads
from gpuffn.llm.parts.decoder import Decoder
from gpuffn.llm.parts.layers import MLP, Block, Norms, activation
from gpuffn.llm.parts.loader import Loader
from gpuffn.llm.parts.rope import read_rope, rope_settings


def llama(root: Loader, config: Settings, sliding: bool = False) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("mlp_bias", False)
    norms, heads = Norms(config), read_heads(config, sliding)
    rope = read_rope(root, rope_settings(config), heads.size)

    def block(layer: Loader) -> Block:
        qkv = qkv_projection(layer["self_attn"], norms(layer, "input_layernorm"), heads)
        mlp = MLP(layer["mlp"], norms(layer, "post_attention_layernorm"), activation(config))
        return Block(Attention(layer["self_attn"], heads, rope, qkv), mlp)

    return Decoder(root, config, norms, [block(root[f"layers.{index}"]) for index in range(layer_count(config))])


def mistral(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    config.require("layer_types")
    return llama(root, config, sliding=config.get("sliding_window") is not None)

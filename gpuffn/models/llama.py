"""Llama 2 and 3, and Mistral, which is Llama with a sliding window in all its layers or in some."""

from gpuffn.io.settings import Settings
from gpuffn.models.parts.attention import Attention, layer_count, layer_types, qkv_projection, read_heads
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import MLP, Block, Norms, activation
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import read_rope, rope_settings


def llama(root: Loader, config: Settings, window: bool = False) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("mlp_bias", False)
    norms, rope = Norms(config), read_rope(root, rope_settings(config), read_heads(config).size)
    types = layer_types(config, ["sliding_attention"] * layer_count(config))

    def block(layer: Loader, kind: str) -> Block:
        heads = read_heads(config, window and kind == "sliding_attention")
        qkv = qkv_projection(layer["self_attn"], norms(layer, "input_layernorm"), heads)
        mlp = MLP(layer["mlp"], norms(layer, "post_attention_layernorm"), activation(config))
        return Block(Attention(layer["self_attn"], heads, rope, qkv), mlp)

    return Decoder(root, config, norms, [block(root[f"layers.{index}"], kind) for index, kind in enumerate(types)])


def mistral(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return llama(root, config, window=config.get("sliding_window") is not None)


def ministral3(root: Loader, config: Settings) -> Decoder:
    return mistral(root, config.with_defaults(sliding_window=None, head_dim=128, rms_norm_eps=1e-5))

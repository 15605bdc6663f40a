"""Phi-3: Llama with Q, K and V in one matrix, gate and up in another, and LongRoPE."""

from gpuffn.io.settings import Settings
from gpuffn.models.parts.attention import Attention, layer_count, read_heads
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import MLP, Block, Norms, activation, projection
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import read_rope, rope_settings


def phi3(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
    norms, heads = Norms(config), read_heads(config, sliding=config.get("sliding_window") is not None)
    scaling = rope_settings(config)
    if scaling.get("short_factor"):  # its first configs call LongRoPE "su" or "yarn"
        scaling = scaling.updated({"rope_type": "longrope"})
    rope = read_rope(root, scaling, heads.size)

    def block(layer: Loader) -> Block:
        rows = {"qkv_proj": (heads.count + 2 * heads.kv_count) * heads.size}
        qkv = projection(layer["self_attn"], "qkv", rows, norms.hidden_size, norms(layer, "input_layernorm"))
        gate_up = layer["mlp"].stored("gate_up_proj.weight", None, norms.hidden_size)
        width = gate_up.shape[0] // 2
        halves = gate_up.rows(0, width), gate_up.rows(width, width)
        mlp = MLP(layer["mlp"], norms(layer, "post_attention_layernorm"), activation(config), halves)
        return Block(Attention(layer["self_attn"], heads, rope, qkv), mlp)

    return Decoder(root, config, norms, [block(root[f"layers.{index}"]) for index in range(layer_count(config))])

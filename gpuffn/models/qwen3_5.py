"""Qwen3.5, dense: three Gated DeltaNet layers to each layer of attention, whose output has a sigmoid gate."""

from gpuffn.io.settings import Settings
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.models.parts.attention import Attention, every, head_norms, layer_count, layer_types, read_heads
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.delta_net import GatedDeltaNet
from gpuffn.models.parts.layers import MLP, Block, Norms, Projection, activation
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import read_rope, rope_settings


def qwen3_5(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(
        head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25, max_position_embeddings=32768
    )
    for key, implemented in {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}.items():
        config.require(key, implemented)
    config.require("output_gate_type", "silu", "swish")
    norms, heads = Norms(config, from_one=True), read_heads(config)
    rope = read_rope(root, rope_settings(config), heads.size)  # for text, the sections of its multimodal RoPE agree
    period = config.integer("full_attention_interval", 4)
    types = layer_types(config, every(period, layer_count(config), "linear_attention"), "linear_attention")

    def gated_attention(attention: Loader, norm: Norm) -> Attention:
        # The rows of q_proj are each head's query followed by its gate.
        paired = attention.stored("q_proj.weight", 2 * heads.count * heads.size, norms.hidden_size)
        pieces = [paired.rows(first, heads.size) for first in range(0, paired.shape[0], heads.size)]
        kv = [attention.stored(f"{kind}_proj.weight", heads.kv_count * heads.size, norms.hidden_size) for kind in "kv"]
        qkv = Projection("qkv", attention.matrices(pieces[::2] + kv), norm)
        gate = Projection("attention_gate", attention.matrices(pieces[1::2]), norm, Epilogue(activation="sigmoid"))
        return Attention(attention, heads, rope, qkv, head_norms(attention, norms, heads), gate)

    def block(layer: Loader, kind: str) -> Block:
        norm, mlp = (
            norms(layer, "input_layernorm"),
            MLP(layer["mlp"], norms(layer, "post_attention_layernorm"), activation(config)),
        )
        if kind == "linear_attention":
            return Block(GatedDeltaNet(layer["linear_attn"], config, norm), mlp)
        return Block(gated_attention(layer["self_attn"], norm), mlp)

    return Decoder(root, config, norms, [block(root[f"layers.{index}"], kind) for index, kind in enumerate(types)])

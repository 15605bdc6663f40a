"""Gemma 3: five sliding layers to each global one, norms on Q and K, and a norm after each sublayer as well as before."""

from collections.abc import Mapping

from gpuffn.io.settings import Settings
from gpuffn.models.parts.attention import (
    Attention,
    every,
    head_norms,
    layer_count,
    layer_types,
    qkv_projection,
    read_heads,
)
from gpuffn.models.parts.decoder import Decoder
from gpuffn.models.parts.layers import MLP, Norms, Step, activation
from gpuffn.models.parts.loader import Loader
from gpuffn.models.parts.rope import Rope, read_rope, rope_settings
from gpuffn.runtime.tensor import Tensor

# A multimodal checkpoint's config leaves out whatever has its default value.
DEFAULTS = {"hidden_size": 2304, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS |= {"max_position_embeddings": 131072, "tie_word_embeddings": True}


def read_ropes(root: Loader, config: Settings, head_sizes: Mapping[str, int]) -> dict[str, Rope]:
    """One for each type of layer. Scaling is for the global layers alone."""
    thetas = {"full_attention": 1e6, "sliding_attention": 1e4}
    return {
        kind: read_rope(root, rope_settings(config, kind), size, thetas[kind], scaled=kind == "full_attention")
        for kind, size in head_sizes.items()
    }


class SandwichBlock:
    def __init__(self, layer: Loader, config: Settings, norms: Norms, attention: Attention) -> None:
        self.activation = activation(config, "hidden_activation", "gelu_pytorch_tanh")
        self._attention, self._after_attention = attention, norms(layer, "post_attention_layernorm")
        self._mlp = MLP(layer["mlp"], norms(layer, "pre_feedforward_layernorm"), self.activation)
        self._after_mlp = norms(layer, "post_feedforward_layernorm")

    def __call__(self, step: Step, x: Tensor, scale: float = 1.0) -> Tensor:
        x = step.normalize(self._attention(step, x), self._after_attention, residual=x)
        return step.normalize(self._mlp(step, x), self._after_mlp, residual=x, scale=scale)


def gemma3(root: Loader, config: Settings) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_hidden_layers=26, sliding_window=4096)
    config.require("attn_logit_softcapping")
    config.require("use_bidirectional_attention", False)
    norms, scale = Norms(config, from_one=True), config.real("query_pre_attn_scalar", 256) ** -0.5
    types = layer_types(config, every(config.integer("sliding_window_pattern", 6), layer_count(config)))
    ropes = read_ropes(root, config, dict.fromkeys(types, read_heads(config).size))

    def block(layer: Loader, kind: str) -> SandwichBlock:
        attention, heads = layer["self_attn"], read_heads(config, kind == "sliding_attention", scale)
        qkv = qkv_projection(attention, norms(layer, "input_layernorm"), heads)
        return SandwichBlock(
            layer, config, norms, Attention(attention, heads, ropes[kind], qkv, head_norms(attention, norms, heads))
        )

    blocks = [block(root[f"layers.{index}"], kind) for index, kind in enumerate(types)]
    return Decoder(root, config, norms, blocks, embedding_scale=norms.hidden_size**0.5)

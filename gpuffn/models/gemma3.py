"""Gemma 3: five sliding layers to each global one, norms on Q and K, and a norm after each sublayer as well as before."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache
from gpuffn.models.config import DecoderConfig, activation, common_fields, every, layer_count, layer_types, read_heads
from gpuffn.models.decoder import Decoder, embedding_and_head
from gpuffn.models.layers import RMSNorm
from gpuffn.models.llama import MLP, Attention
from gpuffn.models.qwen import Qwen3Attention
from gpuffn.models.rope import Rope, RopeConfig, read_rope, rope_settings
from gpuffn.nn.module import Module
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

# A multimodal checkpoint's config leaves out whatever has its default value.
DEFAULTS = {"hidden_size": 2304, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS |= {"max_position_embeddings": 131072, "tie_word_embeddings": True}
_THETAS = {"full_attention": 1e6, "sliding_attention": 1e4}


@dataclass(frozen=True)
class Gemma3Config(DecoderConfig):
    layer_types: tuple[str, ...]
    heads: tuple[Heads, ...]
    """For each layer."""
    ropes: Mapping[str, RopeConfig]
    """For each type of layer."""


def read_ropes(settings: Settings, types: Sequence[str], heads: Sequence[Heads]) -> dict[str, RopeConfig]:
    by_type = dict(zip(types, heads, strict=True))
    return {
        kind: read_rope(settings, each.size, rope_settings(settings, kind), _THETAS[kind])
        for kind, each in by_type.items()
    }


def load_ropes(config: Gemma3Config, weights: Loader) -> dict[str, Rope]:
    """Scaling is for the global layers alone."""
    return {kind: Rope(rope, weights, scaled=kind == "full_attention") for kind, rope in config.ropes.items()}


def gemma3_config(settings: Settings) -> Gemma3Config:
    settings = settings.with_defaults(**DEFAULTS, num_hidden_layers=26, sliding_window=4096)
    settings.require("attn_logit_softcapping")
    settings.require("use_bidirectional_attention", False, True)
    hidden_act = activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    common = common_fields(settings, hidden_act, norms_from_one=True)
    scale = settings.real("query_pre_attn_scalar", 256) ** -0.5
    types = layer_types(settings, every(settings.integer("sliding_window_pattern", 6), layer_count(settings)))
    heads = tuple(read_heads(settings, kind == "sliding_attention", scale) for kind in types)
    if settings.get(
        "use_bidirectional_attention"
    ):  # as in EmbeddingGemma, where a token is in the middle of its window
        heads = tuple(replace(each, causal=False, window=each.window and each.window // 2 + 1) for each in heads)
    return Gemma3Config(**common, layer_types=types, heads=heads, ropes=read_ropes(settings, types, heads))


class Gemma3Layer(Module):
    def __init__(self, config: DecoderConfig, weights: Loader, self_attn: Attention) -> None:
        self.input_layernorm = RMSNorm(config, weights["input_layernorm"])
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config, weights["post_attention_layernorm"])
        self.pre_feedforward_layernorm = RMSNorm(config, weights["pre_feedforward_layernorm"])
        self.mlp = MLP(config, weights["mlp"])
        self.post_feedforward_layernorm = RMSNorm(config, weights["post_feedforward_layernorm"])

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(x, norm=self.pre_feedforward_layernorm)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None, *, scale: float = 1.0) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch, cache, norm=self.input_layernorm), residual=x)
        return self.post_feedforward_layernorm(self.feed_forward(x), residual=x, scale=scale)


class Gemma3(Decoder):
    def __init__(self, config: Gemma3Config, weights: Loader) -> None:
        self.config, ropes = config, load_ropes(config, weights)
        self.layers: list[Gemma3Layer] = []
        for index, (kind, heads) in enumerate(zip(config.layer_types, config.heads, strict=True)):
            layer = weights[f"layers.{index}"]
            self_attn = Qwen3Attention(config, layer["self_attn"], heads, ropes[kind])
            self.layers.append(Gemma3Layer(config, layer, self_attn))
        self.embed_tokens, self.lm_head = embedding_and_head(config, weights)
        self.norm = RMSNorm(config, weights["norm"])

    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(batch, scale=self.config.hidden_size**0.5)
        for layer in self.layers:
            x = layer(x, batch, cache)
        return x

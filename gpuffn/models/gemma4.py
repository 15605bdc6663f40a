"""Gemma 4. To Gemma 3 it adds larger global heads, a norm on V, keys that double as values, late layers that read
earlier layers' caches, a small embedding for each layer, and experts beside the MLP."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuffn.errors import FileError
from gpuffn.io.loader import Loader
from gpuffn.kernels.kv_cache import Heads
from gpuffn.models.attention import DotProductAttention, QKNorm
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache, KVSpec
from gpuffn.models.config import ExpertsConfig, activation, common_fields, every, layer_count, layer_types, read_heads
from gpuffn.models.decoder import Decoder, embedding_and_head
from gpuffn.models.experts import Experts
from gpuffn.models.gemma3 import DEFAULTS, Gemma3Config, Gemma3Layer, load_ropes, read_ropes
from gpuffn.models.layers import Embedding, Linear, RMSNorm
from gpuffn.models.llama import Attention
from gpuffn.models.rope import Rope
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


@dataclass(frozen=True)
class Gemma4Config(Gemma3Config):
    hidden_size_per_layer_input: int
    """0 where there is no embedding for each layer."""
    attention_k_eq_v: bool
    """Global layers have no v_proj: their values are their keys."""
    first_kv_shared_layer: int
    """From this one on, a layer reads the cache of the last earlier layer of its type."""


def _layer_heads(settings: Settings, types: Sequence[str]) -> tuple[Heads, ...]:
    """Global layers' heads differ: new configs say so layer by layer, and old ones once."""
    if settings.get("per_layer_config") is None:
        changes = {"head_dim": settings.get("global_head_dim", 512)}
        if settings.get("attention_k_eq_v") and (kv_heads := settings.get("num_global_key_value_heads")):
            changes["num_key_value_heads"] = kv_heads
        by_layer = {str(index): changes for index, kind in enumerate(types) if kind == "full_attention"}
    else:
        stated = settings.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": dict(stated.section(key).values) for key in stated.values}
    for key in {key for changes in by_layer.values() for key in changes}:
        settings.updated({"per_layer_config": key}).require("per_layer_config", "head_dim", "num_key_value_heads")
    return tuple(
        read_heads(settings.updated(by_layer.get(str(index), {})), kind == "sliding_attention", scale=1.0)
        for index, kind in enumerate(types)
    )


def gemma4_config(settings: Settings) -> Gemma4Config:
    settings = settings.with_defaults(
        **DEFAULTS, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256
    )
    settings = settings.updated({"rope_parameters": settings.get("rope_parameters", _ROPES)})
    settings.require("use_bidirectional_attention", "vision")
    common = common_fields(settings, activation(settings, "hidden_activation", "gelu_pytorch_tanh"))
    types = layer_types(settings, [*every(6, layer_count(settings) - 1), "full_attention"])
    heads = _layer_heads(settings, types)
    first_shared = len(types) - settings.integer("num_kv_shared_layers", 0, 0)
    for index, kind in enumerate(types):
        if (first := types.index(kind)) >= first_shared or heads[first] != heads[index]:
            raise FileError(
                f"{settings.origin}: layer {index} has no earlier layer of its type, or other heads than that"
            )
    return Gemma4Config(
        **common,
        layer_types=types,
        heads=heads,
        ropes=read_ropes(settings, types, heads),
        hidden_size_per_layer_input=settings.integer("hidden_size_per_layer_input", 0, 0),
        attention_k_eq_v=bool(settings.get("attention_k_eq_v")),
        first_kv_shared_layer=first_shared,
        experts=ExpertsConfig(settings.integer("top_k_experts")) if settings.get("enable_moe_block") else None,
    )


def gemma4_unified_config(settings: Settings) -> Gemma4Config:
    """The 12B model, which has no embedding for each layer."""
    settings = settings.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4_config(settings.updated({"hidden_size_per_layer_input": 0}))


class Gemma4Attention(Attention):
    def __init__(self, config: Gemma4Config, weights: Loader, heads: Heads, rope: Rope, shared: KVSpec | None) -> None:
        hidden, q, kv = config.hidden_size, heads.count * heads.size, heads.kv_count * heads.size
        outputs = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        if shared:
            outputs = {"q_proj": q}
            weights.ignore("k_proj.weight", "v_proj.weight", "k_norm.weight")
        elif config.attention_k_eq_v and not heads.window:
            del outputs["v_proj"]
        self.qkv_proj = Linear.load(weights, outputs, hidden, label="qkv")
        norm = QKNorm(config, weights, heads.size, keys=not shared, values=True)
        self.attention = DotProductAttention(heads, rope, norm, shared)
        self.o_proj = Linear.load(weights, {"o_proj": hidden}, q, label="attention_output")


class Gemma4Layer(Gemma3Layer):
    def __init__(self, config: Gemma4Config, weights: Loader, self_attn: Attention) -> None:
        super().__init__(config, weights, self_attn)
        self.layer_scalar = float(weights.values("layer_scalar", 1)[0]) if weights.has("layer_scalar") else 1.0
        hidden, self.activation, label = config.hidden_size, config.hidden_act, "layer_input"
        if size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear.load(weights, {"per_layer_input_gate": size}, hidden, label, bias=False)
            self.per_layer_projection = Linear.load(weights, {"per_layer_projection": hidden}, size, label)
            self.post_per_layer_input_norm = RMSNorm(config, weights["post_per_layer_input_norm"])
        self.experts = Experts(config, weights["mlp"]) if config.experts else None
        if self.experts:
            self.router_norm = RMSNorm(config, weights["mlp.experts.router"], name="scale", scale=hidden**-0.5)
            self.pre_feedforward_layernorm_2 = RMSNorm(config, weights["pre_feedforward_layernorm_2"])
            self.post_feedforward_layernorm_1 = RMSNorm(config, weights["post_feedforward_layernorm_1"])
            self.post_feedforward_layernorm_2 = RMSNorm(config, weights["post_feedforward_layernorm_2"])

    def feed_forward(self, x: Tensor) -> Tensor:
        dense = super().feed_forward(x)
        if not self.experts:
            return dense
        sparse = self.experts(x, norm=self.pre_feedforward_layernorm_2, router_norm=self.router_norm)
        return self.post_feedforward_layernorm_2(sparse, residual=self.post_feedforward_layernorm_1(dense))

    def __call__(  # type: ignore[override]
        self, x: Tensor, batch: Batch, cache: Cache | None, *, per_layer_input: Tensor | None
    ) -> Tensor:
        if per_layer_input is None:
            return super().__call__(x, batch, cache, scale=self.layer_scalar)
        x = super().__call__(x, batch, cache)
        # A third sublayer, in which x gates this layer's own embedding of the token.
        h = self.per_layer_projection(
            self.per_layer_input_gate(x, activation=self.activation, multiplier=per_layer_input)
        )
        return self.post_per_layer_input_norm(h, residual=x, scale=self.layer_scalar)


class Gemma4(Decoder):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, weights: Loader) -> None:
        self.config, ropes, latest = config, load_ropes(config, weights), dict[str, KVSpec]()
        self.layers: list[Gemma4Layer] = []
        for index, (kind, heads) in enumerate(zip(config.layer_types, config.heads, strict=True)):
            layer, shared = weights[f"layers.{index}"], latest[kind] if index >= config.first_kv_shared_layer else None
            self_attn = Gemma4Attention(config, layer["self_attn"], heads, ropes[kind], shared)
            latest[kind] = self_attn.attention.kv
            self.layers.append(Gemma4Layer(config, layer, self_attn))
        self.embed_tokens, self.lm_head = embedding_and_head(config, weights)
        self.norm = RMSNorm(config, weights["norm"])
        if size := config.hidden_size_per_layer_input:
            width = len(self.layers) * size
            self.embed_tokens_per_layer = Embedding(weights.matrix("embed_tokens_per_layer", self.vocabulary, width))
            self.per_layer_model_projection = Linear.load(
                weights, {"per_layer_model_projection": width}, config.hidden_size, label="layer_input", bias=False
            )
            self.per_layer_projection_norm = RMSNorm(config, weights["per_layer_projection_norm"], size)

    def per_layer_inputs(self, x: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, size]: a projection of the token's embedding, mixed with each layer's own."""
        shape = len(x), len(self.layers), self.config.hidden_size_per_layer_input
        projected = self.per_layer_model_projection(x, scale=self.config.hidden_size**-0.5).reshape(shape)
        own = self.embed_tokens_per_layer(batch, scale=shape[-1] ** 0.5).reshape(shape)
        return self.per_layer_projection_norm(projected, residual=own, scale=0.5**0.5)

    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(batch, scale=self.config.hidden_size**0.5)
        inputs = self.per_layer_inputs(x, batch) if self.config.hidden_size_per_layer_input else None
        for index, layer in enumerate(self.layers):
            x = layer(x, batch, cache, per_layer_input=None if inputs is None else inputs[:, index])
        return x

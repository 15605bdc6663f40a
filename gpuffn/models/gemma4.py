"""Gemma 4. To Gemma 3 it adds larger global heads, a norm on V, keys that double as values, late layers that read
earlier layers' caches, a small embedding for each layer, and experts beside the MLP."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuffn import nn
from gpuffn.errors import FileError
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.models.config import FULL, SLIDING, full_every, layer_count, layer_types, read_heads
from gpuffn.models.decoder_gguf import has_token, with_experts
from gpuffn.models.experts import read_experts
from gpuffn.models.gemma3 import DEFAULTS, GEMMA_GGUF, GemmaConfig, GemmaLayer, gemma_config
from gpuffn.models.llama import Attention, Llama
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_ROUTER_NAMES = {
    r"\.router\.proj\.weight$": ".experts.router.weight",
    r"\.router\.scale$": ".router_norm.weight",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    hidden_size_per_layer_input: int
    """It is 0 where there is no embedding for each layer."""
    attention_k_eq_v: bool
    """Global layers have no v_proj: their values are their keys."""
    num_kv_shared_layers: int
    """So many of the last layers each read the cache of the last earlier layer of their type."""
    has_layer_scalar: tuple[bool, ...]

    @property
    def first_kv_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers


def _layer_heads(settings: Settings, types: Sequence[str]) -> list[nn.Heads]:
    """Global layers' heads differ: new configs say so layer by layer, and old ones once."""
    if settings.get("per_layer_config") is None:
        changes = {"head_dim": settings.get("global_head_dim", 512)}
        if settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads"):
            changes["num_key_value_heads"] = settings.get("num_global_key_value_heads")
        by_layer = {str(index): changes for index, kind in enumerate(types) if kind == FULL}
    else:
        stated = settings.section("per_layer_config")
        by_layer = {key.lstrip("0") or "0": dict(stated.section(key).values) for key in stated.values}
    for key in {key for changes in by_layer.values() for key in changes}:
        settings.updated({"per_layer_config": key}).require("per_layer_config", "head_dim", "num_key_value_heads")
    return [
        read_heads(settings.updated(by_layer.get(str(index), {})), sliding=kind == SLIDING, scale=1.0)
        for index, kind in enumerate(types)
    ]


def gemma4_config(settings: Settings, shapes: Shapes) -> Gemma4Config:
    settings = settings.with_defaults(
        **DEFAULTS, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256
    )
    settings = settings.updated({"rope_parameters": settings.get("rope_parameters", _ROPES)})
    settings.require("use_bidirectional_attention", "vision")
    types = layer_types(settings, full_every(6, layer_count(settings)))
    if not shapes.is_gguf:  # transformers makes the last layer a global one, whatever the config says.
        types = (*types[:-1], FULL)
    heads = _layer_heads(settings, types)
    shared_layers = settings.integer("num_kv_shared_layers", 0, 0)
    for index, kind in enumerate(types):
        first = types.index(kind)
        if first >= len(types) - shared_layers or heads[first] != heads[index]:
            raise FileError(
                f"{settings.origin}: layer {index} has no earlier layer of its type, or other heads than that"
            )
    experts = None
    if settings.get("enable_moe_block"):
        experts = read_experts(shapes, settings.integer("top_k_experts"), name="experts")
    return Gemma4Config(
        **vars(gemma_config(settings, shapes, types, heads, experts)),
        hidden_size_per_layer_input=settings.integer("hidden_size_per_layer_input", 0, 0),
        attention_k_eq_v=bool(settings.get("attention_k_eq_v")),
        num_kv_shared_layers=shared_layers,
        has_layer_scalar=tuple(shapes.has(f"layers.{index}.layer_scalar") for index in range(len(types))),
    )


def gemma4_unified_config(settings: Settings, shapes: Shapes) -> Gemma4Config:
    """The 12B model has no embedding for each layer."""
    settings = settings.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4_config(settings.updated({"hidden_size_per_layer_input": 0}), shapes)


class Gemma4Attention(Attention):
    def __init__(self, config: Gemma4Config, heads: nn.Heads, rope: nn.RoPE, shares: nn.PagedAttention | None) -> None:
        projections = self.projections(heads)
        if shares:
            del projections["k_proj"], projections["v_proj"]
        elif config.attention_k_eq_v and not heads.window:
            del projections["v_proj"]
        hidden = config.hidden_size
        self.qkv_proj = nn.JoinedLinear(hidden, projections, config.qkv_bias, label="qkv")
        self.attention = nn.PagedAttention(heads, rope, norm_eps=config.rms_norm_eps, norms_values=True, shares=shares)
        self.o_proj = nn.Linear(heads.count * heads.size, hidden, config.output_bias, label="attention_output")


class Gemma4Layer(GemmaLayer):
    def __init__(self, config: Gemma4Config, self_attn: Attention, index: int) -> None:
        super().__init__(config, self_attn, config.intermediate_sizes[index])
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        self.activation = config.hidden_act
        self.layer_scalar = nn.host_array([1.0]) if config.has_layer_scalar[index] else [1.0]
        if size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = nn.Linear(hidden, size, bias=False, label="layer_input")
            self.per_layer_projection = nn.Linear(size, hidden, bias=False, label="layer_input")
            self.post_per_layer_input_norm = nn.RMSNorm(hidden, eps)
        self.experts = config.experts and config.experts.build(hidden, config.hidden_act)
        if self.experts:
            self.router_norm = nn.RMSNorm(hidden, eps)
            self.pre_feedforward_layernorm_2 = nn.RMSNorm(hidden, eps)
            self.post_feedforward_layernorm_1 = nn.RMSNorm(hidden, eps)
            self.post_feedforward_layernorm_2 = nn.RMSNorm(hidden, eps)

    def feed_forward(self, x: Tensor) -> Tensor:
        dense = super().feed_forward(x)
        if not self.experts:
            return dense
        logits = self.experts.router(x, norm=self.router_norm, scale=x.shape[-1] ** -0.5)
        sparse = self.experts(x, norm=self.pre_feedforward_layernorm_2, router_logits=logits)
        return self.post_feedforward_layernorm_2(sparse, residual=self.post_feedforward_layernorm_1(dense))

    def __call__(self, x: Tensor, batch: nn.Batch, *, per_layer_input: Tensor | None) -> Tensor:  # type: ignore[override]
        scale = float(self.layer_scalar[0])
        if per_layer_input is None:
            return super().__call__(x, batch, scale=scale)
        x = super().__call__(x, batch)
        # In a third sublayer, x gates this layer's own embedding of the token.
        h = self.per_layer_input_gate(x, activation=self.activation, multiplier=per_layer_input)
        h = self.per_layer_projection(h)
        return self.post_per_layer_input_norm(h, residual=x, scale=scale)


class Gemma4(Llama):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        self.ignored = {
            f"layers.{index}.self_attn.{name}"
            for index in range(config.first_kv_shared_layer, config.num_hidden_layers)
            for name in ("k_proj", "v_proj", "k_norm")
        }
        if size := config.hidden_size_per_layer_input:
            width = config.num_hidden_layers * size
            self.embed_tokens_per_layer = nn.Embedding(config.vocab_size, width)
            self.per_layer_model_projection = nn.Linear(config.hidden_size, width, bias=False, label="layer_input")
            self.per_layer_projection_norm = nn.RMSNorm(size, config.rms_norm_eps)

    def make_layers(self) -> list[nn.Module]:
        config = self.config
        ropes = {kind: rope.build() for kind, rope in config.ropes.items()}
        latest: dict[str, nn.PagedAttention] = {}
        layers: list[nn.Module] = []
        for index, kind in enumerate(config.layer_types):
            shares = latest[kind] if index >= config.first_kv_shared_layer else None
            self_attn = Gemma4Attention(config, config.heads[index], ropes[kind], shares)
            latest[kind] = self_attn.attention
            layers.append(Gemma4Layer(config, self_attn, index))
        return layers

    def per_layer_inputs(self, x: Tensor, batch: nn.Batch) -> Tensor:
        """A projection of each token's embedding, mixed with each layer's own, as [tokens, layers, size]."""
        size = self.config.hidden_size_per_layer_input
        shape = len(x), len(self.layers), size
        projected = self.per_layer_model_projection(x, scale=self.config.hidden_size**-0.5).reshape(shape)
        own = self.embed_tokens_per_layer(batch, scale=size**0.5).reshape(shape)
        return self.per_layer_projection_norm(projected, residual=own, scale=0.5**0.5)

    def __call__(self, batch: nn.Batch) -> Tensor:
        x = self.embed_tokens(batch, scale=self.config.hidden_size**0.5)
        inputs = self.per_layer_inputs(x, batch) if self.config.hidden_size_per_layer_input else None
        for index, layer in enumerate(self.layers):
            x = layer(x, batch, per_layer_input=None if inputs is None else inputs[:, index])
        return x


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    return stacked_experts(renamed(tensors, _ROUTER_NAMES))


def _read_layers(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    types = settings["layer_types"]
    if isinstance(own.get("attention.head_count_kv"), list):
        kv_heads = own.items("attention.head_count_kv", int, len(types))
    else:
        kv_heads = [own.get("attention.head_count_kv")] * len(types)
    by_layer = {}
    for index, kind in enumerate(types):
        size = own.integer("attention.key_length_swa") if kind == SLIDING else own.integer("attention.key_length", 256)
        by_layer[str(index)] = {"head_dim": size, "num_key_value_heads": kv_heads[index]}
    with_own_cache = range(len(types) - own.integer("attention.shared_kv_layers", 0, 0))
    return {
        "per_layer_config": by_layer,
        "attention_k_eq_v": any(f"blk.{index}.attn_v.weight" not in tensors for index in with_own_cache),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
    }


def _write_layers(config: Gemma4Config) -> Keys:
    local = next((heads for heads in config.heads if heads.window), config.heads[0])
    return {
        "attention.key_length_swa": local.size,
        "attention.value_length_swa": local.size,
        "rope.dimension_count_swa": local.size,
        "attention.head_count_kv": [heads.kv_count for heads in config.heads],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "feed_forward_length": list(config.intermediate_sizes),
    }


_GGUF = with_experts(GEMMA_GGUF, "gemma4", name="experts").extended(
    "gemma4",
    keys={
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    },
    tensors={
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "blk.N.inp_gate": "layers.N.per_layer_input_gate",
        "blk.N.proj": "layers.N.per_layer_projection",
        "blk.N.post_norm": "layers.N.post_per_layer_input_norm",
        "blk.N.layer_scalar": "layers.N.layer_scalar",
        "blk.N.layer_output_scale.weight": "layers.N.layer_scalar",
        "blk.N.ffn_gate_inp.scale": "layers.N.router_norm.weight",
        "blk.N.pre_ffw_norm_2": "layers.N.pre_feedforward_layernorm_2",
        "blk.N.post_ffw_norm_1": "layers.N.post_feedforward_layernorm_1",
        "blk.N.post_ffw_norm_2": "layers.N.post_feedforward_layernorm_2",
    },
    rules=[Rule(_read_layers, _write_layers)],
    is_multimodal=has_token("<|image|>"),
)
FAMILIES = [
    Family("gemma4_text", gemma4_config, Gemma4, [_GGUF], convert=_convert),
    Family("gemma4_unified_text", gemma4_unified_config, Gemma4, [_GGUF], convert=_convert),
]

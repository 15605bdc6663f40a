"""Gemma 4. To Gemma 3 it adds larger global heads, a norm on V, keys that double as values, late layers that read
earlier layers' caches, a small embedding for each layer, and experts beside the MLP."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuffn import nn
from gpuffn.errors import FileError
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed, reordered
from gpuffn.io.vision import TowerFamily, as_matrix
from gpuffn.models.config import FULL, SLIDING, full_every, layer_count, layer_types, read_heads
from gpuffn.models.decoder_gguf import has_token, with_experts
from gpuffn.models.experts import read_experts
from gpuffn.models.gemma3 import DEFAULTS, GEMMA_GGUF, GemmaConfig, GemmaLayer, gemma_config
from gpuffn.models.llama import Attention, Llama
from gpuffn.models.vision import (
    BICUBIC,
    MAX_SIDE,
    PixelFormat,
    Tile,
    Tower,
    full_attention,
    mmproj_processor,
    read_pixel_format,
    squares,
)
from gpuffn.ops.elementwise import clip, gelu
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.rope import rope
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.settings import Settings

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_ROUTER_NAMES = {
    r"\.router\.proj\.weight$": ".experts.router.weight",
    r"\.router\.scale$": ".router_norm.weight",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "max_position_embeddings": 262144, "use_bidirectional_attention": "vision"}
_WHOLE_IMAGES_KEY = "gpuffn.sees_images_whole"


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    hidden_size_per_layer_input: int
    """It is 0 where there is no embedding for each layer."""
    attention_k_eq_v: bool
    """Global layers have no v_proj: their values are their keys."""
    num_kv_shared_layers: int
    """So many of the last layers each read the cache of the last earlier layer of their type."""
    has_layer_scalar: tuple[bool, ...]
    sees_images_whole: bool
    """In the sliding layers, an image's tokens also attend to the later ones of that image."""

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
        sees_images_whole=settings.get("use_bidirectional_attention") is not None,
    )


def gemma4_unified_config(settings: Settings, shapes: Shapes) -> Gemma4Config:
    """The 12B model has no embedding for each layer."""
    settings = settings.with_defaults(**_UNIFIED_DEFAULTS)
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
        self.attention = nn.PagedAttention(
            heads,
            rope,
            norm_eps=config.rms_norm_eps,
            norms_values=True,
            shares=shares,
            sees_images_whole=config.sees_images_whole and heads.window is not None,
        )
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
        x = batch.with_images(self.embed_tokens(batch, scale=self.config.hidden_size**0.5))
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


def _implies_whole_images(hidden_size_per_layer_input: int) -> bool:
    """llama.cpp has no key for it. Only E2B and E4B, which have an embedding for each layer, read images causally."""
    return not hidden_size_per_layer_input


def _read_image_attention(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    is_whole = own.get(_WHOLE_IMAGES_KEY, _implies_whole_images(settings["hidden_size_per_layer_input"]))
    return {"use_bidirectional_attention": "vision" if is_whole else None}


def _write_image_attention(config: Gemma4Config) -> Keys:
    is_implied = config.sees_images_whole == _implies_whole_images(config.hidden_size_per_layer_input)
    return {} if is_implied else {_WHOLE_IMAGES_KEY: config.sees_images_whole}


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
    rules=[Rule(_read_layers, _write_layers), Rule(_read_image_attention, _write_image_attention)],
    is_multimodal=has_token("<|image|>"),
)
FAMILIES = [
    Family("gemma4_text", gemma4_config, Gemma4, [_GGUF], convert=_convert),
    Family("gemma4_unified_text", gemma4_unified_config, Gemma4, [_GGUF], convert=_convert),
]


# What the two vision towers share

_IMAGE_TOKENS = 280  # This is the processor's default. An mmproj has no setting for it.
_POOLED_SIDE = 3


@dataclass(frozen=True, kw_only=True)
class PatchConfig:
    """How an image is cut into patches, and the sizes at the two ends of a tower."""

    patch_size: int
    token_size: int
    """A token stands for a square with this many pixels along a side."""
    max_tokens: int
    channels_first: bool
    """llama.cpp's converter orders a patch's weights by channel, and transformers by pixel."""
    positions: int
    hidden_size: int
    output_size: int
    rms_norm_eps: float
    pixel_format: PixelFormat


def _patch_config(settings: Settings, shapes: Shapes, pools: bool) -> PatchConfig:
    """With `pools`, a token is the mean of several patches. Otherwise those are one large patch."""
    defaults = {"patch_size": 16, "pooling_kernel_size": _POOLED_SIDE}
    vision = settings.section("vision_config").with_defaults(**defaults)
    processor = settings.section("image_processor").with_defaults(
        **defaults, do_normalize=False, image_mean=[0] * 3, image_std=[1] * 3
    )
    for key in defaults:
        processor.require(key, vision.integer(key))
    token_size = vision.integer("patch_size") * vision.integer("pooling_kernel_size")
    patch_size = vision.integer("patch_size") if pools else token_size
    max_tokens = processor.integer("max_soft_tokens", _IMAGE_TOKENS, maximum=MAX_SIDE)
    hidden, _ = shapes.of("patch_embedding.weight", None, 3 * patch_size**2)
    positions, _ = shapes.of("column_embedding.weight", None, hidden)
    if positions * patch_size < max_tokens * token_size:
        raise FileError(f"{settings.origin}: {positions} positions are too few for a row of {max_tokens} tokens")
    return PatchConfig(
        patch_size=patch_size,
        token_size=token_size,
        max_tokens=max_tokens,
        channels_first=shapes.is_gguf,
        positions=positions,
        hidden_size=hidden,
        output_size=shapes.of("projection.weight", None, hidden)[0],
        rms_norm_eps=vision.real("rms_norm_eps", 1e-6),
        pixel_format=read_pixel_format(processor, BICUBIC),
    )


def _unweighted_norm(x: Tensor, eps: float) -> Tensor:
    return rms_norm(x, np.ones(x.shape[-1], np.float32), eps)


class PatchTower(Tower):
    """It scales an image, larger or smaller, to one tile of about the same shape with as many tokens as it may have."""

    marker = "<|image|>"
    token = "<pad>"  # E2B and E4B look up its embedding for each layer.

    def __init__(self, config: PatchConfig, has_bias: bool) -> None:
        hidden = config.hidden_size
        self.config = config
        self.output_size = config.output_size
        self.pixel_format = config.pixel_format
        self.patch_embedding = nn.Linear(3 * config.patch_size**2, hidden, has_bias, label="vision_patches")
        self.column_embedding = nn.Embedding(config.positions, hidden)
        self.row_embedding = nn.Embedding(config.positions, hidden)
        self.projection = nn.Linear(hidden, config.output_size, bias=False, label="vision_projection")

    def _tile(self, rows: int, columns: int) -> Tile:
        return Tile(rows * self.config.token_size, columns * self.config.token_size, rows, columns)

    def layout(self, height: int, width: int) -> list[str | Tile]:
        side = self.config.token_size
        most = self.config.max_tokens
        # The order of these operations is the processor's, so that they round alike.
        factor = math.sqrt(most * side**2 / (height * width))
        rows = math.floor(factor * height / side)
        columns = math.floor(factor * width / side)
        if not rows:
            tile = self._tile(1, min(width // height, most))
        elif not columns:
            tile = self._tile(min(height // width, most), 1)
        else:
            tile = self._tile(rows, columns)
        return ["<|image>", tile, "<image|>"]

    def largest_tile(self, tokens: int) -> Tile:
        return self._tile(1, min(tokens, self.config.max_tokens))

    def patches(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row of values for each patch, and each one's column and row as [patches, 2]."""
        grid = squares(pixels, self.config.patch_size)
        if self.config.channels_first:
            grid = grid.transpose(0, 1, 4, 2, 3)
        rows, columns = np.indices(grid.shape[:2]).reshape(2, -1)
        return grid.reshape(len(rows), -1), tensor(np.stack([columns, rows], 1), device=pixels.device)

    def position_embeddings(self, places: Tensor) -> Tensor:
        return self.column_embedding(places[:, 0]) + self.row_embedding(places[:, 1])

    def projected(self, x: Tensor) -> Tensor:
        return self.projection(_unweighted_norm(x, self.config.rms_norm_eps))


def _with_split_positions(tensors: Tensors, axis: int) -> Tensors:
    """One tensor has the embeddings of the columns and then those of the rows, along `axis`."""
    stored = tensors.get("positions")
    if stored is None or len(stored.shape) != 3 or stored.shape[axis] != 2:
        return tensors
    count = stored.row_count // 2
    by_table = np.moveaxis(np.arange(stored.row_count).reshape(stored.shape[:2]), axis, 0)
    both = reordered(stored, by_table.ravel(), None)
    tables = {"column_embedding.weight": both.rows(0, count), "row_embedding.weight": both.rows(count, count)}
    return renamed(tensors, {"^positions$": None}) | tables


_SAFETENSORS_NAMES = {
    r"^model\.": "",
    r"^(audio_tower|embed_audio)\.": None,
    r"^embed_vision\.(multimodal_embedder\.)?embedding_projection": "projection",
}
_MMPROJ_NAMES = {
    r"^(mm\.)?a\.": None,
    r"^mm\.input_projection": "projection",
    r"^v\.": "",
    r"^patch_embd": "patch_embedding",
    r"^position_embd\.weight": "positions",
}


def _patches_from_mmproj(keys: Settings, tensors: Tensors, **vision: object) -> tuple[dict[str, Any], Tensors]:
    """`vision` has the settings that only one of the towers has."""
    sizes = {
        "patch_size": keys.integer("patch_size"),
        "pooling_kernel_size": keys.integer("projector.scale_factor", _POOLED_SIDE),
    }
    settings = {
        "vision_config": vision | sizes | {"rms_norm_eps": keys.real("attention.layer_norm_epsilon")},
        "image_processor": mmproj_processor(keys) | sizes | {"do_normalize": True},
    }
    tensors = as_matrix(renamed(tensors, _MMPROJ_NAMES), "patch_embedding.weight")
    return settings, _with_split_positions(tensors, axis=0)


# The tower of E2B, E4B, 26B and 31B, which is a transformer


@dataclass(frozen=True, kw_only=True)
class Gemma4TowerConfig:
    patches: PatchConfig
    num_hidden_layers: int
    intermediate_size: int
    heads: nn.Heads
    rope_theta: float
    use_clipped_linears: bool
    standardize: bool


def tower_config(settings: Settings, shapes: Shapes) -> Gemma4TowerConfig:
    text = settings.section("text_config")
    if text.get("hidden_size_per_layer_input") != 0:
        text.require("pad_token_id", 0)
    patches = _patch_config(settings, shapes, pools=True)
    vision = settings.section("vision_config").with_defaults(
        hidden_size=patches.hidden_size,
        num_hidden_layers=16,
        num_attention_heads=12,
        num_key_value_heads=12,
        head_dim=64,
    )
    vision.require("hidden_activation", "gelu_pytorch_tanh")
    vision.require("rope_scaling")
    rotation = vision.section("rope_parameters")
    rotation.require_known(("rope_type", "rope_theta"))
    rotation.require("rope_type", "axial", "default")  # Older configs call the same thing "default".
    heads = read_heads(vision, scale=1.0)
    if heads.size % 4:
        raise FileError(f"{vision.origin}: head_dim must be a multiple of 4, got {heads.size}")
    return Gemma4TowerConfig(
        patches=patches,
        num_hidden_layers=layer_count(vision),
        intermediate_size=shapes.of("layers.0.up_proj.linear.weight", None, None)[0],
        heads=heads,
        rope_theta=rotation.real("rope_theta", vision.real("rope_theta", 100.0)),
        use_clipped_linears=bool(vision.get("use_clipped_linears")),
        standardize=bool(vision.get("standardize")),
    )


class ClippedProjection(nn.Module):
    """A linear layer. With `clips`, its input and its output are kept within the ranges that it was trained in."""

    def __init__(self, in_features: int, out_features: int, clips: bool, label: str) -> None:
        self.linear = nn.Linear(in_features, out_features, bias=False, label=label)
        self.clips = clips
        if clips:
            self.input_min = nn.host_array([-math.inf])
            self.input_max = nn.host_array([math.inf])
            self.output_min = nn.host_array([-math.inf])
            self.output_max = nn.host_array([math.inf])

    def __call__(self, x: Tensor) -> Tensor:
        if not self.clips:
            return self.linear(x)
        x = clip(x, float(self.input_min[0]), float(self.input_max[0]))
        return clip(self.linear(x), float(self.output_min[0]), float(self.output_max[0]))


class Gemma4TowerLayer(nn.Module):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        hidden = config.patches.hidden_size
        eps = config.patches.rms_norm_eps
        heads = config.heads
        width = config.intermediate_size
        clips = config.use_clipped_linears
        self.config = config
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.q_proj = ClippedProjection(hidden, heads.count * heads.size, clips, "vision_qkv")
        self.k_proj = ClippedProjection(hidden, heads.kv_count * heads.size, clips, "vision_qkv")
        self.v_proj = ClippedProjection(hidden, heads.kv_count * heads.size, clips, "vision_qkv")
        self.q_norm = nn.RMSNorm(heads.size, eps)
        self.k_norm = nn.RMSNorm(heads.size, eps)
        self.o_proj = ClippedProjection(heads.count * heads.size, hidden, clips, "vision_attention_output")
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(hidden, eps)
        self.gate_proj = ClippedProjection(hidden, width, clips, "vision_ffn_up")
        self.up_proj = ClippedProjection(hidden, width, clips, "vision_ffn_up")
        self.down_proj = ClippedProjection(width, hidden, clips, "vision_ffn_down")
        self.post_feedforward_layernorm = nn.RMSNorm(hidden, eps)

    def _rotated(self, x: Tensor, places: Tensor) -> Tensor:
        """Half of each head turns by the patch's column, and half by its row. To `rope` those are two tokens."""
        halves = x.reshape(*x.shape[:2], 2, -1)
        return rope(halves, places, base=self.config.rope_theta).reshape(x.shape)

    def _attend(self, x: Tensor, places: Tensor) -> Tensor:
        heads = self.config.heads
        by_head = len(x), -1, heads.size
        queries = self._rotated(self.q_norm(self.q_proj(x).reshape(by_head)), places)
        keys = self._rotated(self.k_norm(self.k_proj(x).reshape(by_head)), places)
        values = _unweighted_norm(self.v_proj(x).reshape(by_head), self.config.patches.rms_norm_eps)
        return self.o_proj(full_attention(queries, keys, values, heads.scale))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gelu(self.gate_proj(x), approximate="tanh") * self.up_proj(x))

    def __call__(self, x: Tensor, places: Tensor) -> Tensor:
        x = self.post_attention_layernorm(self._attend(self.input_layernorm(x), places), residual=x)
        return self.post_feedforward_layernorm(self._feed_forward(self.pre_feedforward_layernorm(x)), residual=x)


class Gemma4Tower(PatchTower):
    def __init__(self, config: Gemma4TowerConfig) -> None:
        super().__init__(config.patches, has_bias=False)
        self.layers = [Gemma4TowerLayer(config) for _ in range(config.num_hidden_layers)]
        self.standardize = config.standardize
        if config.standardize:
            self.std_bias = nn.Parameter(np.zeros(config.patches.hidden_size))
            self.std_scale = nn.Parameter(np.ones(config.patches.hidden_size))

    def __call__(self, pixels: Tensor) -> Tensor:
        config = self.config
        patches, places = self.patches(pixels)
        x = self.patch_embedding(patches * 2 - 1, residual=self.position_embeddings(places))
        for layer in self.layers:
            x = layer(x, places)
        grid = x.reshape(len(pixels) // config.patch_size, -1, config.hidden_size)
        pooled = squares(grid, config.token_size // config.patch_size).mean((2, 3))
        x = pooled.reshape(-1, config.hidden_size) * config.hidden_size**0.5
        if self.standardize:
            x = (x - self.std_bias) * self.std_scale
        return self.projected(x)


def _tower_from_safetensors(tensors: Tensors) -> Tensors:
    names = {
        r"^vision_tower\.(encoder\.)?": "",
        r"^patch_embedder\.input_proj": "patch_embedding",
        r"^patch_embedder\.position_embedding_table": "positions",
        r"\.(self_attn|mlp)\.": ".",
    }
    tensors = _with_split_positions(renamed(tensors, _SAFETENSORS_NAMES | names), axis=0)
    # The limits of the clipped layers have no axis here, and one in an mmproj.
    return {name: replace(stored, shape=stored.shape or (1,)) for name, stored in tensors.items()}


def _tower_from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    keys.require("use_silu", False)
    heads = keys.integer("attention.head_count")
    names = {
        r"^v\.blk\.": "layers.",
        r"\.ln1\.": ".input_layernorm.",
        r"\.attn_post_norm\.": ".post_attention_layernorm.",
        r"\.ln2\.": ".pre_feedforward_layernorm.",
        r"\.ffn_post_norm\.": ".post_feedforward_layernorm.",
        r"\.attn_([qk]_norm)\.": r".\1.",
        r"\.attn_out\.": ".o_proj.",
        r"\.(?:attn|ffn)_(q|k|v|gate|up|down)\.": r".\1_proj.",
        r"_proj\.weight$": "_proj.linear.weight",
    }
    return _patches_from_mmproj(
        keys,
        renamed(tensors, names),
        num_hidden_layers=keys.integer("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=keys.integer("embedding_length") // heads,
        use_clipped_linears="v.blk.0.attn_q.input_min" in tensors,
        standardize="v.std_bias" in tensors,
    )


# The tower of 12B, which has no encoder


def unified_tower_config(settings: Settings, shapes: Shapes) -> PatchConfig:
    return _patch_config(settings, shapes, pools=False)


class Gemma4UnifiedTower(PatchTower):
    """Each token is a projection of its own pixels alone."""

    def __init__(self, config: PatchConfig) -> None:
        super().__init__(config, has_bias=True)
        self.patch_ln1 = nn.LayerNorm(3 * config.patch_size**2)
        self.patch_ln2 = nn.LayerNorm(config.hidden_size)
        self.pos_norm = nn.LayerNorm(config.hidden_size)

    def __call__(self, pixels: Tensor) -> Tensor:
        patches, places = self.patches(pixels)
        x = self.patch_ln2(self.patch_embedding(patches, norm=self.patch_ln1))
        return self.projected(self.pos_norm(x + self.position_embeddings(places)))


def _unified_tower_from_safetensors(tensors: Tensors) -> Tensors:
    names = {
        r"^(vision_embedder|embed_vision)\.": "",
        r"^patch_dense": "patch_embedding",
        r"^pos_embedding": "positions",
    }
    return _with_split_positions(renamed(tensors, _SAFETENSORS_NAMES | names), axis=1)


def _unified_tower_from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    names = {r"^v\.patch_norm\.([12])\.": r"patch_ln\1.", r"^v\.patch_norm\.3\.": "pos_norm."}
    return _patches_from_mmproj(keys, renamed(tensors, names))


TOWERS = [
    TowerFamily(
        model_types=("gemma4",),
        text_types=("gemma4_text",),
        projector="gemma4v",
        read_config=tower_config,
        tower=Gemma4Tower,
        from_safetensors=_tower_from_safetensors,
        from_mmproj=_tower_from_mmproj,
    ),
    TowerFamily(
        model_types=("gemma4_unified",),
        text_types=("gemma4_unified_text", "gemma4_text"),  # Its GGUF has the architecture of the others.
        projector="gemma4uv",
        read_config=unified_tower_config,
        tower=Gemma4UnifiedTower,
        from_safetensors=_unified_tower_from_safetensors,
        from_mmproj=_unified_tower_from_mmproj,
    ),
]

"""Qwen3.5: three Gated DeltaNet layers to each layer of attention, whose output has a sigmoid gate."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, FileError
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import MAX_LAYERS, Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.io.vision import TowerFamily, as_matrix
from gpuffn.models.config import (
    FULL,
    GELUS,
    DecoderConfig,
    decoder_config,
    full_every,
    layer_count,
    layer_types,
    plain_heads,
    read_heads,
)
from gpuffn.models.decoder_gguf import DECODER, has_token, with_experts
from gpuffn.models.experts import ExpertsConfig, read_experts
from gpuffn.models.llama import Llama
from gpuffn.models.rope import read_rope, rope_settings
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
from gpuffn.ops.interpolation import interpolate
from gpuffn.ops.rope import rope as apply_rope
from gpuffn.ops.shapes import concat
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.settings import Settings

_LINEAR = "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(DecoderConfig):
    layer_types: tuple[str, ...]
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    linear_tiled_heads: bool = field(compare=False)
    """Value heads use the key heads 0, 1, 0, 1 and not 0, 0, 1, 1."""
    shared_expert_intermediate_size: int | None

    @property
    def full_attention_interval(self) -> int:
        return self.layer_types.index(FULL) + 1


def qwen3_5_config(settings: Settings, shapes: Shapes, experts: ExpertsConfig | None = None) -> Qwen35Config:
    settings = settings.with_defaults(
        head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25, max_position_embeddings=32768
    )
    settings.require("hidden_act", "silu")
    settings.require("attention_bias", False)
    settings.require("attn_output_gate", True)
    settings.require("output_gate_type", "silu", "swish")
    period = settings.integer("full_attention_interval", 4)
    types = layer_types(settings, full_every(period, layer_count(settings), _LINEAR), _LINEAR)
    heads = read_heads(settings)
    for index, kind in enumerate(types):
        if kind == FULL:  # Such a layer lists the rows of each head, so their number must be right first.
            shapes.of(f"layers.{index}.self_attn.q_proj.weight", 2 * heads.count * heads.size, None)
    rope = read_rope(settings, shapes, heads.size, default_sections=(11, 11, 10))
    shared_width = shapes.of("layers.0.mlp.shared_expert.down_proj.weight", None, None)[1] if experts else None
    return Qwen35Config(
        **vars(decoder_config(settings, shapes, [heads] * len(types), rope, experts=experts)),
        layer_types=types,
        linear_num_key_heads=settings.integer("linear_num_key_heads", 16),
        linear_num_value_heads=settings.integer("linear_num_value_heads", 32),
        linear_key_head_dim=settings.integer("linear_key_head_dim", 128, maximum=256),
        linear_value_head_dim=settings.integer("linear_value_head_dim", 128, maximum=256),
        linear_conv_kernel_dim=settings.integer("linear_conv_kernel_dim", 4, 2, 16),
        linear_tiled_heads=shapes.is_reordered,
        shared_expert_intermediate_size=shared_width,
    )


def qwen3_5_moe_config(settings: Settings, shapes: Shapes) -> Qwen35Config:
    experts = read_experts(shapes, settings.integer("num_experts_per_tok", 8))
    return qwen3_5_config(settings.with_defaults(num_key_value_heads=2), shapes, experts)


class GatedAttention(nn.Module):
    def __init__(self, config: Qwen35Config, rope: nn.RoPE | None) -> None:
        hidden = config.hidden_size
        heads = config.full_heads
        width = heads.count * heads.size
        kv_width = heads.kv_count * heads.size
        # The rows of q_proj are each head's query followed by its gate.
        pieces = [nn.Rows("q_proj", 2 * width, first, heads.size) for first in range(0, 2 * width, heads.size)]
        keys_and_values = [nn.Rows(name, kv_width, 0, kv_width) for name in ("k_proj", "v_proj")]
        self.qkv_proj = nn.JoinedLinear(hidden, pieces[::2] + keys_and_values, bias=False, label="qkv")
        self.gate_proj = nn.JoinedLinear(hidden, pieces[1::2], bias=False, label="attention_gate")
        self.attention = nn.PagedAttention(heads, rope, norm_eps=config.rms_norm_eps)
        self.o_proj = nn.Linear(width, hidden, bias=False, label="attention_output")

    def __call__(self, x: Tensor, batch: nn.Batch, *, norm: nn.RMSNorm, residual: Tensor) -> Tensor:
        attended = self.attention(self.qkv_proj(x, norm=norm), batch)
        gated = self.gate_proj(x, norm=norm, activation="sigmoid", multiplier=attended)
        return self.o_proj(gated, residual=residual)


class GatedDeltaNet(nn.Module):
    def __init__(self, config: Qwen35Config) -> None:
        hidden = config.hidden_size
        heads = config.linear_num_value_heads
        size = config.linear_value_head_dim
        self.delta_rule = nn.DeltaRule(
            key_heads=config.linear_num_key_heads,
            value_heads=heads,
            key_size=config.linear_key_head_dim,
            value_size=size,
            taps=config.linear_conv_kernel_dim,
            tiled_heads=config.linear_tiled_heads,
        )
        projections = {"in_proj_qkv": self.delta_rule.channels, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj = nn.JoinedLinear(hidden, projections, bias=False, label="delta_inputs")
        self.norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.in_proj_z = nn.Linear(hidden, heads * size, bias=False, label="delta_gate")
        self.out_proj = nn.Linear(heads * size, hidden, bias=False, label="delta_output")

    def __call__(self, x: Tensor, batch: nn.Batch, *, norm: nn.RMSNorm, residual: Tensor) -> Tensor:
        attended = self.norm(self.delta_rule(self.in_proj(x, norm=norm), batch)).reshape(len(x), -1)
        gated = self.in_proj_z(x, norm=norm, activation="silu", multiplier=attended)
        return self.out_proj(gated, residual=residual)


class ExpertsWithShared(nn.Module):
    """Beside the chosen experts is one that every token uses, under a gate of its own."""

    def __init__(self, config: Qwen35Config) -> None:
        assert config.experts and config.shared_expert_intermediate_size
        hidden = config.hidden_size
        self.experts = config.experts.build(hidden, config.hidden_act)
        self.shared_expert = nn.FFN(hidden, config.shared_expert_intermediate_size, config.hidden_act)
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False, label="router", exact=True)

    def __call__(self, x: Tensor, *, norm: nn.RMSNorm, residual: Tensor) -> Tensor:
        shared = self.shared_expert(x, norm=norm)
        weight = self.shared_expert_gate(x, norm=norm, activation="sigmoid")
        return self.experts(x, norm=norm, residual=residual, shared=(shared, weight))


class Qwen35Layer(nn.Module):
    def __init__(self, config: Qwen35Config, index: int, rope: nn.RoPE | None) -> None:
        hidden = config.hidden_size
        width = config.intermediate_sizes[index]
        self.is_linear = config.layer_types[index] == _LINEAR
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(config)
        else:
            self.self_attn = GatedAttention(config, rope)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = nn.FFN(hidden, width, config.hidden_act) if width else ExpertsWithShared(config)

    def __call__(self, x: Tensor, batch: nn.Batch) -> Tensor:
        attention = self.linear_attn if self.is_linear else self.self_attn
        x = attention(x, batch, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x)


class Qwen35(Llama):
    config: Qwen35Config

    def make_layer(self, index: int, rope: nn.RoPE | None) -> nn.Module:
        return Qwen35Layer(self.config, index, rope)


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    """The model holds these tensors as a GGUF does."""
    converted = {}
    for name, stored in stacked_experts(tensors).items():
        if name.endswith(".A_log"):
            converted[name.removesuffix("_log")] = stored.mapped(lambda logs: -np.exp(logs))
        elif name.endswith(".conv1d.weight") and stored.shape[1:2] == (1,):
            converted[name] = replace(stored, shape=(stored.shape[0], *stored.shape[2:]))
        elif name.endswith("norm.weight") and ".linear_attn." not in name:  # These multiply by 1 + weight.
            converted[name] = stored.mapped(lambda values: values + 1)
        else:
            converted[name] = stored
    return converted


def _tiled(count: int, head_size: int, config: Qwen35Config) -> Array:
    """The order in which the value heads, which are the last of `count` rows, use the key heads 0, 1, 0, 1."""
    first = count - config.linear_num_value_heads * head_size
    by_key_head = np.arange(first, count).reshape(config.linear_num_key_heads, -1, head_size)
    return np.concatenate([np.arange(first), by_key_head.transpose(1, 0, 2).ravel()])


def _orders(name: str, shape: tuple[int, ...], config: Qwen35Config) -> tuple[Array | None, Array | None]:
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if part in ("in_proj_a", "in_proj_b", "A", "dt_bias"):
        return _tiled(shape[0], 1, config), None
    if part in ("in_proj_qkv", "in_proj_z", "conv1d"):
        return _tiled(shape[0], config.linear_value_head_dim, config), None
    if part == "out_proj":
        return None, _tiled(shape[1], config.linear_value_head_dim, config)
    return None, None


def _read_heads(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    values = {"linear_value_head_dim": own.integer("ssm.inner_size") // own.integer("ssm.time_step_rank")}
    if isinstance(own.get("attention.head_count_kv"), list):  # Ollama lists them, with 0 for the recurrent layers.
        values["num_key_value_heads"] = max(own.items("attention.head_count_kv", int), default=0)
    return values


def _write_heads(config: Qwen35Config) -> Keys:
    return {"ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim}


def _read_sections(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    sections = own.get("rope.dimension_sections", own.get("rope.mrope_section"))
    return {"rope_parameters": settings["rope_parameters"] | {"mrope_section": sections}}


def _write_sections(config: Qwen35Config) -> Keys:
    assert config.rope.sections
    return {"rope.dimension_sections": [*config.rope.sections, 0]}


_GGUF = DECODER.extended(
    "qwen35",
    keys={
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    tensors={
        "blk.N.post_attention_norm": "layers.N.post_attention_layernorm",
        "blk.N.attn_qkv": "layers.N.linear_attn.in_proj_qkv",
        "blk.N.attn_gate": "layers.N.linear_attn.in_proj_z",
        "blk.N.ssm_alpha": "layers.N.linear_attn.in_proj_a",
        "blk.N.ssm_beta": "layers.N.linear_attn.in_proj_b",
        "blk.N.ssm_conv1d": "layers.N.linear_attn.conv1d",
        "blk.N.ssm_norm": "layers.N.linear_attn.norm",
        "blk.N.ssm_out": "layers.N.linear_attn.out_proj",
        "blk.N.ssm_a": "layers.N.linear_attn.A",
        "blk.N.ssm_dt": "layers.N.linear_attn.dt_bias",
        "blk.N.ssm_dt.bias": "layers.N.linear_attn.dt_bias",
        "blk.N.ffn_gate_inp_shexp": "layers.N.mlp.shared_expert_gate",
        "blk.N.ffn_gate_shexp": "layers.N.mlp.shared_expert.gate_proj",
        "blk.N.ffn_up_shexp": "layers.N.mlp.shared_expert.up_proj",
        "blk.N.ffn_down_shexp": "layers.N.mlp.shared_expert.down_proj",
    },
    rules=[Rule(_read_heads, _write_heads), Rule(_read_sections, _write_sections)],
    orders=_orders,
    is_multimodal=has_token("<|image_pad|>"),
)
FAMILIES = [
    Family("qwen3_5_text", qwen3_5_config, Qwen35, [_GGUF], convert=_convert),
    Family("qwen3_5_moe_text", qwen3_5_moe_config, Qwen35, [with_experts(_GGUF, "qwen35moe")], convert=_convert),
]


# The vision tower

_MAX_ASPECT_RATIO = 200
_PATCHES_AT_ONCE = 2048
_PATCH_WEIGHT = "patch_embedding.weight"
_NORM_EPS = 1e-6  # No setting changes it.
_TOWER_NAMES = {
    r"^(model\.)?mtp\.": None,
    r"^(model\.)?visual\.": "",
    r"^patch_embed\.proj": "patch_embedding",
    r"\.(attn|mlp)\.": ".",
    r"linear_fc": "fc",
}
_MMPROJ_NAMES = {
    r"^v\.patch_embd": "patch_embedding",
    r"^v\.position_embd": "pos_embed",
    r"^v\.post_ln": "merger.norm",
    r"^mm\.0\.": "merger.fc1.",
    r"^mm\.2\.": "merger.fc2.",
    r"^v\.blk\.": "blocks.",
    r"\.ln([12])\.": r".norm\1.",
    r"\.attn_qkv\.": ".qkv.",
    r"\.attn_out\.": ".proj.",
    r"\.ffn_up\.": ".fc1.",
    r"\.ffn_down\.": ".fc2.",
}


@dataclass(frozen=True, kw_only=True)
class Qwen35TowerConfig:
    hidden_size: int
    intermediate_size: int
    depth: int
    num_heads: int
    hidden_act: str
    rope_theta: float
    patch_size: int
    spatial_merge_size: int
    """A token stands for a square with this many patches along a side."""
    table_side: int
    """The learned positions are a square with this many along a side."""
    output_size: int
    min_pixels: int
    max_pixels: int
    pixel_format: PixelFormat


def _read_processor(settings: Settings) -> Settings:
    """Fill in the defaults of Qwen2-VL's processor, which it uses. The older names of its limits outrank `size`."""
    processor = settings.section("image_processor").with_defaults(
        image_mean=[0.48145466, 0.4578275, 0.40821073], image_std=[0.26862954, 0.26130258, 0.27577711]
    )
    size = processor.section("size")
    limits = {
        "min_pixels": processor.get("min_pixels", size.get("shortest_edge", 56 * 56)),
        "max_pixels": processor.get("max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
    }
    return processor.updated(limits)


def tower_config(settings: Settings, shapes: Shapes) -> Qwen35TowerConfig:
    rope_settings(settings.section("text_config")).require("mrope_interleaved", True)
    vision = settings.section("vision_config")
    vision.require("deepstack_visual_indexes", [])
    vision.require("hidden_act", *GELUS)
    rope = vision.section("rope_parameters")
    rope.require_known(("rope_type", "rope_theta"))
    rope.require("rope_type", "axial", "default")
    patch_size = vision.integer("patch_size", 16, maximum=MAX_SIDE)
    merge_size = vision.integer("spatial_merge_size", 2, maximum=MAX_SIDE // patch_size)
    processor = _read_processor(settings)
    processor.require("patch_size", patch_size)
    processor.require("merge_size", merge_size)
    positions, hidden = shapes.of("pos_embed.weight", None, None)
    table_side = math.isqrt(positions)
    if table_side**2 != positions:
        raise FileError(f"{settings.origin}: the tower's {positions} positions must make a square")
    heads = vision.integer("num_heads", 16)
    if hidden % (4 * heads):
        raise FileError(
            f"{settings.origin}: the tower's {heads} heads must each have a multiple of 4 of {hidden} values"
        )
    max_pixels = processor.integer("max_pixels", maximum=MAX_SIDE**2)
    return Qwen35TowerConfig(
        hidden_size=hidden,
        intermediate_size=shapes.of("blocks.0.fc1.weight", None, hidden)[0],
        depth=vision.integer("depth", 27, maximum=MAX_LAYERS),
        num_heads=heads,
        hidden_act=GELUS[vision.get("hidden_act", "gelu_pytorch_tanh")],
        rope_theta=rope.real("rope_theta", vision.real("rope_theta", 1e4)),
        patch_size=patch_size,
        spatial_merge_size=merge_size,
        table_side=table_side,
        output_size=shapes.of("merger.fc2.weight", None, None)[0],
        min_pixels=processor.integer("min_pixels", maximum=max_pixels),
        max_pixels=max_pixels,
        pixel_format=read_pixel_format(processor, BICUBIC),
    )


class TowerBlock(nn.Module):
    def __init__(self, config: Qwen35TowerConfig) -> None:
        hidden = config.hidden_size
        self.config = config
        self.head_size = plain_heads(hidden, config.num_heads).size
        self.norm1 = nn.LayerNorm(hidden, _NORM_EPS)
        self.q_proj, self.k_proj, self.v_proj = (
            nn.JoinedLinear(hidden, [nn.Rows("qkv", 3 * hidden, part * hidden, hidden)], label="vision_qkv")
            for part in range(3)
        )
        self.proj = nn.Linear(hidden, hidden, label="vision_attention_output")
        self.norm2 = nn.LayerNorm(hidden, _NORM_EPS)
        self.fc1 = nn.Linear(hidden, config.intermediate_size, label="vision_ffn_up")
        self.fc2 = nn.Linear(config.intermediate_size, hidden, label="vision_ffn_down")

    def _turned(self, x: Tensor, places: Tensor) -> Tensor:
        """RoPE turns a head's first and third quarters by the patch's row, and the other two by its column.

        The quarters that turn together are put side by side. They stay so, since queries and keys have the same order.
        """
        patches = len(x)
        x = x.reshape(patches, -1, 2, 2, self.head_size // 4).transpose(0, 1, 3, 2, 4)
        x = x.reshape(patches, -1, 2, self.head_size // 2)
        return apply_rope(x, places, base=self.config.rope_theta).reshape(patches, -1, self.head_size)

    def _updated(self, x: Tensor, places: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = self._turned(self.q_proj(x, norm=self.norm1), places)
        x = self.proj(full_attention(queries, keys, values), residual=x)
        return self.fc2(self.fc1(x, norm=self.norm2, activation=self.config.hidden_act), residual=x)

    def __call__(self, parts: list[Tensor], places: Sequence[Tensor]) -> None:
        """Replace each part of the patches in turn, so that only the keys and the values are ever held for them all."""
        keys = concat(
            [self._turned(self.k_proj(x, norm=self.norm1), own) for x, own in zip(parts, places, strict=True)]
        )
        values = concat([self.v_proj(x, norm=self.norm1) for x in parts]).reshape(keys.shape)
        for index, own in enumerate(places):
            parts[index] = self._updated(parts[index], own, keys, values)


class Merger(nn.Module):
    def __init__(self, config: Qwen35TowerConfig) -> None:
        self.side = config.spatial_merge_size
        width = config.hidden_size * self.side**2
        self.norm = nn.LayerNorm(config.hidden_size, _NORM_EPS)
        self.fc1 = nn.Linear(width, width, label="vision_merge")
        self.fc2 = nn.Linear(width, config.output_size, label="vision_projection")

    def __call__(self, x: Tensor) -> Tensor:
        """From [rows of patches, columns of patches, hidden size] to [tokens, output size]."""
        x = self.norm(x)
        x = squares(x, self.side).reshape(-1, self.fc1.in_features)
        x = self.fc1(x, activation="gelu_erf")
        return self.fc2(x)


def _in_parts(x: Tensor) -> list[Tensor]:
    return [x[first : first + _PATCHES_AT_ONCE] for first in range(0, len(x), _PATCHES_AT_ONCE)]


class Qwen35Tower(Tower):
    """It sees an image whole, at about its own size and shape."""

    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    token = "<|image_pad|>"

    def __init__(self, config: Qwen35TowerConfig) -> None:
        self.config = config
        self.output_size = config.output_size
        self.pixel_format = config.pixel_format
        self.token_side = config.patch_size * config.spatial_merge_size
        self.patch_embedding = nn.Linear(3 * config.patch_size**2, config.hidden_size, label="vision_patches")
        self.pos_embed = nn.Embedding(config.table_side**2, config.hidden_size)
        self.blocks = [TowerBlock(config) for _ in range(config.depth)]
        self.merger = Merger(config)

    def _tile(self, rows: int, columns: int) -> Tile:
        return Tile(rows * self.token_side, columns * self.token_side, rows, columns)

    def _fitted(self, height: int, width: int) -> Tile:
        """Round an image to whole tokens, within the limits on its pixels. The arithmetic is in the processor's order."""
        config = self.config
        side = self.token_side
        sizes = height, width
        tile = self._tile(*(round(size / side) for size in sizes))
        if tile.height * tile.width > config.max_pixels:
            shrinkage = math.sqrt(height * width / config.max_pixels)
            return self._tile(*(max(1, math.floor(size / shrinkage / side)) for size in sizes))
        if tile.height * tile.width < config.min_pixels:
            growth = math.sqrt(config.min_pixels / (height * width))
            return self._tile(*(math.ceil(size * growth / side) for size in sizes))
        return tile

    def layout(self, height: int, width: int) -> list[str | Tile]:
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise ArgumentError(
                f"For this model, an image's longer side must be at most {_MAX_ASPECT_RATIO} times its shorter one, "
                f"got {width} × {height} pixels"
            )
        return ["<|vision_start|>", self._fitted(height, width), "<|vision_end|>"]

    def largest_tile(self, tokens: int) -> Tile:
        tokens = max(1, min(tokens, self.config.max_pixels // self.token_side**2))
        rows = math.isqrt(tokens)
        return self._tile(rows, math.ceil(tokens / rows))

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the learned square over the patches."""
        side = self.config.table_side
        table = self.pos_embed(list(range(side**2))).transpose(1, 0).reshape(1, -1, side, side)
        stretched = interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return stretched.reshape(-1, rows * columns).transpose(1, 0)

    def _embedded(self, pixels: Tensor, rows: int, columns: int) -> list[Tensor]:
        patches = squares(pixels, self.config.patch_size).transpose(0, 1, 4, 2, 3).reshape(rows * columns, -1)
        pairs = zip(_in_parts(patches), _in_parts(self._positions(rows, columns)), strict=True)
        return [self.patch_embedding(part) + positions for part, positions in pairs]

    def __call__(self, pixels: Tensor) -> Tensor:
        rows, columns = (size // self.config.patch_size for size in pixels.shape[:2])
        parts = self._embedded(pixels, rows, columns)
        places = _in_parts(tensor(np.indices((rows, columns), np.int32).reshape(2, -1).T, device=pixels.device))
        for block in self.blocks:
            block(parts, places)
        return self.merger(concat(parts).reshape(rows, columns, -1))


def _tower_from_safetensors(tensors: Tensors) -> Tensors:
    """The convolution spans frames of a video, and an image is the same in each, so their weights are added up."""
    tensors = renamed(tensors, _TOWER_NAMES)
    stored = tensors.get(_PATCH_WEIGHT)
    if stored is None or len(stored.shape) != 5:  # The loader refuses it by its name or its shape.
        return tensors
    hidden, channels, frames, height, width = stored.shape
    matrix = as_matrix(tensors, _PATCH_WEIGHT)[_PATCH_WEIGHT]
    summed = matrix.mapped(lambda rows: rows.reshape(len(rows), channels, frames, -1).sum(2))
    return tensors | {_PATCH_WEIGHT: replace(summed, shape=(hidden, channels * height * width))}


def _with_second_frame_added(origin: str, tensors: Tensors) -> Tensors:
    """An mmproj has the convolution's weights for each of the two frames apart."""
    second_name = f"{_PATCH_WEIGHT}.1"
    tensors = as_matrix(as_matrix(tensors, _PATCH_WEIGHT), second_name)
    shapes = Shapes(origin, tensors)
    first = shapes.tensor(_PATCH_WEIGHT, None, None)
    second = shapes.tensor(second_name, *first.shape)

    def read(start: int, stop: int) -> Array:
        summed: Array = first.floats(start, stop) + second.floats(start, stop)
        return summed.reshape(-1).view(np.uint8)

    del tensors[second_name]
    return tensors | {_PATCH_WEIGHT: replace(first, dtype="f32", read=read)}


def _tower_from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    keys.require("use_gelu", True)
    keys.require("use_silu", False)
    vision_config = {
        "depth": keys.integer("block_count"),
        "num_heads": keys.integer("attention.head_count"),
        "patch_size": keys.integer("patch_size"),
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
        "deepstack_visual_indexes": [index for index, on in enumerate(keys.listed("is_deepstack_layers", int)) if on],
    }
    # The converter leaves out the limits. These are the released models', so both formats give an image the same tokens.
    limits = {"min_pixels": keys.get("image_min_pixels", 256**2), "max_pixels": keys.get("image_max_pixels", 4096**2)}
    settings = {"vision_config": vision_config, "image_processor": mmproj_processor(keys) | limits}
    return settings, _with_second_frame_added(keys.origin, renamed(tensors, _MMPROJ_NAMES))


TOWERS = [
    TowerFamily(
        model_types=("qwen3_5", "qwen3_5_moe"),
        text_types=("qwen3_5_text", "qwen3_5_moe_text"),
        projector="qwen3vl_merger",
        read_config=tower_config,
        tower=Qwen35Tower,
        from_safetensors=_tower_from_safetensors,
        from_mmproj=_tower_from_mmproj,
    )
]

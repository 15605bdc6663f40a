"""Gemma 3: five sliding layers to each global one, norms on Q and K, and a norm after each sublayer as well as before."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuffn import nn
from gpuffn.errors import FileError
from gpuffn.io.family import Family
from gpuffn.io.gguf.repairs import OTHER_MODELS
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed, transposed
from gpuffn.io.vision import TowerFamily
from gpuffn.models.config import (
    FULL,
    SLIDING,
    DecoderConfig,
    decoder_config,
    full_every,
    layer_count,
    layer_types,
    read_activation,
    read_heads,
)
from gpuffn.models.decoder_gguf import DECODER, WINDOW
from gpuffn.models.experts import ExpertsConfig
from gpuffn.models.llama import Attention, Llama
from gpuffn.models.rope import RopeConfig, read_rope, rope_settings
from gpuffn.models.siglip import Siglip, SiglipConfig, siglip_config, siglip_from_mmproj, siglip_from_safetensors
from gpuffn.models.vision import BILINEAR, PixelFormat, Tile, Tower, mmproj_processor, read_pixel_format, squares
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

# A multimodal checkpoint's config leaves out whatever has its default value.
DEFAULTS = {
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_THETAS = {FULL: 1e6, SLIDING: 1e4}
_MULTIMODAL_LAYERS = (34, 48, 62)  # The smaller models have image tokens too, but no vision tower.


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(DecoderConfig):
    layer_types: tuple[str, ...]
    ropes: Mapping[str, RopeConfig]
    """The RoPE of each type of layer."""
    sliding_window: int | None = field(compare=False)
    """As the settings have it. Where attention goes both ways, that is the window's whole width."""


def gemma_config(
    settings: Settings,
    shapes: Shapes,
    types: Sequence[str],
    heads: Sequence[nn.Heads],
    experts: ExpertsConfig | None = None,
) -> GemmaConfig:
    """Read what Gemma 3 and 4 have in common."""
    ropes = {}
    for kind, own in dict(zip(types, heads, strict=True)).items():
        ropes[kind] = read_rope(settings, shapes, own.size, rope_settings(settings, kind), default_theta=_THETAS[kind])
    if SLIDING in ropes:  # A GGUF's tensor of factors is for the global layers alone.
        ropes[SLIDING] = replace(ropes[SLIDING], factor_names=())
    activation = read_activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    rope = ropes.get(FULL) or ropes[SLIDING]
    config = decoder_config(settings, shapes, heads, rope, hidden_act=activation, experts=experts)
    window = settings.integer("sliding_window") if config.window else None
    return GemmaConfig(**vars(config), layer_types=tuple(types), ropes=ropes, sliding_window=window)


def gemma3_config(settings: Settings, shapes: Shapes) -> GemmaConfig:
    settings = settings.with_defaults(**DEFAULTS, num_hidden_layers=26, sliding_window=4096)
    settings.require("attn_logit_softcapping")
    settings.require("use_bidirectional_attention", False, True)
    scale = settings.real("query_pre_attn_scalar", 256) ** -0.5
    types = layer_types(settings, full_every(settings.integer("sliding_window_pattern", 6), layer_count(settings)))
    heads = [read_heads(settings, sliding=kind == SLIDING, scale=scale) for kind in types]
    if settings.get("use_bidirectional_attention"):
        # As in EmbeddingGemma, a token is in the middle of its window.
        heads = [replace(each, causal=False, window=each.window and each.window // 2 + 1) for each in heads]
    return gemma_config(settings, shapes, types, heads)


class Gemma3Attention(Attention):
    def make_attention(self, config: DecoderConfig, heads: nn.Heads, rope: nn.RoPE | None) -> nn.PagedAttention:
        return nn.PagedAttention(heads, rope, norm_eps=config.rms_norm_eps, sees_images_whole=True)


class GemmaLayer(nn.Module):
    def __init__(self, config: DecoderConfig, self_attn: Attention, width: int | None) -> None:
        hidden = config.hidden_size
        self.self_attn = self_attn
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = nn.FFN(hidden, width or config.intermediate_size, config.hidden_act)
        self.post_feedforward_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(x, norm=self.pre_feedforward_layernorm)

    def __call__(self, x: Tensor, batch: nn.Batch, *, scale: float = 1.0) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch, norm=self.input_layernorm), residual=x)
        return self.post_feedforward_layernorm(self.feed_forward(x), residual=x, scale=scale)


class Gemma3(Llama):
    config: GemmaConfig

    def make_layers(self) -> list[nn.Module]:
        config = self.config
        ropes = {kind: rope.build() for kind, rope in config.ropes.items()}
        return [
            GemmaLayer(config, Gemma3Attention(config, heads, ropes[kind]), width)
            for kind, heads, width in zip(config.layer_types, config.heads, config.intermediate_sizes, strict=True)
        ]

    def __call__(self, batch: nn.Batch) -> Tensor:
        x = batch.with_images(self.embed_tokens(batch, scale=self.config.hidden_size**0.5))
        for layer in self.layers:
            x = layer(x, batch)
        return x


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    """Its norms multiply by 1 + weight. The model holds that sum, as a GGUF does."""
    norms = [name for name in tensors if name.endswith("norm.weight")]
    return tensors | {name: tensors[name].mapped(lambda values: values + 1) for name in norms}


def _read_layer_types(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    layers = settings["num_hidden_layers"]
    key = "attention.sliding_window_pattern"
    if isinstance(own.get(key), list):
        types = [SLIDING if is_sliding else FULL for is_sliding in own.items(key, int, layers)]
    else:
        types = full_every(own.integer(key, 6) if settings["sliding_window"] else 1, layers)
    local = {"rope_theta": own.real("rope.freq_base_swa", 1e4), "rotary_size": own.get("rope.dimension_count_swa")}
    return {"layer_types": types, "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: local}}


def _write_layer_types(config: GemmaConfig) -> Keys:
    local = config.ropes.get(SLIDING)
    period = config.layer_types.index(FULL) + 1 if FULL in config.layer_types else 6
    return {
        "attention.sliding_window": config.sliding_window or 0,
        "attention.sliding_window_pattern": None if period == 6 else period,
        "final_logit_softcapping": config.final_logit_softcapping or 0.0,
        "rope.freq_base_swa": local and local.theta,
    }


def _read_scale(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    """The file does not hold it. Only the 27B model, the one with 62 layers, has another than its heads' size."""
    if settings["num_hidden_layers"] == 62:
        return {"query_pre_attn_scalar": own.integer("embedding_length") // own.integer("attention.head_count")}
    return {"query_pre_attn_scalar": own.integer("attention.key_length", 256)}


def _repair_ollamas(metadata: Settings, tensors: Collection[str]) -> Keys:
    ollamas_keys = {
        *("gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
        *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"),
    }
    is_ollamas = (
        not ollamas_keys.isdisjoint(metadata.values)
        or metadata.get("gemma3.attention.layer_norm_rms_epsilon") is None
        or any(name.startswith(OTHER_MODELS) for name in tensors)
    )
    if not is_ollamas:
        return {}
    layers = metadata.get("gemma3.block_count")
    repairs = {"tokenizer.chat_template": metadata.get("tokenizer.chat_template", "gemma")}
    if layers == 26:  # The 1B model was given Gemma 2's cap.
        repairs["gemma3.final_logit_softcapping"] = 0
    is_stretched = layers in _MULTIMODAL_LAYERS or metadata.integer("gemma3.context_length", 1) >= 131072
    if is_stretched and metadata.get("gemma3.rope.scaling.factor", 1) == 1:
        repairs |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return repairs


GEMMA_GGUF = DECODER.extended(
    "",
    tensors={
        "blk.N.ffn_norm": "layers.N.pre_feedforward_layernorm",
        "blk.N.post_ffw_norm": "layers.N.post_feedforward_layernorm",
    },
    rules=[WINDOW, Rule(_read_layer_types, _write_layer_types)],
)
_CAUSAL_GGUF = GEMMA_GGUF.extended(
    "gemma3",
    rules=[Rule(read=_read_scale)],
    repair=_repair_ollamas,
    is_multimodal=lambda metadata: metadata.get("gemma3.block_count") in _MULTIMODAL_LAYERS,
    suits=lambda config: config.full_heads.causal,
)
_EMBEDDING_GGUF = GEMMA_GGUF.extended(
    "gemma-embedding",
    tensors={"dense_2": "dense.0", "dense_3": "dense.1"},
    rules=[Rule(read=_read_scale), Rule(read=lambda *_: {"use_bidirectional_attention": True})],
    causal=False,
)
FAMILIES = [Family("gemma3_text", gemma3_config, Gemma3, [_CAUSAL_GGUF, _EMBEDDING_GGUF], convert=_convert)]


# The vision tower


@dataclass(frozen=True, kw_only=True)
class Gemma3TowerConfig:
    siglip: SiglipConfig
    tokens_a_side: int
    output_size: int
    pixel_format: PixelFormat


def tower_config(settings: Settings, shapes: Shapes) -> Gemma3TowerConfig:
    siglip = siglip_config(
        settings.section("vision_config").with_defaults(num_attention_heads=12, patch_size=16), shapes
    )
    processor = settings.section("image_processor")
    processor.require("size", {"height": siglip.image_size, "width": siglip.image_size})
    tokens = settings.integer("mm_tokens_per_image", 256)
    side = math.isqrt(tokens)
    if side**2 != tokens or siglip.side % side:
        raise FileError(f"{settings.origin}: {siglip.side}² patches cannot be pooled into {tokens} tokens")
    return Gemma3TowerConfig(
        siglip=siglip,
        tokens_a_side=side,
        output_size=shapes.of("projection.weight", None, None)[0],
        pixel_format=read_pixel_format(processor, BILINEAR),
    )


class Gemma3Tower(Tower):
    """It squeezes an image into one square, and averages squares of patches into tokens."""

    marker = "<start_of_image>"
    token = "<image_soft_token>"

    def __init__(self, config: Gemma3TowerConfig) -> None:
        siglip = config.siglip
        self.output_size = config.output_size
        self.pixel_format = config.pixel_format
        self.tile = Tile(siglip.image_size, siglip.image_size, config.tokens_a_side, config.tokens_a_side)
        self.siglip = Siglip(siglip)
        self.norm = nn.RMSNorm(siglip.hidden_size, siglip.layer_norm_eps)
        self.projection = nn.Linear(siglip.hidden_size, config.output_size, bias=False, label="vision_projection")

    def layout(self, height: int, width: int) -> list[str | Tile]:
        return ["\n\n<start_of_image>", self.tile, "<end_of_image>\n\n"]

    def largest_tile(self, tokens: int) -> Tile:
        return self.tile

    def __call__(self, pixels: Tensor) -> Tensor:
        patches = self.siglip(pixels)
        pooled = squares(patches, len(patches) // self.tile.rows).mean((2, 3))
        return self.projection(pooled.reshape(self.tile.tokens, -1), norm=self.norm)


def _tower_from_safetensors(tensors: Tensors) -> Tensors:
    names = {
        r"^(model\.)?multi_modal_projector\.mm_input_projection_weight": "projection.weight",
        r"^(model\.)?multi_modal_projector\.mm_soft_emb_norm": "norm",
    }
    tensors = transposed(renamed(siglip_from_safetensors(tensors), names), r"^projection\.")
    if norm := tensors.get("norm.weight"):
        tensors["norm.weight"] = norm.mapped(lambda values: values + 1)
    return tensors


def _tower_from_mmproj(keys: Settings, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    vision_config, tensors = siglip_from_mmproj(keys, tensors)
    side = keys.integer("image_size") // keys.integer("patch_size") // keys.integer("projector.scale_factor", 4)
    settings = {
        "vision_config": vision_config,
        "mm_tokens_per_image": side**2,
        "image_processor": mmproj_processor(keys),
    }
    tensors = renamed(tensors, {r"^mm\.input_projection": "projection", r"^mm\.soft_emb_norm": "norm"})
    return settings, transposed(tensors, r"^projection\.")


TOWERS = [
    TowerFamily(
        model_types=("gemma3",),
        text_types=("gemma3_text",),
        projector="gemma3",
        read_config=tower_config,
        tower=Gemma3Tower,
        from_safetensors=_tower_from_safetensors,
        from_mmproj=_tower_from_mmproj,
    )
]

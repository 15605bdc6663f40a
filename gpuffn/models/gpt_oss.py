"""gpt-oss: windows in every other layer, a sink for each head, and experts with biases and a clamped SwiGLU."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import StoredTensor, Tensors, renamed, transposed
from gpuffn.models.config import DecoderConfig, full_every, layer_count, layer_types
from gpuffn.models.decoder_gguf import DECODER, WINDOW, with_experts
from gpuffn.models.experts import read_experts
from gpuffn.models.llama import Attention, Llama, llama_config
from gpuffn.settings import Settings

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss_config(settings: Settings, shapes: Shapes) -> DecoderConfig:
    settings = settings.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        rope_theta=150000,
    )
    if not (settings.get("rope_parameters") or settings.get("rope_scaling")):
        settings = settings.updated({"rope_parameters": _YARN})
    types = layer_types(settings, full_every(2, layer_count(settings)))
    swiglu = settings.real("swiglu_alpha", 1.702), settings.real("swiglu_limit", 7.0)
    experts = read_experts(shapes, settings.integer("num_experts_per_tok", 4), clamped_swiglu=swiglu)
    return llama_config(settings.updated({"layer_types": list(types)}), shapes, window=True, experts=experts)


class GptOssAttention(Attention):
    def make_attention(self, config: DecoderConfig, heads: nn.Heads, rope: nn.RoPE | None) -> nn.PagedAttention:
        return nn.PagedAttention(heads, rope, sinks=True)


class GptOss(Llama):
    attention_class = GptOssAttention


def _mxfp4(blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    """These files keep the exponents apart, and two neighbours in a byte. ggml has the weights i and i + 16 in one."""
    are_bytes = scales is not None and blocks.dtype == scales.dtype == "u8"
    if not (scales and are_bytes and len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)):
        raise ArgumentError(f"{blocks.name} and its scales are not MXFP4 of [experts, out, in]")
    experts, rows, row_blocks = scales.shape

    def read(start: int, stop: int) -> Array:
        pairs = blocks.read(start * row_blocks, stop * row_blocks).reshape(-1, 16)
        quants = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 32)
        return np.hstack([scales.read(start, stop)[:, None], quants[:, :16] | quants[:, 16:] << 4]).reshape(-1)

    return StoredTensor(blocks.name, (experts, rows, 32 * row_blocks), "mxfp4", read)


def _convert(tensors: Tensors, settings: Settings) -> Tensors:
    """Experts of floats are stored as [experts, in, out]. The outputs of the gate and the up projection alternate."""
    tensors = transposed(tensors, r"\.experts\.\w+_proj$")
    for name in [name for name in tensors if name.endswith("_proj_blocks")]:
        stem = name.removesuffix("_blocks")
        tensors[stem] = _mxfp4(tensors.pop(name), tensors.pop(f"{stem}_scales", None))
    return stacked_experts(renamed(tensors, {r"_proj_bias$": "_proj.bias"}), outputs_alternate=True)


def _read_yarn(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    """The file has no key for this setting."""
    return {"rope_parameters": settings["rope_parameters"] | {"truncate": False}}


_GGUF = with_experts(DECODER, "gpt-oss").extended(
    "gpt-oss",
    tensors={
        "blk.N.attn_sinks.weight": "layers.N.self_attn.sinks",
        "blk.N.post_attention_norm": "layers.N.post_attention_layernorm",
    },
    rules=[WINDOW, Rule(read=_read_yarn)],
)
FAMILIES = [Family("gpt_oss", gpt_oss_config, GptOss, [_GGUF], convert=_convert, quant_methods=["mxfp4"])]

"""Qwen3.5: three Gated DeltaNet layers to each layer of attention, whose output has a sigmoid gate."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuffn import nn
from gpuffn.checks import Array
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors
from gpuffn.models.config import FULL, DecoderConfig, decoder_config, full_every, layer_count, layer_types, read_heads
from gpuffn.models.decoder_gguf import DECODER, has_token, with_experts
from gpuffn.models.experts import ExpertsConfig, read_experts
from gpuffn.models.llama import Llama
from gpuffn.models.rope import read_rope
from gpuffn.runtime.tensor import Tensor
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
    rope = read_rope(settings, shapes, heads.size)  # For text, the sections of its multimodal RoPE agree.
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
    pairs = config.rope.size // 2
    third = pairs // 3
    sections = config.rope.settings.listed("mrope_section", int) or [pairs - 2 * third, third, third]
    return {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "rope.dimension_sections": [*sections, 0, 0, 0][:4],
    }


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
    rules=[Rule(_read_heads, _write_heads)],
    orders=_orders,
    is_multimodal=has_token("<|image_pad|>"),
)
FAMILIES = [
    Family("qwen3_5_text", qwen3_5_config, Qwen35, [_GGUF], convert=_convert),
    Family("qwen3_5_moe_text", qwen3_5_moe_config, Qwen35, [with_experts(_GGUF, "qwen35moe")], convert=_convert),
]

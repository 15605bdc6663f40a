"""Qwen3.5: three Gated DeltaNet layers to each layer of attention, whose output has a sigmoid gate."""

from dataclasses import dataclass, replace

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.delta_net import DeltaRule, record_delta_net
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.positions import Positions
from gpuffn.models.attention import DotProductAttention, QKNorm
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache, RecurrentSpec
from gpuffn.models.config import DecoderConfig, common_fields, every, layer_count, layer_types, read_experts, read_heads
from gpuffn.models.decoder import Decoder, embedding_and_head
from gpuffn.models.experts import Experts
from gpuffn.models.layers import Linear, RMSNorm
from gpuffn.models.llama import MLP
from gpuffn.models.rope import Rope, RopeConfig, read_rope
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.common import recorder
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import DeltaNetUse


@dataclass(frozen=True)
class Qwen35Config(DecoderConfig):
    layer_types: tuple[str, ...]
    heads: Heads
    rope: RopeConfig
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int
    linear_tiled_heads: bool
    """Value heads use key heads 0, 1, 0, 1 and not 0, 0, 1, 1."""


def qwen3_5_config(settings: Settings) -> Qwen35Config:
    settings = settings.with_defaults(
        head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25, max_position_embeddings=32768
    )
    for key, implemented in {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}.items():
        settings.require(key, implemented)
    settings.require("output_gate_type", "silu", "swish")
    default = every(settings.integer("full_attention_interval", 4), layer_count(settings), "linear_attention")
    return Qwen35Config(
        **common_fields(settings, norms_from_one=True),
        layer_types=layer_types(settings, default, "linear_attention"),
        heads=(heads := read_heads(settings)),
        rope=read_rope(settings, heads.size),  # for text, the sections of its multimodal RoPE agree
        linear_num_key_heads=settings.integer("linear_num_key_heads", 16),
        linear_num_value_heads=settings.integer("linear_num_value_heads", 32),
        linear_key_head_dim=settings.integer("linear_key_head_dim", 128, maximum=256),
        linear_value_head_dim=settings.integer("linear_value_head_dim", 128, maximum=256),
        linear_conv_kernel_dim=settings.integer("linear_conv_kernel_dim", 4, 2, 16),
        linear_tiled_heads=bool(settings.get("linear_tiled_heads")),
    )


def qwen3_5_moe_config(settings: Settings) -> Qwen35Config:
    return replace(qwen3_5_config(settings.with_defaults(num_key_value_heads=2)), experts=read_experts(settings, 8))


class GatedAttention(Module):
    def __init__(self, config: Qwen35Config, weights: Loader, rope: Rope) -> None:
        hidden, heads = config.hidden_size, config.heads
        # The rows of q_proj are each head's query followed by its gate.
        paired = weights.stored("q_proj.weight", 2 * heads.count * heads.size, hidden)
        pieces = [paired.rows(first, heads.size) for first in range(0, paired.shape[0], heads.size)]
        kv = [weights.stored(f"{kind}_proj.weight", heads.kv_count * heads.size, hidden) for kind in "kv"]
        self.qkv_proj = Linear(weights.matrices(pieces[::2] + kv), "qkv", weights.precision)
        self.gate_proj = Linear(weights.matrices(pieces[1::2]), "attention_gate", weights.precision)
        self.attention = DotProductAttention(heads, rope, norm=QKNorm(config, weights, heads.size))
        self.o_proj = Linear.load(weights, {"o_proj": hidden}, heads.count * heads.size, label="attention_output")

    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None, *, norm: RMSNorm, residual: Tensor) -> Tensor:
        h = self.attention(self.qkv_proj(x, norm=norm), batch, cache)
        h = self.gate_proj(x, norm=norm, activation="sigmoid", multiplier=h)
        return self.o_proj(h, residual=residual)


class GatedDeltaNet(Module):
    """Linear attention, with a state of fixed size in place of keys and values."""

    def __init__(self, config: Qwen35Config, weights: Loader) -> None:
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        key_size, size = config.linear_key_head_dim, config.linear_value_head_dim
        if key_size % 4 or size % 4 or heads % key_heads:
            raise UnsupportedError(
                f"{config.origin}: linear attention needs head sizes that are multiples of 4, and key heads that divide "
                f"the value heads, got {key_size}, {size}, {key_heads} and {heads}"
            )
        hidden, taps, tiled = config.hidden_size, config.linear_conv_kernel_dim, config.linear_tiled_heads
        channels = 2 * key_heads * key_size + heads * size
        outputs = {"in_proj_qkv": channels, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj = Linear.load(weights, outputs, hidden, label="delta_inputs")
        self.conv1d = Parameter(weights.values("conv1d.weight", channels, 1, taps)[:, 0], device=weights.device)
        rates = np.stack([-np.exp(weights.values("A_log", heads)), weights.values("dt_bias", heads)])
        self.rates = Parameter(rates, device=weights.device)
        self.state = RecurrentSpec(DeltaRule(key_heads, heads, key_size, size, tiled, self.conv1d, self.rates))
        self.norm = RMSNorm(replace(config, norm_offset=0.0), weights["norm"], size)  # the only one that adds no 1
        self.in_proj_z = Linear.load(weights, {"in_proj_z": heads * size}, hidden, label="delta_gate", bias=False)
        self.out_proj = Linear.load(weights, {"out_proj": hidden}, heads * size, label="delta_output")
        self._use = DeltaNetUse(key_size, taps, tiled)

    def delta_rule(self, inputs: Tensor, batch: Batch, cache: Cache | None) -> Tensor:
        """A short convolution of Q, K and V, then each token updates the state and reads it: [tokens, heads, size]."""
        assert cache and isinstance(batch.positions, Positions)
        with proven(inputs.device, self._use):
            output = record_delta_net(recorder(), inputs, batch.positions, self.state.rule, cache[self.state])
        track_without_rule("Gated DeltaNet", [inputs, self.conv1d, self.rates], [output])
        return output

    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None, *, norm: RMSNorm, residual: Tensor) -> Tensor:
        h = self.norm(self.delta_rule(self.in_proj(x, norm=norm), batch, cache)).reshape(len(x), -1)
        return self.out_proj(self.in_proj_z(x, norm=norm, activation="silu", multiplier=h), residual=residual)


class ExpertsWithShared(Module):
    """Beside the chosen experts is one that every token uses, under a gate of its own."""

    def __init__(self, config: Qwen35Config, weights: Loader) -> None:
        self.experts, self.shared_expert = Experts(config, weights), MLP(config, weights["shared_expert"])
        self.shared_expert_gate = Linear.load(
            weights, {"shared_expert_gate": 1}, config.hidden_size, label="router", bias=False, exact=True
        )

    def __call__(self, x: Tensor, *, norm: RMSNorm, residual: Tensor) -> Tensor:
        shared = self.shared_expert(x, norm=norm), self.shared_expert_gate(x, norm=norm, activation="sigmoid")
        return self.experts(x, norm=norm, residual=residual, shared=shared)


class Qwen35Layer(Module):
    def __init__(self, config: Qwen35Config, weights: Loader, kind: str, rope: Rope) -> None:
        self.input_layernorm, self.is_linear = RMSNorm(config, weights["input_layernorm"]), kind == "linear_attention"
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(config, weights["linear_attn"])
        else:
            self.self_attn = GatedAttention(config, weights["self_attn"], rope)
        self.post_attention_layernorm = RMSNorm(config, weights["post_attention_layernorm"])
        self.mlp = (ExpertsWithShared if config.experts else MLP)(config, weights["mlp"])

    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None) -> Tensor:
        attention = self.linear_attn if self.is_linear else self.self_attn
        x = attention(x, batch, cache, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x)


class Qwen35(Decoder):
    def __init__(self, config: Qwen35Config, weights: Loader) -> None:
        self.config, rope = config, Rope(config.rope, weights)
        self.layers: list[Qwen35Layer] = [
            Qwen35Layer(config, weights[f"layers.{index}"], kind, rope) for index, kind in enumerate(config.layer_types)
        ]
        self.embed_tokens, self.lm_head = embedding_and_head(config, weights)
        self.norm = RMSNorm(config, weights["norm"])

    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(batch)
        for layer in self.layers:
            x = layer(x, batch, cache)
        return x

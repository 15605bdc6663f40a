"""Granite, dense or with experts: Llama with multipliers on its embeddings, scores, sublayers and logits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuffn import nn
from gpuffn.io.experts import stacked_experts
from gpuffn.io.family import Family
from gpuffn.io.gguf_table import Keys, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors, renamed
from gpuffn.models import llama
from gpuffn.models.config import DecoderConfig
from gpuffn.models.decoder_gguf import has_experts, with_experts
from gpuffn.models.experts import ExpertsConfig, read_experts
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings

_EXPERTS_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.layer\.": ".router.",
    r"\.input_linear\.": ".experts.gate_up_proj.",
    r"\.output_linear\.": ".experts.down_proj.",
}
_MULTIPLIER_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(DecoderConfig):
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


def granite_config(settings: Settings, shapes: Shapes, experts: ExpertsConfig | None = None) -> GraniteConfig:
    multipliers: dict[str, Any] = {name: settings.real(name, 1.0) for name in _MULTIPLIER_KEYS.values()}
    config = llama.llama_config(settings, shapes, experts=experts)
    heads = tuple(replace(each, scale=multipliers["attention_multiplier"]) for each in config.heads)
    return GraniteConfig(**vars(replace(config, heads=heads)), **multipliers)


def granite_moe_config(settings: Settings, shapes: Shapes) -> GraniteConfig:
    return granite_config(settings, shapes, read_experts(shapes, settings.integer("num_experts_per_tok", 2)))


class Granite(llama.Llama):
    config: GraniteConfig

    def __call__(self, batch: nn.Batch) -> Tensor:
        x = self.embed_tokens(batch, scale=self.config.embedding_multiplier)
        for layer in self.layers:
            x = layer(x, batch, scale=self.config.residual_multiplier)
        return x

    def logits(self, x: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        return self.lm_head(x, norm=self.norm, scale=1 / self.config.logits_scaling, output_buffer=output_buffer)


def _convert_experts(tensors: Tensors, settings: Settings) -> Tensors:
    return stacked_experts(renamed(tensors, _EXPERTS_NAMES))


def _read_multipliers(own: Settings, tensors: Collection[str], settings: Mapping[str, Any]) -> Keys:
    """In a file, a multiplier of 0 stands for the usual one."""
    own.require("rope.scaling.finetuned", True)  # False stands for no RoPE at all.
    usual = {"attention_multiplier": Settings(own.origin, settings).integer("head_dim") ** -0.5}
    return {name: settings.get(name) or usual.get(name) for name in _MULTIPLIER_KEYS.values()}


_GGUF = llama.GGUF.extended("granite", keys=_MULTIPLIER_KEYS, rules=[Rule(read=_read_multipliers)])
_EXPERTS_GGUFS = [with_experts(_GGUF, "granitemoe"), with_experts(_GGUF, "granite", claims=has_experts)]
FAMILIES = [
    Family("granite", granite_config, Granite, [_GGUF]),
    Family("granitemoe", granite_moe_config, Granite, _EXPERTS_GGUFS, convert=_convert_experts),
]

"""Granite, dense or with experts: Llama with multipliers on its embeddings, scores, sublayers and logits."""

from dataclasses import dataclass, replace
from typing import Any

from gpuffn.io.loader import Loader
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache
from gpuffn.models.config import read_experts
from gpuffn.models.experts import mlp_or_experts
from gpuffn.models.llama import DecoderLayer, Llama, LlamaConfig, llama_config
from gpuffn.runtime.tensor import Tensor
from gpuffn.settings import Settings


@dataclass(frozen=True)
class GraniteConfig(LlamaConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


def granite_config(settings: Settings) -> GraniteConfig:
    llama, scale = llama_config(settings), settings.real("attention_multiplier", 1.0)
    own: dict[str, Any] = {
        key: settings.real(key, 1.0) for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
    }
    llama = replace(llama, heads=tuple(replace(each, scale=scale) for each in llama.heads))
    return GraniteConfig(**vars(llama), **own)


def granite_moe_config(settings: Settings) -> GraniteConfig:
    return replace(granite_config(settings), experts=read_experts(settings, 2))


class GraniteLayer(DecoderLayer):
    def __call__(self, x: Tensor, batch: Batch, cache: Cache | None, *, scale: float = 1.0) -> Tensor:
        x = self.self_attn(x, batch, cache, norm=self.input_layernorm, residual=x, scale=scale)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x, scale=scale)


class Granite(Llama):
    layer_class, mlp_class = GraniteLayer, staticmethod(mlp_or_experts)
    config: GraniteConfig

    def __init__(self, config: GraniteConfig, weights: Loader) -> None:
        super().__init__(config, weights)
        self.logit_scale = 1 / config.logits_scaling

    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        x = self.embed_tokens(batch, scale=self.config.embedding_multiplier)
        for layer in self.layers:
            x = layer(x, batch, cache, scale=self.config.residual_multiplier)
        return x

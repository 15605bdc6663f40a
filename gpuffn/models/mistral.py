"""Mistral and Ministral, which are Llama with a sliding window in all their layers or in some, and Mixtral."""

from dataclasses import replace

from gpuffn.models.config import read_experts
from gpuffn.models.experts import Experts
from gpuffn.models.llama import Llama, LlamaConfig, llama_config
from gpuffn.settings import Settings


def mistral_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return llama_config(settings, window=settings.get("sliding_window") is not None)


def ministral3_config(settings: Settings) -> LlamaConfig:
    return mistral_config(settings.with_defaults(sliding_window=None, head_dim=128, rms_norm_eps=1e-5))


def mixtral_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6)
    return replace(mistral_config(settings), experts=read_experts(settings, 2))


class Mixtral(Llama):
    mlp_class = Experts

"""Mistral and Ministral, which are Llama with a sliding window in all their layers or in some."""

from gpuffn.io.settings import Settings
from gpuffn.models.llama import LlamaConfig, llama_config


def mistral_config(settings: Settings) -> LlamaConfig:
    settings = settings.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return llama_config(settings, window=settings.get("sliding_window") is not None)


def ministral3_config(settings: Settings) -> LlamaConfig:
    return mistral_config(settings.with_defaults(sliding_window=None, head_dim=128, rms_norm_eps=1e-5))

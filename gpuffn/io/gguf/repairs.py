"""Metadata that converters are known to get wrong or to spell in their own way, chiefly Ollama's."""

from collections.abc import Collection
from typing import Any

from gpuffn.settings import Settings

OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
"""The prefixes of the vision, audio and drafting tensors that Ollama keeps in the text model's file."""

_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling_beta": "attention.temperature_scale",
}
_OLLAMAS_GEMMA3_KEYS = {
    *("gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
}


def _gemma3(metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    if not (
        _OLLAMAS_GEMMA3_KEYS & metadata.values.keys()
        or metadata.get("gemma3.attention.layer_norm_rms_epsilon") is None
        or any(name.startswith(OTHER_MODELS) for name in tensors)
    ):
        return {}
    layers = metadata.get("gemma3.block_count")
    repairs: dict[str, Any] = {"tokenizer.chat_template": metadata.get("tokenizer.chat_template", "gemma")}
    if layers == 26:  # the 1B model, which was given Gemma 2's cap
        repairs["gemma3.final_logit_softcapping"] = 0
    is_stretched = layers in (34, 48, 62) or metadata.integer("gemma3.context_length", 1) >= 131072
    if is_stretched and metadata.get("gemma3.rope.scaling.factor", 1) == 1:
        repairs |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return repairs


def repaired(metadata: Settings, tensors: Collection[str]) -> Settings:
    architecture, values = metadata.text("general.architecture", ""), dict(metadata.values)
    for theirs, usual in _SPELLINGS.items():
        if f"{architecture}.{theirs}" in values:
            values.setdefault(f"{architecture}.{usual}", values.pop(f"{architecture}.{theirs}"))
    if architecture == "gemma3":
        values |= _gemma3(metadata, tensors)
    if architecture.startswith("qwen35") and isinstance(
        values.get(key := f"{architecture}.attention.head_count_kv"), list
    ):
        values[key] = max(metadata.items(key, int), default=0)  # the recurrent layers have 0
    return Settings(metadata.origin, values)

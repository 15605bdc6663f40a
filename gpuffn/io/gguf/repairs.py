"""What Ollama's converter does in its own way, for every architecture."""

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


def respelled(metadata: Settings) -> Settings:
    architecture = metadata.text("general.architecture", "")
    values = dict(metadata.values)
    for theirs, usual in _SPELLINGS.items():
        if f"{architecture}.{theirs}" in values:
            values.setdefault(f"{architecture}.{usual}", values.pop(f"{architecture}.{theirs}"))
    return Settings(metadata.origin, values)

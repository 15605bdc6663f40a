"""Whether a GGUF holds the text part of a multimodal model, whose modules PEFT knows under other names."""

from collections.abc import Collection

from gpuffn.settings import Settings

MULTIMODAL_KEY = "gpuffn.multimodal"
_GEMMA3_LAYERS = (34, 48, 62)  # The smaller models have image tokens too, but no vision tower.
_IMAGE_TOKENS = {"gemma4": "<|image|>", "mistral3": "[IMG]", "qwen35": "<|image_pad|>", "qwen35moe": "<|image_pad|>"}


def is_multimodal(metadata: Settings, tensors: Collection[str]) -> bool:
    """llama.cpp's converter does not record this, so its files are judged by the released models."""
    if MULTIMODAL_KEY in metadata.values:
        return bool(metadata.get(MULTIMODAL_KEY))
    if any(name.startswith("v.") for name in tensors):  # Ollama keeps the vision tower in the same file.
        return True
    architecture = metadata.text("general.architecture")
    if architecture == "gemma3":
        return metadata.get("gemma3.block_count") in _GEMMA3_LAYERS
    return _IMAGE_TOKENS.get(architecture) in metadata.listed("tokenizer.ggml.tokens", str)

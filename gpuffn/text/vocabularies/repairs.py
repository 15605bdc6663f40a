"""What converters, chiefly Ollama's, are known to get wrong about the vocabulary in a GGUF."""

from gpuffn.settings import Settings

_LLAMA3_END_OF_TURN = 128009


def _is_llama3(tokens: object) -> bool:
    if not isinstance(tokens, list) or len(tokens) <= _LLAMA3_END_OF_TURN:
        return False
    return bool(tokens[_LLAMA3_END_OF_TURN] == "<|eot_id|>")


def repaired(metadata: Settings) -> Settings:
    architecture = metadata.text("general.architecture", "")
    model = metadata.get("tokenizer.ggml.model")
    family = metadata.get("tokenizer.ggml.pre")
    repairs: dict[str, object] = {}
    if architecture == "gemma4" and model == "llama" and "tokenizer.ggml.merges" in metadata.values:
        model = "gemma4"
        repairs["tokenizer.ggml.model"] = model
    if "gemma4" in (model, family):
        repairs["tokenizer.ggml.add_bos_token"] = True
    if architecture in ("gemma3", "gemma-embedding", "gemma4"):
        repairs["tokenizer.ggml.add_space_prefix"] = False
    if family in (None, "", "default"):
        if architecture == "mistral3":
            repairs["tokenizer.ggml.pre"] = "tekken"
        elif _is_llama3(metadata.get("tokenizer.ggml.tokens")):
            repairs["tokenizer.ggml.pre"] = "llama-bpe"
    return metadata.updated(repairs)

"""What the files of a Hugging Face tokenizer leave unsaid, because transformers' code or a chat template says it."""

from typing import Any

_GPT2_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_TOKENS_BY_CLASS = {"GPT2Tokenizer": _GPT2_TOKENS, "GPT2TokenizerFast": _GPT2_TOKENS}
_CLASSES_BY_MODEL_TYPE = {"gpt2": "GPT2Tokenizer"}


def usual_class(model_type: str) -> str:
    """Name the class of tokenizer that transformers takes where a folder names none, if that class matters to us."""
    return _CLASSES_BY_MODEL_TYPE.get(model_type, "")


def tokens_of_class(tokenizer_class: str) -> dict[str, str]:
    """Give the special tokens that transformers' class has where the folder does not name them."""
    return dict(_TOKENS_BY_CLASS.get(tokenizer_class, {}))


def always_needs_bos(core: Any) -> bool:
    """Gemma 4's tokenizer leaves its BOS to the chat template, and without one the model writes nonsense."""
    return core.token_to_id("<turn|>") is not None

"""A GGUF has room for few end tokens, so converters leave the rest to be known by their spelling."""

from collections.abc import Collection

_USUAL = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<|EOT|>"),
}
# These end a text only where the file marks them as control tokens. In Gemma, "</s>" is an HTML tag.
_DOUBTFUL = {"</s>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
# These end a turn in gpt-oss's format, Harmony.
_HARMONY = {"<|return|>", "<|call|>"}

HARMONY_MESSAGE_END = "<|end|>"
"""In Harmony, this token ends only one message of a turn."""
TURN_MARKERS = _USUAL | _HARMONY | {"<start_of_turn>", "<|im_start|>"}


def ends_in_template(template: str) -> set[str]:
    """Give the spellings of the known end tokens that a chat template writes."""
    harmony = {spelling for spelling in _HARMONY if spelling in template}
    return harmony or {spelling for spelling in _USUAL if spelling in template}


def ends_in_vocabulary(tokens: Collection[str], is_gemma: bool) -> set[str]:
    """Give the spellings that end a text, where this vocabulary has them as special tokens."""
    ends = _USUAL if is_gemma else _USUAL | _DOUBTFUL
    if _HARMONY.issubset(tokens):
        return (ends - {HARMONY_MESSAGE_END}) | _HARMONY
    return ends

"""The type that llama.cpp's converter gives to each token. It decides what llama.cpp matches whole, and what it shows."""

import re
from typing import Any

from gguf import TokenType

# llama.cpp hides control tokens from its parser of replies, which needs these.
_GEMMA4_REPLY_MARKERS = re.compile(
    r'<\|"\|>|<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>'
)
# Many vocabularies do not mark these as special.
_CONTROL_SPELLINGS = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def _added_type(token: Any, model: str) -> TokenType:
    if model == "gemma4" and _GEMMA4_REPLY_MARKERS.fullmatch(token.content):
        return TokenType.USER_DEFINED
    if token.special:
        return TokenType.CONTROL
    if model == "gemma4":  # Its merges make the runs of spaces, and only a normal token's ▁ is shown as a space.
        return TokenType.NORMAL if "▁" in token.content else TokenType.USER_DEFINED
    return TokenType.CONTROL if _CONTROL_SPELLINGS.fullmatch(token.content) else TokenType.USER_DEFINED


def token_types(core: Any, model: str, size: int, unknown_id: int | None) -> list[TokenType]:
    """`model` is GGUF's name for the kind of vocabulary."""
    added = core.get_added_tokens_decoder()

    def token_type(index: int) -> TokenType:
        spelling = core.id_to_token(index)
        if spelling is None:
            return TokenType.UNUSED
        if index == unknown_id:
            return TokenType.UNKNOWN
        if index in added:
            return _added_type(added[index], model)
        return TokenType.BYTE if model in ("llama", "gemma4") and _BYTE.fullmatch(spelling) else TokenType.NORMAL

    return [token_type(index) for index in range(size)]

"""/tokenize and /detokenize, as llama.cpp has them."""

from typing import Any

from gpuffn.serve.protocol import Items, ModelRequest
from gpuffn.text.tokenizer import Tokenizer, token_ids

BODY_BYTES = 1 << 20


class TokenizerRequest(ModelRequest):
    def answer(self, tokenizer: Tokenizer) -> dict[str, Any]:
        raise NotImplementedError


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """A token that is only a part of a character is given as its bytes."""
    data = tokenizer.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class TokenizeRequest(TokenizerRequest):
    content: str
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None

    def answer(self, tokenizer: Tokenizer) -> dict[str, Any]:
        if self.parse_special is False:
            ids = tokenizer.ids_of(tokenizer.markers.hidden(self.content))
            if self.add_special:
                ids = [*tokenizer.opening, *ids, *tokenizer.closing.last]
        else:
            ids = tokenizer.encode(self.content, add_bos=bool(self.add_special))
        if self.with_pieces:
            return {"tokens": ({"id": token, "piece": _piece(tokenizer, token)} for token in ids)}
        return {"tokens": ids}


class DetokenizeRequest(TokenizerRequest):
    tokens: Items[int]

    def answer(self, tokenizer: Tokenizer) -> dict[str, Any]:
        ids = token_ids("tokens", self.tokens, tokenizer.core.get_vocab_size())
        return {"content": tokenizer.text_of(ids, skip_special_tokens=False)}

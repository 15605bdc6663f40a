"""Where each token starts in the text of a completion."""

import codecs

from gpuffn.text.tokenizer import Tokenizer

_CONTINUATIONS = range(0x80, 0xC0)


class TextOffsets:
    """It counts characters. The tokens that spell one character together all start where that character does."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool) -> None:
        """With `starts_text` no text comes before the first token, so a tokenizer may drop the space in front of it."""
        self._tokenizer = tokenizer
        self._starts_text = starts_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def push(self, token: int) -> int:
        # A special token is not in the text.
        spelled = b"" if token in self._tokenizer.special_spellings else self._tokenizer.bytes_of(token)
        if spelled and self._starts_text:
            self._starts_text = False
            if not self._tokenizer.text_of([token]).startswith(" "):
                spelled = spelled.removeprefix(b" ")
        if spelled and spelled[0] not in _CONTINUATIONS:
            self._length += len(self._decoder.decode(b"", final=True))
        offset = self._length
        self._length += len(self._decoder.decode(spelled))
        return offset

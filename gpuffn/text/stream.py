"""Text from tokens as they arrive."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuffn.text.marked import BREAK
from gpuffn.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
_MAX_UNFINISHED_TOKENS = 32  # far more than any character needs; what is still broken then will stay so


class _Held(NamedTuple):
    """A character or a special token."""

    shown: str
    spelled: str
    marked: str


class TextStream:
    """Releases text only once it is final: no part of a character, and nothing that may begin a stop string.

    Special tokens are not in the text, but a stop string may have their spellings in it.

    With `markers` the text is marked for a parser, as `gpuffn.text.marked` describes, and those tokens are spelled out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        markers: Mapping[str, int] | None = None,
    ) -> None:
        self._markers = {token: spelling for spelling, token in (markers or {}).items()}
        self._spellings = tuple(self._markers.values())
        self._longest = max(map(len, self._spellings), default=1)
        self._decode = tokenizer.text_of
        self._specials = tokenizer.special_spellings
        self._stop = tuple(stop)
        # A decoder drops the space at the start of a text, so new tokens are decoded after some earlier ones.
        endings = (list(prompt[-count:]) for count in range(1, _CONTEXT_TOKENS + 1) if prompt)
        self._opening = next((ids for ids in endings if "\ufffd" not in self._decode(ids)), [])
        self.restart()

    def restart(self) -> None:
        self._context = self._opening
        self._pending: list[int] = []
        self._held: list[_Held] = []
        self._recent = ""
        self.stop_string: str | None = None
        """The one that ended the text."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def _hold_decoded(self, final: bool) -> None:
        text = self._decode(self._context + self._pending)
        if text.endswith("\ufffd") and not final and len(self._pending) < _MAX_UNFINISHED_TOKENS:
            return
        known = self._decode(self._context)
        new = text[len(known) :] if text.startswith(known) else self._decode(self._pending)
        if new:
            self._context = self._pending
        self._pending = []
        for character in new:
            self._recent = (self._recent + character)[-self._longest :]
            marked = BREAK + character if self._recent.endswith(self._spellings) else character
            self._held.append(_Held(character, character, marked))

    def push(self, token: int) -> str:
        if token in self._specials:
            self._hold_decoded(final=True)
            self._held.append(_Held("", self._specials[token], self._markers.get(token, "")))
        elif token in self._markers:
            self._hold_decoded(final=True)
            self._held += [_Held(character, character, character) for character in self._markers[token]]
        else:
            self._pending.append(token)
            self._hold_decoded(final=False)
        return self._release(final=False)

    def flush(self) -> str:
        if self.stopped:
            return ""
        self._hold_decoded(final=True)
        return self._release(final=True)

    def _release(self, final: bool) -> str:
        cut = len(self._held)
        shown = ""
        spelled = ""
        for index in reversed(range(len(self._held) if self._stop else 0)):
            shown = self._held[index].shown + shown
            spelled = self._held[index].spelled + spelled
            endings = (shown, spelled) if self._held[index].shown else (spelled,)
            if met := [stop for stop in self._stop for ending in endings if ending.startswith(stop)]:
                cut = index
                self.stop_string = min(met, key=len)
            elif not (final or self.stopped) and any(
                stop.startswith(ending) for stop in self._stop for ending in endings
            ):
                cut = index
        released = self._held[:cut]
        self._held = self._held[cut:]
        return "".join(each.marked for each in released)

"""Text from tokens as they arrive."""

from collections.abc import Sequence

from gpuffn.llm.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
_MAX_UNFINISHED_TOKENS = 32  # far more than any character needs; what is still broken then will stay so


class TextStream:
    """Releases text only once it is final: no part of a character, and nothing that may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = tokenizer.core.decode, stop
        # A decoder drops the space at the start of a text, so new tokens are decoded after some earlier ones.
        endings = (list(prompt[-count:]) for count in range(1, _CONTEXT_TOKENS + 1) if prompt)
        self._context = next((ids for ids in endings if "\ufffd" not in self._decode(ids)), [])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def _decoded(self, final: bool) -> str:
        text: str = self._decode(self._context + self._pending)
        if text.endswith("\ufffd") and not final and len(self._pending) < _MAX_UNFINISHED_TOKENS:
            return ""
        known = self._decode(self._context)
        new = text[len(known) :] if text.startswith(known) else str(self._decode(self._pending))
        if new:
            self._context = self._pending
        self._pending = []
        return new

    def push(self, token: int) -> str:
        self._pending.append(token)
        return self._release(self._held + self._decoded(final=False), final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._held + self._decoded(final=True), final=True)

    def _release(self, text: str, final: bool) -> str:
        if found := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        earliest = len(text) if final else max(0, len(text) - max(map(len, self._stop), default=0))
        starts = (i for i in range(earliest, len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]

"""Stop strings in a chat. They end the answer, and never the thinking or a call."""

from collections.abc import Sequence

from gpuffn.text.replies import Piece, ReplyParser


class StoppingParser:
    """A parser whose answer ends before the first stop string. It holds back whatever may begin one."""

    def __init__(self, parser: ReplyParser, stop: Sequence[str]) -> None:
        self._parser = parser
        self._stop = stop
        self.restart()

    def restart(self) -> None:
        self._parser.restart()
        self._held = ""
        self.stop_string: str | None = None
        """The one that ended the answer."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def _first_stop(self, text: str) -> int | None:
        return min((start for stop in self._stop if (start := text.find(stop)) >= 0), default=None)

    def _release(self, count: int) -> list[Piece]:
        text = self._held[:count]
        self._held = self._held[count:]
        return [Piece("text", text)] if text else []

    def _stop_at(self, text: str) -> list[Piece]:
        """Ends the answer if `text`, which begins with what is held, has a stop string."""
        start = self._first_stop(text)
        if start is None:
            return []
        self.stop_string = min((stop for stop in self._stop if text.startswith(stop, start)), key=len)
        self._held = text
        return self._release(start)

    def feed(self, text: str, final: bool, is_cut: bool) -> list[Piece]:
        given: list[Piece] = []
        for piece in self._parser.feed(text, final, is_cut):
            if piece.kind == "text":
                self._held += piece.value
                given += self._stop_at(self._held)
            else:
                given += [*self._release(len(self._held)), piece]
            if self.stopped:
                return given
        given += self._stop_at(self._held + self._parser.trailing_space)
        if self.stopped:
            return given
        starts = (start for start in range(len(self._held)) if self._may_begin_stop(self._held[start:]))
        return given + self._release(len(self._held) if final else next(starts, len(self._held)))

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop)

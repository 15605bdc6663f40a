"""The one stream of events that every API's reply is a translation of."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from gpuffn.serve.job import Job
from gpuffn.text.replies import Piece


@dataclass(slots=True)
class Opened:
    """A stretch of text or of reasoning begins."""

    choice: int
    kind: str


@dataclass(slots=True)
class Wrote:
    """It has more of the open stretch, or a whole call."""

    choice: int
    piece: Piece


@dataclass(slots=True)
class Closed:
    choice: int
    kind: str
    text: str
    """All that the stretch had."""
    is_cut: bool = False


@dataclass(slots=True)
class Ended:
    choice: int
    reason: str
    """A completion's `finish_reason`."""


Event = Opened | Wrote | Closed | Ended


class _Choice:
    def __init__(self, index: int) -> None:
        self.index = index
        self.taken = 0
        self._open_kind: str | None = None
        self._texts: list[str] = []

    def close(self, is_cut: bool = False) -> Iterator[Event]:
        if self._open_kind:
            yield Closed(self.index, self._open_kind, "".join(self._texts), is_cut)
            self._open_kind = None
            self._texts = []

    def take(self, pieces: list[Piece]) -> Iterator[Event]:
        self.taken += len(pieces)
        for kind, run in itertools.groupby(pieces, attrgetter("kind")):
            if kind != self._open_kind:
                yield from self.close()
            if kind == "call":
                yield from (Wrote(self.index, piece) for piece in run)
                continue
            if not self._open_kind:
                self._open_kind = kind
                yield Opened(self.index, kind)
            self._texts.append("".join([piece.value for piece in run]))
            yield Wrote(self.index, Piece(kind, self._texts[-1]))


class EventReader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._choices = [_Choice(index) for index in range(len(job.generations))]

    def new_events(self) -> Iterator[Event]:
        """What has been written since the last call. Nothing comes before the prompts are scored."""
        if not all(each.finish_reason for each in self._job.scorings):
            return
        for choice, generation in zip(self._choices, self._job.generations, strict=True):
            yield from choice.take(generation.pieces[choice.taken :])

    def last_events(self) -> Iterator[Event]:
        """The rest, once the job is over. If it has failed, its error takes the place of the ends."""
        yield from self.new_events()
        self._job.require_success()
        for choice, generation in zip(self._choices, self._job.generations, strict=True):
            assert generation.finish_reason
            yield from choice.close(is_cut=generation.finish_reason == "length")
            yield Ended(choice.index, generation.finish_reason)

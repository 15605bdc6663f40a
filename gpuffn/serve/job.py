"""The sequences of one request, as the event loop and the engine's thread both see them."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Request, Scoring
from gpuffn.serve.protocol import RequestError


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int
    """So many of the prompt's came from the cache."""
    new: int


class Job:
    def __init__(
        self,
        generations: Sequence[Generation],
        scorings: Sequence[Scoring],
        *,
        choices: int,
        streams: bool,
        when_over: Callable[[], None],
    ) -> None:
        """Each prompt has `choices` generations in a row. Make it on the event loop."""
        self.generations = generations
        self.scorings = scorings
        self.requests: list[Request] = [*scorings, *generations]
        self.loop = asyncio.get_running_loop()
        self.first_token_at: float | None = None
        self._when_over: Callable[[], None] | None = when_over
        self._choices = choices
        self._streams = streams
        self._told_pieces = 0
        self._changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        """The loop has heard that all its sequences have ended, so their text is complete."""
        return self._when_over is None

    def cancel(self, error: Exception | None = None) -> None:
        for request in self.requests:
            request.cancel(error)

    def require_success(self) -> None:
        for request in self.requests:
            if request.error:
                raise RequestError.from_failure(request.error) from request.error

    @property
    def usage(self) -> Usage:
        stats = [generation.stats for generation in self.generations[:: self._choices]]
        return Usage(
            prompt=sum(each.prompt_tokens for each in stats),
            cached=0 if self.scorings else sum(each.cached_tokens for each in stats),
            new=sum(len(each.tokens) for each in self.generations),
        )

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def changed_or_due(self, deadline: float) -> None:
        """`deadline` is a time of the loop's clock. A bare timer costs a token far less than `asyncio.timeout` would."""
        timer = self.loop.call_at(deadline, self._changed.set)
        await self.changed()
        timer.cancel()

    def wake(self, is_over: bool) -> None:
        """Call this on the event loop."""
        if is_over and (when_over := self._when_over):
            self._when_over = None  # It refers to this job, and that cycle would keep the request's images in memory.
            when_over()
        self._changed.set()

    # The engine's thread calls the rest, after a step.

    def is_done(self) -> bool:
        for request in self.requests:  # noqa: SIM110 (a generator costs several times as much)
            if not request.finish_reason:
                return False
        return True

    def has_first_token_now(self) -> bool:
        if self.first_token_at is not None or not any(each.has_output for each in self.generations):
            return False
        self.first_token_at = time.perf_counter()
        return True

    def has_new_text(self) -> bool:
        """Whether a stream has pieces that the loop has not been told of. It then counts as told."""
        if not self._streams:
            return False
        told = self._told_pieces
        self._told_pieces = sum([len(each.pieces) for each in self.generations])
        return self._told_pieces > told

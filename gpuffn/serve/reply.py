"""How a job's events reach a client, whole or streamed. A subclass only translates them into its API's JSON."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.concurrency import run_in_threadpool

from gpuffn.serve.events import Event, EventReader
from gpuffn.serve.job import Job
from gpuffn.serve.json_text import Json, json_text, short_json_text
from gpuffn.serve.protocol import RequestError

KEEP_ALIVE_SECONDS = 15.0
"""Proxies and clients drop a stream that is silent for long, as ours would be during a long prompt or a tool call."""
_COMMENT = ": keep-alive\n\n"


class Reply(ABC):
    """Whatever takes longer for a larger request runs in a thread, so that the event loop serves other clients."""

    has_large_events = False
    last_line = ""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._reader = EventReader(job)

    def opening(self) -> Iterable[Json]:
        """What a stream starts with."""
        return ()

    @abstractmethod
    def translate(self, event: Event) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]:
        """What follows the last event of a stream."""
        return ()

    @abstractmethod
    def failure(self, error: RequestError) -> Json:
        """What ends a stream that fails."""

    @abstractmethod
    def whole_body(self) -> Json:
        """The reply that is not streamed. The job is over."""

    def translate_all(self) -> None:
        """For a whole reply that is what its events add up to."""
        for _ in self._translated(self._reader.last_events()):
            pass

    def line(self, body: Json, text: str) -> str:
        """One server-sent event, whose `body` is `text` in JSON."""
        return f"event: {body['type']}\ndata: {text}\n\n"

    def _translated(self, events: Iterable[Event]) -> Iterator[Json]:
        for event in events:
            yield from self.translate(event)

    def _lines(self, bodies: Iterable[Json]) -> str:
        return "".join([self.line(body, json_text(body)) for body in bodies])

    def _last_lines(self) -> str:
        lines = []
        try:
            for body in self._translated(self._reader.last_events()):
                lines.append(self._lines([body]))
        except RequestError as error:
            return "".join([*lines, self._lines([self.failure(error)])])
        return "".join([*lines, self._lines(self.closing()), self.last_line])

    async def whole(self) -> str:
        while not self.job.is_over:
            await self.job.changed()
        return await run_in_threadpool(lambda: json_text(self.whole_body()))

    async def stream(self) -> AsyncIterator[str]:
        yield await run_in_threadpool(lambda: self._lines(self.opening()))
        clock = self.job.loop.time
        deadline = clock() + KEEP_ALIVE_SECONDS
        while not self.job.is_over:
            await self.job.changed_or_due(deadline)
            bodies = self._translated(self._reader.new_events())
            if self.has_large_events:
                lines = await run_in_threadpool(self._lines, bodies)
            else:  # Plain text takes less time than handing it to a thread would.
                lines = "".join([self.line(body, short_json_text(body)) for body in bodies])
            if lines or clock() >= deadline:
                yield lines or _COMMENT
                deadline = clock() + KEEP_ALIVE_SECONDS
        yield await run_in_threadpool(self._last_lines)

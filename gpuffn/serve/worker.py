"""A thread that runs the engine for the requests of an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator, Sequence

from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Request, Scoring
from gpuffn.errors import Error
from gpuffn.llm.cache_budget import CacheBudget
from gpuffn.runtime.device import Device
from gpuffn.serve.log import LOG
from gpuffn.serve.protocol import RequestError
from gpuffn.text.replies import Piece

_STOPPING = "The server is shutting down"


class Job:
    """The sequences of one request."""

    def __init__(self, generations: Sequence[Generation], scorings: Sequence[Scoring]) -> None:
        self.generations = generations
        self.scorings = scorings
        self.requests: list[Request] = [*scorings, *generations]
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return all(request.finish_reason for request in self.requests)

    def notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def cancel(self, error: Exception | None = None) -> None:
        for request in self.requests:
            request.cancel(error)

    def finish_reasons(self) -> list[str | None]:
        """It raises if any of its sequences has failed."""
        for error in (request.error for request in self.requests if request.error):
            raise RequestError.from_failure(error) from error
        return [generation.finish_reason for generation in self.generations]

    def usage(self, choices: int = 1) -> tuple[int, int, int]:
        """The tokens of the prompts, those of them that were cached, and the new ones."""
        stats = [generation.stats for generation in self.generations[::choices]]
        cached = 0 if self.scorings else sum(each.cached_tokens for each in stats)
        return sum(each.prompt_tokens for each in stats), cached, sum(len(each.tokens) for each in self.generations)

    async def pieces(self) -> AsyncIterator[tuple[int, list[Piece]]]:
        """(index, new pieces) until all the sequences have ended. None comes before the prompts are scored."""
        taken = [0] * len(self.generations)
        done = False
        while not done:
            await self._changed.wait()
            self._changed.clear()
            done = self.is_done  # before the text is read, or the last of it could be missed
            for index, generation in enumerate(
                self.generations if all(each.finish_reason for each in self.scorings) else ()
            ):
                if pieces := generation.pieces[taken[index] :]:
                    taken[index] += len(pieces)
                    yield index, pieces


class Worker:
    def __init__(
        self, device: Device, capacity: int, engine: Engine | None = None, budget: CacheBudget | None = None
    ) -> None:
        """`capacity` is the most that may run or wait. A server that has only encoders has no engine."""
        if engine and budget:
            engine.set_limits(budget.limits, budget.nbytes)
        self._device = device
        self._engine = engine
        self._budget = budget
        self.capacity = capacity
        self._encoding = 0
        self._jobs: list[Job] = []
        self._condition = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="gpuffn engine", daemon=True)

    @property
    def has_lost_its_device(self) -> bool:
        return self._device.guard.is_lost

    @property
    def sequences(self) -> int:
        """Running or waiting."""
        return self._encoding + sum(not each.finish_reason for job in self._jobs for each in job.generations)

    def require_room(self, count: int) -> None:
        if self._stopping:
            raise RequestError(503, _STOPPING)
        if count > self.capacity:
            raise RequestError(400, f"A request may have at most {self.capacity} answers, got {count}")
        if self.sequences + count > self.capacity:
            raise RequestError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """One in the queue, for a request that an encoder runs."""
        self.require_room(1)
        self._encoding += 1
        try:
            yield
        finally:
            self._encoding -= 1

    def submit(self, generations: Sequence[Generation], scorings: Sequence[Scoring]) -> Job:
        assert self._engine and self._budget
        for generation in generations:
            self._budget.fit(generation)
        with self._condition:
            self.require_room(len(generations))
            for request in (job := Job(generations, scorings)).requests:
                self._engine.submit(request)
            self._jobs = [*self._jobs, job]
            self._condition.notify()
        return job

    def refuse_all(self) -> None:
        """End the requests that are left, without waiting for the step that is running."""
        with self._condition:
            self._stopping = True
            self._condition.notify()
        for job in self._jobs:
            job.cancel(RequestError(503, _STOPPING))
            job.notify()

    def _step(self, jobs: list[Job]) -> None:
        """A step that fails costs the requests that were running, and none that wait."""
        assert self._engine
        try:
            failure = self._engine.step()
        except Exception as error:
            failure = error
            for job in jobs:
                job.cancel(error)
        if failure:
            LOG.error("A step failed: %s", failure, exc_info=None if isinstance(failure, Error) else failure)

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._jobs or self._stopping)
                if self._stopping:
                    return
                jobs = self._jobs
            self._step(jobs)
            finished = [job for job in jobs if job.is_done]  # before they are told, so that each hears of its end
            for job in jobs:
                job.notify()
            with self._condition:
                self._jobs = [job for job in self._jobs if job not in finished]

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self.refuse_all()
        self._thread.join()
        if self._engine:
            self._engine.settle()

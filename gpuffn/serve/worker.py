"""A thread that runs the engine for the requests of an event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence

from gpuffn.engine.batch import Budget
from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.errors import Error
from gpuffn.serve.protocol import RequestError

_log = logging.getLogger("gpuffn.serve")
_STOPPING = "The server is shutting down"


class Job:
    """The sequences of one request."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()

    @property
    def is_done(self) -> bool:
        return all(generation.finish_reason for generation in self.generations)

    def notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def cancel(self, error: Exception | None = None) -> None:
        for generation in self.generations:
            generation.cancel(error)

    async def text(self) -> AsyncIterator[tuple[int, str]]:
        """(index, new text) until all the sequences have ended."""
        taken, done = [0] * len(self.generations), False
        while not done:
            await self._changed.wait()
            self._changed.clear()
            done = self.is_done  # before the text is read, or the last of it could be missed
            for index, generation in enumerate(self.generations):
                if pieces := generation.pieces[taken[index] :]:
                    taken[index] += len(pieces)
                    yield index, "".join(pieces)


class Worker:
    def __init__(self, engine: Engine, budget: Budget, queue: int) -> None:
        """Beside the sequences that run, `queue` more may wait."""
        engine.set_limits(budget.limits, budget.nbytes)
        self._engine, self._budget, self.capacity = engine, budget, budget.limits.sequences + queue
        self._jobs: list[Job] = []
        self._condition, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="gpuffn engine", daemon=True)

    @property
    def has_lost_its_device(self) -> bool:
        return self._engine.runner.device.guard.is_lost

    @property
    def sequences(self) -> int:
        """Running or waiting."""
        return sum(not generation.finish_reason for job in self._jobs for generation in job.generations)

    def require_room(self, count: int) -> None:
        if self._stopping:
            raise RequestError(503, _STOPPING)
        if count > self.capacity:
            raise RequestError(400, f"A request may have at most {self.capacity} prompts, got {count}", "prompt")
        if self.sequences + count > self.capacity:
            raise RequestError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")

    def submit(self, generations: Sequence[Generation]) -> Job:
        for generation in generations:
            self._budget.fit(generation)
        with self._condition:
            self.require_room(len(generations))
            for generation in generations:
                self._engine.submit(generation)
            self._jobs = [*self._jobs, job := Job(generations)]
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
        try:
            failure = self._engine.step()
        except Exception as error:
            failure = error
            for job in jobs:
                job.cancel(error)
        if failure:
            _log.error("A step failed: %s", failure, exc_info=None if isinstance(failure, Error) else failure)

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
        self._engine.settle()

"""A thread that runs the scheduler for the requests of an event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence

from gpuffn.engine.generation import Generation
from gpuffn.engine.scheduler import Scheduler
from gpuffn.errors import DeviceError
from gpuffn.serve.protocol import RequestError

_log = logging.getLogger("gpuffn.serve")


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


class Engine:
    def __init__(self, scheduler: Scheduler, queue: int) -> None:
        self._scheduler, self.capacity = scheduler, scheduler.runner.slots + queue
        self._jobs: list[Job] = []
        self._condition, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="gpuffn engine", daemon=True)
        self.is_healthy = True

    @property
    def sequences(self) -> int:
        """Running or waiting."""
        return sum(not generation.finish_reason for job in self._jobs for generation in job.generations)

    def require_room(self, count: int) -> None:
        if count > self.capacity:
            raise RequestError(400, f"A request may have at most {self.capacity} prompts, got {count}", "prompt")
        if self.sequences + count > self.capacity:
            raise RequestError(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")

    def submit(self, generations: Sequence[Generation]) -> Job:
        with self._condition:
            self.require_room(len(generations))
            self._scheduler.waiting.extend(generations)
            self._jobs = [*self._jobs, job := Job(generations)]
            self._condition.notify()
        return job

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._jobs or self._stopping)
                if self._stopping:
                    self._scheduler.settle()
                    return
                jobs = self._jobs
            try:
                self._scheduler.step()
                self.is_healthy = True
            except Exception as error:
                _log.exception("A step failed")
                self.is_healthy = False
                for job in jobs:
                    job.cancel(DeviceError(f"The model failed: {error}"))
            finished = [job for job in jobs if job.is_done]  # before they are told, so that each hears of its end
            for job in jobs:
                job.notify()
            with self._condition:
                self._jobs = [job for job in self._jobs if job not in finished]

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        with self._condition:
            self._stopping = True
            self._condition.notify()
        self._thread.join()

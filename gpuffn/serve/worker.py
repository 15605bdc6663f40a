"""A thread that runs one model's engine for the requests of an event loop."""

import contextlib
import threading
import time
from collections.abc import Sequence

from gpuffn.engine.engine import Engine
from gpuffn.errors import Error
from gpuffn.llm.cache_budget import CacheBudget
from gpuffn.serve.job import Job
from gpuffn.serve.log import LOG

WAKE_SECONDS = 0.005
"""Tokens that come sooner than this after an event wait for the next one, since an event costs more than a token."""


def _wake(with_news: Sequence[Job], done: Sequence[Job]) -> None:
    for job in with_news:
        job.wake(is_over=False)
    for job in done:
        job.wake(is_over=True)


class Worker:
    def __init__(self, engine: Engine, budget: CacheBudget) -> None:
        engine.set_limits(budget.limits, budget.nbytes)
        self.engine = engine
        self.budget = budget
        self.jobs: list[Job] = []
        """The list is replaced and never changed, so any thread may read it."""
        self._woken_at = 0.0
        self._condition = threading.Condition()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="gpuffn engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        for generation in job.generations:
            self.budget.fit(generation)
        with self._condition:
            for request in job.requests:
                self.engine.submit(request)
            self.jobs = [*self.jobs, job]
            self._condition.notify()

    def stop(self) -> None:
        """Wait for the step that is running."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify()
        self._thread.join()
        self.engine.settle()

    def _step(self, jobs: Sequence[Job]) -> None:
        """A step that fails costs the requests that were running, and none that wait."""
        try:
            failure = self.engine.step()
        except Exception as error:
            failure = error
            for job in jobs:
                job.cancel(error)
        if failure:
            LOG.error("A step failed: %s", failure, exc_info=None if isinstance(failure, Error) else failure)

    def _report(self, jobs: Sequence[Job]) -> None:
        """Tell the event loop what the step has brought, with one call for all the jobs."""
        done = [job for job in jobs if job.is_done()]
        started = [job for job in jobs if job.has_first_token_now()]
        if done:
            with self._condition:
                self.jobs = [job for job in self.jobs if job not in done]
        now = time.perf_counter()
        if not (done or started or now - self._woken_at >= WAKE_SECONDS):
            return
        with_news = [job for job in jobs if job.has_new_text()]
        if with_news or done:
            self._woken_at = now
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                jobs[0].loop.call_soon_threadsafe(_wake, with_news, done)

    def _run(self) -> None:
        while not self._is_stopping:
            if jobs := self.jobs:
                self._step(jobs)
                self._report(jobs)
                if not self.jobs:
                    self._step(())  # The engine then gives back the blocks of the last requests.
            else:
                with self._condition:
                    self._condition.wait_for(lambda: self.jobs or self._is_stopping)

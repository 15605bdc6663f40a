"""One loop for every way of using a model: a scheduler, a runner, and recovery from whatever stops them."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from gpuffn.engine.isolation import isolated
from gpuffn.engine.limits import Limits
from gpuffn.engine.options import unknown_lora
from gpuffn.engine.request import Request
from gpuffn.engine.runner import Runner
from gpuffn.engine.sampler import PendingOutputs
from gpuffn.engine.scheduler import Scheduler
from gpuffn.engine.step import Chunk, Step
from gpuffn.errors import NumericalError, OutOfMemoryError, StateError
from gpuffn.kernels.sampling import NO_TOKEN
from gpuffn.nn.cache import Group
from gpuffn.runtime.process import require_first_process

T = TypeVar("T")
CLOSED = "This model has been closed"


class Drafter(Protocol):
    def is_due(self, running: list[Request]) -> bool:
        """Whether to wait for the latest tokens, so that drafts can follow them."""

    def propose(self, running: list[Request]) -> None:
        """Set the `drafts` of some of the running requests."""


class Engine:
    """The engine has no thread of its own: whoever wants a result calls `step` until it is there."""

    def __init__(self, runner: Runner, limits: Limits, drafter: Drafter | None = None) -> None:
        self._runner: Runner | None = runner
        self.limits = limits
        self._drafter = drafter
        self._ceilings: Mapping[Group, int] = {}
        """The device had no memory for more blocks than these."""
        self._arrivals: deque[Request] = deque()
        self._requests: dict[Request, None] = {}
        self._in_flight: tuple[Step, PendingOutputs] | None = None
        """This step has been queued, and its outputs have not been read."""
        self._lock = threading.RLock()
        self._is_busy = False
        self._was_stopped = False
        """The last call did not get to its end, so the next one must recover."""
        self._is_torn = False
        """The scheduler was stopped halfway through a change, and cannot be trusted."""
        self._start_afresh()

    @property
    def runner(self) -> Runner:
        if not self._runner:
            raise StateError(CLOSED)
        return self._runner

    def submit(self, request: Request) -> None:
        """Queue a request. Any thread may call this at any time."""
        self._arrivals.append(request)

    def step(self) -> Exception | None:
        """Queue a step, and then read the previous one. A failure ends the requests that were running, and is returned."""
        return self._guarded(self._step)

    def settle(self) -> None:
        """Read the outputs that are still on their way."""
        if self._runner:
            self._guarded(self._settle)

    def finish(self, request: Request) -> None:
        """Run a request to its end. Its error, if any, is the caller's to raise."""
        try:
            self.submit(request)
            while not request.finish_reason:
                self.step()
            self.settle()
        finally:
            request.cancel()

    def set_limits(self, limits: Limits, budget: int | None = None) -> None:
        """Change the scheduler's limits. A cache that is over `budget` bytes already is emptied."""

        def change() -> None:
            self._settle()
            self.limits = limits
            if budget is not None and self.runner.cache.nbytes > budget:
                self._bookkeeping(self._empty)
            self._bookkeeping(lambda: self.scheduler.set_limits(self._capped_limits()))

        self.exclusively(change)

    def close(self) -> None:
        with self._lock:
            self._require_not_busy()
            for request in [*self._requests, *self._arrivals]:
                request.cancel(StateError(CLOSED))
            self._runner = None
            self._drafter = None
            self._in_flight = None

    def _require_not_busy(self) -> None:
        if self._is_busy:
            raise StateError("A model cannot be used from within one of its own steps, as by a logits_hook")

    def exclusively(self, work: Callable[[], T]) -> T:
        """Call `work` under the lock. Ctrl-C may end it anywhere, and any handler too, so the next caller recovers."""
        require_first_process()
        with self._lock:
            self._require_not_busy()
            self.runner  # noqa: B018 (This raises if the engine is closed.)
            try:
                self._is_busy = True
                if self._was_stopped:
                    self._recover()
                self._was_stopped = True
                result = isolated(work)
                self._was_stopped = False
            finally:
                self._is_busy = False
        return result

    def _guarded(self, work: Callable[[], None]) -> Exception | None:
        """Call `work`. If it fails, end the running requests with its error, and return that error."""

        def attempt() -> Exception | None:
            try:
                work()
            except Exception as error:
                running = self.scheduler.running
                if not running:
                    raise
                for request in running:
                    request.cancel(error)
                self._recover()
                return error
            return None

        return self.exclusively(attempt)

    def _bookkeeping(self, work: Callable[[], T]) -> T:
        """Call `work`, which changes the scheduler. Only here does Ctrl-C cost the contents of the cache."""
        self._is_torn = True
        result = work()
        self._is_torn = False
        return result

    def _capped_limits(self) -> Limits:
        blocks = {group: min(most, self._ceilings.get(group, most)) for group, most in self.limits.blocks.items()}
        return self.limits._replace(blocks=blocks)

    def _start_afresh(self) -> None:
        self._in_flight = None
        self.scheduler = Scheduler(self._capped_limits(), self.runner.cache.long_after, self.runner.cache.sizes)
        self.scheduler.waiting.extend(self._requests)

    def _empty(self) -> None:
        self.runner.free()
        self._start_afresh()

    def _recover(self) -> None:
        """Nobody knows how far the queue got. Each request goes on from the tokens that it has."""
        self._in_flight = None
        for request in self._requests:
            request.drafts = []
            request.repair()
        self._bookkeeping(self._start_afresh if self._is_torn else self.scheduler.rewind)

    def _schedule(self) -> Step:
        while self._arrivals:
            request = self._arrivals[0]  # It is removed last, so that Ctrl-C cannot lose it.
            if request.lora is not None and request.lora not in self.runner.loras:
                request.cancel(unknown_lora(request.lora, self.runner.loras))  # In a step it would fail the others too.
            elif request not in self._requests:
                self._requests[request] = None
                self.scheduler.waiting.append(request)
            self._arrivals.popleft()
        self._requests = {request: None for request in self._requests if not request.finish_reason}
        return self.scheduler.schedule()

    def _must_read_first(self) -> bool:
        """A first token is read at once, so that it is not late and later steps are timed whole."""
        if self._in_flight:
            step, _ = self._in_flight
            for chunk in step.chunks:
                draws_first_token = chunk.outputs and not chunk.request.has_output
                if draws_first_token or chunk.drafts:
                    return True
        return bool(self._drafter and self._drafter.is_due(self.scheduler.running))

    def _step(self) -> None:
        if self._must_read_first():
            self._settle()
        if self._drafter and not self._in_flight:
            self._drafter.propose(self.scheduler.running)
        step = self._bookkeeping(self._schedule)
        if not self._grow_cache():
            return
        if step.copies:
            self.runner.copy(step.copies)
        if step.chunks:
            pending_outputs = self.runner.run(step.chunks, self._settle)
            for request in self.runner.failed:
                self._bookkeeping(functools.partial(self.scheduler.spoil, request))
            self._in_flight = (step, pending_outputs)
        else:
            self._settle()

    def _grow_cache(self) -> bool:
        """Give the device's cache the blocks that the scheduler counts on.

        Where the device has no more memory, start again with the present size for a limit, and return False.
        """
        held = dict(self.runner.cache.sizes)
        try:
            self.runner.grow({pool.group: pool.size for pool in self.scheduler.pools})
        except OutOfMemoryError:
            could_wait = any(0 < held[pool.group] < min(pool.size, pool.limit) for pool in self.scheduler.pools)
            self._is_torn = True
            if could_wait:
                self._ceilings = held
            self.runner.free()
            if not could_wait:
                raise
            self._bookkeeping(self._start_afresh)
            return False
        return True

    def _settle(self) -> None:
        if not self._in_flight:
            return
        step, pending_outputs = self._in_flight
        self._in_flight = None
        outputs = pending_outputs()
        for chunk, chunk_outputs in zip(step.chunks, outputs, strict=True):
            if NO_TOKEN in [output.token for output in chunk_outputs]:
                self._on_nan(chunk)
        self._bookkeeping(lambda: self.scheduler.update(step, outputs))

    def _on_nan(self, chunk: Chunk) -> None:
        """Attention carries a NaN to earlier positions of a step, which others may share. So the request is tried alone."""
        request = chunk.request
        if self.scheduler.is_spoiled(request):
            return
        has_overflowed = self.runner.cache.has_overflowed(chunk.tables, range(chunk.start, chunk.end))
        if has_overflowed and (request.is_retry or request.shows_nan):
            request.cancel(NumericalError("A key or a value of this model is over 65,504, and overflows the f16 cache"))
        elif request.shows_nan:
            return
        elif request.is_retry:
            request.cancel(NumericalError("The model's logits are NaN or infinite: its weights may be damaged"))
        request.is_retry = True
        self._bookkeeping(lambda: self.scheduler.spoil(request))

"""Running many requests to their ends."""

import traceback
from collections import deque
from collections.abc import Sequence

from gpuffn import checks
from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.engine.limits import DEFAULT_CACHE_BUDGET, Limits
from gpuffn.engine.request import Request
from gpuffn.engine.runner import Runner
from gpuffn.errors import ArgumentError
from gpuffn.llm.plan import USUAL_CONTEXT
from gpuffn.progress import progress_bar
from gpuffn.runtime.block import Block


class Budget:
    """The cache for up to `sequences` of up to `length` tokens, in `nbytes`. The default always holds one."""

    def __init__(self, runner: Runner, sequences: int, length: int, nbytes: int | None) -> None:
        sizing, self.nbytes = runner.sizing, None if nbytes is None else checks.integer("cache_budget", nbytes)
        self._sizing = sizing
        budget = self.nbytes or max(DEFAULT_CACHE_BUDGET, sizing.one_sequence(length))
        self.longest = sizing.longest(budget, length)
        self._require(min(length, USUAL_CONTEXT))
        blocks = sizing.within(budget, sequences, self.longest)
        if nbytes is None:
            blocks = {group: max(most, blocks[group]) for group, most in sizing.blocks(1, runner.context).items()}
        self.limits: Limits = runner.limits(sequences, blocks)

    def _require(self, length: int) -> None:
        if length > self.longest:
            raise ArgumentError(
                f"cache_budget must hold a sequence of {length} tokens, {self._sizing.one_sequence(length):,} bytes, "
                f"got {self.nbytes:,}"
            )

    def fit(self, generation: Generation) -> None:
        """End it where it would outgrow the whole cache."""
        self._require(min(generation.limit, generation.prompt_length + 1))
        generation.limit_to(self.longest)


class _Limited(Block[None]):
    def __init__(self, engine: Engine, budget: Budget, usual: Limits) -> None:
        self._engine = engine
        self._budget = budget
        self._usual = usual

    def _begin(self) -> None:
        self._engine.set_limits(self._budget.limits, self._budget.nbytes)

    def _end(self, has_failed: bool) -> None:
        self._engine.set_limits(self._usual)


def limited(engine: Engine, budget: Budget, usual: Limits) -> Block[None]:
    """A block in which the engine has the limits of `budget`."""
    return _Limited(engine, budget, usual)


def detached(error: Exception) -> Exception:
    """With its traceback as a note, since the frames would keep the whole cache alive."""
    if error.__traceback__:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    causes: list[BaseException] = [error]
    for each in causes:
        each.__traceback__ = None
        causes += [cause for cause in (each.__cause__, each.__context__) if cause and cause not in causes]
    return error


def run_all(engine: Engine, requests: Sequence[Request], progress: bool, keeps_going: bool = False) -> None:
    """The first error is raised at once, unless it `keeps_going`."""
    remaining, active = deque(requests), list[Request]()
    try:
        with progress_bar("Generating", len(requests), progress) as advance:
            while remaining or active:
                while remaining and len(active) <= engine.limits.sequences:  # one more, to see what it shares
                    active.append(remaining.popleft())
                    engine.submit(active[-1])
                engine.step()
                for error in (request.error for request in active if request.error):
                    if not keeps_going:
                        raise error
                    detached(error)
                unfinished = [request for request in active if not request.finish_reason]
                advance(len(active) - len(unfinished))
                active = unfinished
        engine.settle()
    finally:
        for request in active:
            request.cancel()

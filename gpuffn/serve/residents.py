"""A model that is on the GPU, with what runs its requests."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gpuffn.llm.cache_budget import CacheBudget
from gpuffn.llm.encoder import Encoder
from gpuffn.llm.model import Model
from gpuffn.serve.worker import Worker

_BRIEF_TURN_SECONDS = 1e-4


class Sizes(NamedTuple):
    """What each model of a server may take."""

    parallel: int
    cache_budget: int | None = None


class Resident:
    def __init__(self, model: Model | Encoder, sizes: Sizes, is_companion: bool = False) -> None:
        self.model = model
        self.is_companion = is_companion
        self.turn = asyncio.Lock()
        """An encoder's requests take turns."""
        self.worker = None
        if isinstance(model, Model):
            room = model.plan.room(model.context, sizes.parallel)
            budget = CacheBudget(model.engine.runner, sizes.parallel, model.context, sizes.cache_budget, room)
            self.worker = Worker(model.engine, budget)

    def __str__(self) -> str:
        if not self.worker:
            return f"texts of up to {self.model.context:,} tokens"
        budget = self.worker.budget
        return f"up to {budget.limits.sequences} sequences at once, of up to {budget.longest:,} tokens"

    def close(self) -> None:
        """Wait for the step that is running, and free the model's memory."""
        if self.worker:
            self.worker.stop()
            self.worker = None
        self.model.close()
        gc.collect()  # A model's parts refer to each other, and the command line collects only seldom.
        device = self.model.device
        device.spares.release_all()
        device.synchronize()  # A buffer is freed only once the work that uses it is done.


@contextlib.contextmanager
def in_brief_turns() -> Iterator[None]:
    """A step gives up Python's lock many times. By default, a thread that loads would keep it for 5 ms each time."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_BRIEF_TURN_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)

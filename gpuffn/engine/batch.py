"""Running many sequences to their ends."""

from collections import deque
from collections.abc import Sequence

from gpuffn import checks
from gpuffn.engine.generation import Generation
from gpuffn.engine.plan import Plan
from gpuffn.engine.scheduler import Scheduler
from gpuffn.errors import ArgumentError
from gpuffn.progress import progress_bar

DEFAULT_CACHE_BUDGET = 1 << 30


def slot_count(plan: Plan, length: int, most: int, cache_budget: int | None) -> int:
    """How many sequences of `length` tokens the budget holds. The default one always holds one."""
    each = plan.estimate(length).kv_cache
    if cache_budget is None:
        cache_budget = max(DEFAULT_CACHE_BUDGET, each)
    elif checks.integer("cache_budget", cache_budget) < each:
        raise ArgumentError(
            f"cache_budget must hold a sequence of {length} tokens, {each:,} bytes, got {cache_budget:,}"
        )
    return min(most, cache_budget // each, plan.decoder.max_sequences)


def run_all(scheduler: Scheduler, generations: Sequence[Generation], progress: bool) -> None:
    remaining, active = deque(generations), list[Generation]()
    with progress_bar("Generating", len(generations), progress) as advance:
        while remaining or active:
            while remaining and len(active) < scheduler.runner.slots:
                active.append(remaining.popleft())
                scheduler.waiting.append(active[-1])
            scheduler.step()
            unfinished = [generation for generation in active if not generation.finish_reason]
            advance(len(active) - len(unfinished))
            active = unfinished
        scheduler.settle()

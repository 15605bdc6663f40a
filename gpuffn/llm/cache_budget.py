"""How much cache a batch or a server gets."""

from gpuffn import checks
from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.engine.limits import DEFAULT_CACHE_BUDGET, CacheSizing, Limits
from gpuffn.engine.runner import Runner
from gpuffn.errors import ArgumentError
from gpuffn.llm.memory_limit import Room
from gpuffn.llm.plan import USUAL_CONTEXT
from gpuffn.runtime.block import Block


def _too_small(sizing: CacheSizing, length: int, nbytes: int | None) -> ArgumentError:
    return ArgumentError(
        f"cache_budget must hold a sequence of {length} tokens, {sizing.one_sequence(length):,} bytes, got {nbytes:,}"
    )


def require_enough(sizing: CacheSizing, length: int, nbytes: int) -> None:
    """Refuse what `CacheBudget` would, before there is a model."""
    needed = min(length, USUAL_CONTEXT)
    if sizing.one_sequence(needed) > nbytes:
        raise _too_small(sizing, needed, nbytes)


class CacheBudget:
    """The cache for up to `sequences` of up to `length` tokens, in `nbytes`. The default always holds one sequence.

    `room` is what the model's `gpu_memory` leaves, and lowers both.
    """

    def __init__(
        self, runner: Runner, sequences: int, length: int, nbytes: int | None, room: Room | None = None
    ) -> None:
        sizing = runner.sizing
        self._sizing = sizing
        self.nbytes = None if nbytes is None else checks.integer("cache_budget", nbytes)
        budget = self.nbytes or max(DEFAULT_CACHE_BUDGET, sizing.one_sequence(length))
        if room:
            sequences = min(sequences, room.sequences)
            budget = min(budget, room.cache_bytes)
        self.longest = sizing.longest(budget, length)
        self._require(min(length, USUAL_CONTEXT))
        blocks = sizing.within(budget, sequences, self.longest)
        if nbytes is None:
            whole_context = sizing.blocks(1, runner.context)
            blocks = {group: max(count, whole_context[group]) for group, count in blocks.items()}
        if room:
            if sizing.nbytes(blocks) > room.cache_bytes:  # Only the whole context can have taken it there.
                blocks = sizing.within(room.cache_bytes, sequences, runner.context)
            self.nbytes = min(self.nbytes or room.cache_bytes, room.cache_bytes)
        self.limits: Limits = runner.limits(sequences, blocks)

    def _require(self, length: int) -> None:
        if length > self.longest:
            raise _too_small(self._sizing, length, self.nbytes)

    def fit(self, generation: Generation) -> None:
        """Make `generation` end where it would outgrow the whole cache."""
        self._require(min(generation.limit, generation.prompt_length + 1))
        generation.limit_to(self.longest)


class _Limited(Block[None]):
    def __init__(self, engine: Engine, budget: CacheBudget, usual: Limits) -> None:
        self._engine = engine
        self._budget = budget
        self._usual = usual

    def _begin(self) -> None:
        self._engine.set_limits(self._budget.limits, self._budget.nbytes)

    def _end(self, has_failed: bool) -> None:
        self._engine.set_limits(self._usual)


def limited(engine: Engine, budget: CacheBudget, usual: Limits) -> Block[None]:
    """Return a `with` block in which the engine has the limits of `budget`, and after which it has the `usual` ones."""
    return _Limited(engine, budget, usual)

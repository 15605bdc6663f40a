"""Keeping a model within some of the GPU's memory: which weights leave it, and how far the cache may grow."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpuffn.errors import OutOfMemoryError
from gpuffn.llm.dry_run import readable
from gpuffn.llm.host_weights import Movable
from gpuffn.runtime.reservations import BLOCK_BYTES, fits

_LOGITS_BYTES = 96 << 20  # `score` and `logits` keep many rows of logits, and each graph has its parameters.
_BATCH_BYTES = 64 << 20  # A split leaves this much for the scratch memory of a batch.


class Buffers(Protocol):
    """A plan, as the sizes of the buffers that its model has on the GPU."""

    moved: Sequence[Movable]

    def weight_buffers(self, moved: Sequence[Movable]) -> list[int]: ...

    def scratch_buffers(self, context: int, sequences: int) -> list[int]: ...

    def cache_buffers(self, tokens: int, sequences: int) -> list[int]: ...


class Companion(NamedTuple):
    """Another model within the same limit, such as a draft. None of its weights move for that."""

    plan: Buffers
    context: int | None = None
    """With None it has the context of the first model."""


class Room(NamedTuple):
    """The most that a batch may have."""

    sequences: int
    cache_bytes: int


class MemoryLimit:
    """`nbytes` for the model `name` and its companions."""

    def __init__(self, nbytes: int, name: str, companions: Sequence[Companion] = ()) -> None:
        self.nbytes = nbytes
        self._name = name
        self._companions = companions
        self._most_sequences = 1
        """Scratch memory is kept, so the largest batch so far decides how much of it there is."""

    def _scratch(self, plan: Buffers, context: int, sequences: int) -> list[int]:
        """The companions' weights count among it, since they are as fixed."""
        buffers = plan.scratch_buffers(context, sequences)
        for other, own_context in self._companions:
            buffers += other.weight_buffers(other.moved) + other.scratch_buffers(own_context or context, 1)
        return buffers

    def _caches(self, plan: Buffers, tokens: int, sequences: int) -> list[int]:
        """The model's own come first."""
        buffers = plan.cache_buffers(tokens, sequences)
        for other, own_context in self._companions:
            buffers += other.cache_buffers(own_context or tokens, 1)
        return buffers

    def _fits(self, fixed: Sequence[int], caches: Sequence[int], spare: int = 0) -> bool:
        outgrown = min(BLOCK_BYTES, sum(caches) // 2)  # A cache doubles, and its old buffers leave holes.
        return fits([*fixed, *caches], self.nbytes, passing=[outgrown, _LOGITS_BYTES, spare])

    def split(
        self, plan: Buffers, movable: Sequence[Movable], contexts: range, sequences: int
    ) -> tuple[Sequence[Movable], int]:
        """The fewest weights that must move for the first of `contexts`, and the longest context that then fits."""
        scratch = self._scratch(plan, contexts[-1], sequences)
        caches = self._caches(plan, contexts[0], sequences)
        for count in range(len(movable) + 1):
            fixed = plan.weight_buffers(movable[:count]) + scratch
            if self._fits(fixed, caches, _BATCH_BYTES):
                break
        else:
            parts = {"weights": sum(plan.weight_buffers(movable)), "cache": sum(caches), "other": sum(scratch)}
            raise self._refusal(parts, contexts[0], has_moved=bool(movable))

        def is_too_long(tokens: int) -> bool:
            return not self._fits(fixed, self._caches(plan, tokens, sequences), _BATCH_BYTES)

        if not is_too_long(contexts[-1]):
            return movable[:count], contexts[-1]
        return movable[:count], contexts[bisect.bisect_left(contexts, True, lo=1, key=is_too_long) - 1]

    def _refusal(self, parts: dict[str, int], context: int, has_moved: bool) -> OutOfMemoryError:
        listed = ", ".join(f"{name} {readable(size)}" for name, size in parts.items())
        moved = ", even with every weight that can move in host memory" if has_moved else ""
        return OutOfMemoryError(
            f"{self._name} does not fit {readable(self.nbytes)} of the GPU's memory{moved}. With a context of "
            f"{context:,} it needs {readable(sum(parts.values()))} ({listed}), and what the driver "
            "adds to that. Use a shorter context, or quantize."
        )

    def _fixed(self, plan: Buffers, context: int, sequences: int) -> list[int]:
        return plan.weight_buffers(plan.moved) + self._scratch(plan, context, sequences)

    def holds(self, plan: Buffers, context: int, sequences: int = 1) -> bool:
        """Whether there is room for a step of `sequences`, and a cache of one whole context."""
        return self._fits(self._fixed(plan, context, sequences), self._caches(plan, context, 1))

    def holds_beside(self, plan: Buffers, buffers: Sequence[int]) -> bool:
        """Whether there is room for these in place of the model's cache and scratch memory."""
        others = [size for other, _ in self._companions for size in other.weight_buffers(other.moved)]
        return fits([*plan.weight_buffers(plan.moved), *others, *buffers], self.nbytes)

    def room(self, plan: Buffers, context: int, sequences: int) -> Room:
        """The room for up to `sequences` at once. It is never less than one sequence of the whole context."""
        while sequences > self._most_sequences and not self.holds(plan, context, sequences):
            sequences //= 2
        self._most_sequences = max(self._most_sequences, sequences)
        fixed = self._fixed(plan, context, self._most_sequences)
        own = plan.cache_buffers(context, 1)
        others = self._caches(plan, context, 1)[len(own) :]
        least = sum(own)

        def is_too_large(nbytes: int) -> bool:
            return not self._fits(fixed, [*(size * nbytes // least for size in own), *others])

        return Room(sequences, least + bisect.bisect_left(range(least + 1, self.nbytes), True, key=is_too_large))

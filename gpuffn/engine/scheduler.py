"""Continuous batching: sequences take slots of one cache, and join and leave between steps."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gpuffn.checks import Array
from gpuffn.engine.generation import Generation
from gpuffn.engine.isolation import isolated
from gpuffn.engine.runner import Row, Runner
from gpuffn.errors import NumericalError, StateError
from gpuffn.kernels.sampling import NO_TOKEN
from gpuffn.runtime.guard import require_first_process
from gpuffn.runtime.kernel import Shader

T = TypeVar("T")


@dataclass
class _Slot:
    index: int
    owner: Generation | None = None
    history: Sequence[int] = field(default_factory=list)
    """Of its last owner, so that the next can keep what the two have in common."""
    filled: int = 0
    """Positions that have been queued into the cache."""
    prefill_to: int = 0
    long_rope: bool = False
    snapshot: int = 0
    """The positions in the copy of its recurrent state."""
    state_is_valid: bool = True
    """Its recurrent state is that of exactly `filled` positions."""

    @property
    def row(self) -> Row:
        return Row(self.filled, self.index, self.long_rope)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Scheduler:
    """It has no thread of its own: whoever wants a result calls `step` until it is there."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.waiting: deque[Generation] = deque()
        self._slots = [_Slot(index) for index in range(runner.slots)]
        self._in_flight: tuple[Callable[[], Array], dict[int, Generation]] | None = None
        self._lock = threading.RLock()
        self._is_busy = self._is_torn = False

    def _exclusively(self, work: Callable[[], T]) -> T:
        """Ctrl-C may end `work` anywhere, and any handler too. So it is the next caller who puts things right."""
        require_first_process()
        with self._lock:
            if self._is_busy:
                raise StateError("A model cannot be used from within one of its own steps, as by a logits_hook")
            try:
                self._is_busy = True
                if self._is_torn:
                    self._recover()
                self._is_torn = True
                result = isolated(work)
                self._is_torn = False
            finally:
                self._is_busy = False
        return result

    def step(self) -> None:
        """Queue a chunk of prefill if any is due, and a token for each running sequence. Then read the previous ones."""
        self._exclusively(self._step)

    def _step(self) -> None:
        self._admit()
        self._prefill()
        self._decode()

    def settle(self) -> None:
        """Read the tokens that are still on their way."""
        self._exclusively(self._settle)

    def _settle(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            tokens = in_flight[0]()
            for index, generation in in_flight[1].items():
                if tokens[index] == NO_TOKEN:
                    self._fail(index, generation)
                else:
                    generation.accept(int(tokens[index]))

    def _fail(self, index: int, generation: Generation) -> None:
        if not generation.finish_reason:
            cause = self.runner.overflow(index, len(generation.history))
            generation.cancel(
                cause or NumericalError("The model's logits are NaN or infinite: its weights may be damaged")
            )
        # Attention carries a NaN to earlier positions of the same step, so nothing that it cached may be kept.
        if self._slots[index].history is generation.history:
            self._slots[index].history = []

    def logits(self, tokens: Sequence[int]) -> Array:
        def work() -> Array:
            self._evict(self._slots[0])
            self._slots[0] = _Slot(0)
            return self.runner.logits(tokens, Row(0, 0, self._needs_long_rope(len(tokens))))

        return self._exclusively(work)

    def shaders(self, tokens: int) -> list[Shader]:
        return self._exclusively(lambda: self.runner.shaders(tokens))

    def _recover(self) -> None:
        """After Ctrl-C or a failure nobody knows how far the queue got. Sequences go on from the tokens that they have."""
        self._in_flight = None
        for slot in self._slots:
            slot.state_is_valid = False
            if slot.owner:
                slot.owner.repair()
            self._evict(slot)

    def _evict(self, slot: _Slot) -> None:
        self._settle()
        if slot.owner and not slot.owner.finish_reason and slot.owner not in self.waiting:
            self.waiting.appendleft(slot.owner)
        slot.owner = None

    def _needs_long_rope(self, length: int) -> bool:
        long_after = self.runner.cache.long_after
        return long_after is not None and length > long_after

    def _reusable(self, slot: _Slot, generation: Generation) -> int:
        if slot.long_rope != self._needs_long_rope(len(generation.history)):
            return 0
        # The last token always goes through a decode step, which is what gives logits.
        common = min(common_prefix(slot.history, generation.history), slot.filled, len(generation.history) - 1)
        if not self.runner.cache.is_recurrent or (slot.state_is_valid and common == slot.filled):
            return common
        return slot.snapshot if slot.snapshot <= common else 0

    def _admit(self) -> None:
        for slot in self._slots:
            if slot.owner and slot.owner.finish_reason:
                slot.owner = None
            elif slot.owner and not slot.long_rope and self._needs_long_rope(slot.filled + 1):
                self._evict(slot)  # every cached key was turned by the other frequencies
        for generation in self.waiting.copy():
            if not generation.finish_reason:
                free = [slot for slot in self._slots if not slot.owner or slot.owner.is_paused]
                if not free or generation.is_paused:
                    continue
                self._occupy(max(free, key=lambda slot: self._rank(slot, generation)), generation)
            self.waiting.remove(generation)

    def _rank(self, slot: _Slot, generation: Generation) -> tuple[bool, int, int]:
        """Best is an empty slot, then one with more of this prompt, then one with less of another's to lose."""
        return not slot.owner, self._reusable(slot, generation), -slot.filled

    def _occupy(self, slot: _Slot, generation: Generation) -> None:
        if slot.owner:
            self._evict(slot)
        kept, history = self._reusable(slot, generation), generation.history
        if self.runner.cache.is_recurrent and kept and not (slot.state_is_valid and kept == slot.filled):
            self.runner.snapshot(slot.index, restore=True)
        self.runner.sampler.begin(slot.index, history)
        generation.begin(kept)
        snapshot, long_rope = slot.snapshot if slot.snapshot <= kept else 0, self._needs_long_rope(len(history))
        self._slots[slot.index] = _Slot(slot.index, generation, history, kept, len(history) - 1, long_rope, snapshot)

    def _prefill(self) -> None:
        """At most a chunk in all, so that running sequences are not kept waiting."""
        budget = self.runner.chunk
        for slot in self._slots:
            while slot.owner and slot.filled <= slot.prefill_to:
                stable = slot.owner.stable if self.runner.cache.is_recurrent else 0
                if slot.filled == stable > slot.snapshot:
                    slot.snapshot = 0
                    self.runner.snapshot(slot.index)
                    slot.snapshot = stable
                count = min((stable if slot.filled < stable else slot.prefill_to) - slot.filled, self.runner.chunk)
                if not 0 < count <= budget:
                    break
                self.runner.prefill(slot.history[slot.filled : slot.filled + count], slot.row)
                slot.filled += count
                budget -= count

    def _has_first_token_in_flight(self, slot: _Slot) -> bool:
        return slot.filled == slot.prefill_to + 1

    def _decode(self) -> None:
        # A hook is shown the latest token. And a first token is read at once, so that later steps are timed whole.
        if any(slot.owner and (slot.owner.hooks or self._has_first_token_in_flight(slot)) for slot in self._slots):
            self._settle()
        running = [
            (slot, owner)
            for slot in self._slots
            if (owner := slot.owner) and not owner.finish_reason and not owner.is_paused
            if slot.prefill_to <= slot.filled < owner.limit - 1
        ]
        if not running:
            self._settle()
            self.runner.device.synchronize()  # or a long prompt would all be queued, and could not be interrupted
            return
        result = self.runner.decode(
            [slot.row for slot, _ in running],
            [owner.sampling.words(slot.filled + 1 - owner.prompt_length) for slot, owner in running],
            {index: owner.apply_hooks for index, (_, owner) in enumerate(running) if owner.hooks},
        )
        for slot, _ in running:
            slot.filled += 1
        self._settle()
        self._in_flight = result, {slot.index: owner for slot, owner in running}

"""Continuous batching: sequences take slots of one cache, and join and leave between steps."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpuffn.checks import Array
from gpuffn.llm.generation import Generation
from gpuffn.llm.runner import Row, Runner
from gpuffn.runtime.guard import require_first_process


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
    is_certain: bool = True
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

    def step(self) -> None:
        """Queue a chunk of prefill if any is due, and a token for each running sequence. Then read the previous ones."""
        require_first_process()
        with self._lock:
            try:
                self._admit()
                self._prefill()
                self._decode()
            except BaseException:
                self._recover()
                raise

    def settle(self) -> None:
        """Read the tokens that are still on their way."""
        with self._lock:
            in_flight, self._in_flight = self._in_flight, None
            if in_flight:
                tokens = in_flight[0]()
                for slot, generation in in_flight[1].items():
                    generation.accept(int(tokens[slot]))

    def logits(self, tokens: Sequence[int]) -> Array:
        require_first_process()
        with self._lock:
            self._evict(self._slots[0])
            self._slots[0] = _Slot(0)
            return self.runner.logits(tokens, Row(0, 0, self._needs_long_rope(len(tokens))))

    def _recover(self) -> None:
        """After Ctrl-C or a failure nobody knows how far the queue got. Sequences go on from the tokens that they have."""
        self._in_flight = None
        for slot in self._slots:
            slot.is_certain = False
            self._evict(slot)

    def _evict(self, slot: _Slot) -> None:
        self.settle()
        owner, slot.owner = slot.owner, None
        if owner and not owner.finish_reason and owner not in self.waiting:
            self.waiting.appendleft(owner)

    def _needs_long_rope(self, length: int) -> bool:
        long_after = self.runner.decoder.long_after
        return long_after is not None and length > long_after

    def _reusable(self, slot: _Slot, generation: Generation) -> int:
        if slot.long_rope != self._needs_long_rope(len(generation.history)):
            return 0
        # The last token always goes through a decode step, which is what gives logits.
        common = min(common_prefix(slot.history, generation.history), slot.filled, len(generation.history) - 1)
        if not self.runner.recurrent_states or (slot.is_certain and common == slot.filled):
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
                self._occupy(max(free, key=lambda slot: self._appeal(slot, generation)), generation)
            self.waiting.remove(generation)

    def _appeal(self, slot: _Slot, generation: Generation) -> tuple[bool, int, int]:
        """Best is an empty slot, then one with more of this prompt, then one with less of another's to lose."""
        return not slot.owner, self._reusable(slot, generation), -slot.filled

    def _occupy(self, slot: _Slot, generation: Generation) -> None:
        if slot.owner:
            self._evict(slot)
        kept, history = self._reusable(slot, generation), generation.history
        if self.runner.recurrent_states and kept and not (slot.is_certain and kept == slot.filled):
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
                stable = slot.owner.stable if self.runner.recurrent_states else 0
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

    def _decode(self) -> None:
        if any(slot.owner and slot.owner.hooks for slot in self._slots):
            self.settle()  # a hook is shown the latest token
        running = [
            (slot, owner)
            for slot in self._slots
            if (owner := slot.owner) and not owner.finish_reason and not owner.is_paused
            if slot.prefill_to <= slot.filled < owner.limit - 1
        ]
        if not running:
            self.settle()
            self.runner.device.synchronize()  # or a long prompt would all be queued, and could not be interrupted
            return
        result = self.runner.decode(
            [slot.row for slot, _ in running],
            [owner.sampling.words(slot.filled + 1 - owner.prompt_length) for slot, owner in running],
            {index: owner.apply_hooks for index, (_, owner) in enumerate(running) if owner.hooks},
        )
        for slot, _ in running:
            slot.filled += 1
        self.settle()
        self._in_flight = result, {slot.index: owner for slot, owner in running}

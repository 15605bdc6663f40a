"""Decides which tokens each step runs. It is plain data, and touches no device.

There is no prefill phase and no decode phase: a request only has tokens that have not been computed yet.
Requests are served in the order of their arrival, but long prompts leave a share of each step to shorter ones.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuffn.engine.allocation import Allocation, Copy
from gpuffn.engine.blocks import BlockPool, common_prefix
from gpuffn.engine.limits import Limits
from gpuffn.engine.request import Output, Request
from gpuffn.engine.shares import Demand, Share, fills, reserve
from gpuffn.kernels.positions import BLOCK
from gpuffn.models.cache import Group

UNREAD = -1
"""Stands for a token that the previous step draws, and that the host has not read yet."""


class Run(NamedTuple):
    """One request's share of a step."""

    request: Request
    start: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need logits."""
    drafts: list[int]
    """The last of `tokens`, where those are only guesses."""
    tables: Mapping[Group, Sequence[int]]
    state: int
    long_rope: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def settings(self) -> bytes:
        """Those of the draw at each of its outputs."""
        return b"".join(map(self.request.settings, range(self.end - self.outputs, self.end)))

    def cut_at(self, position: int) -> tuple["Run", "Run"]:
        """Its tokens before `position`, of which none has an output, and the others. Either part may be empty."""
        count = min(max(0, position - self.start), len(self.tokens))
        before = self._replace(tokens=self.tokens[:count], outputs=0, drafts=[])
        return before, self._replace(start=self.start + count, tokens=self.tokens[count:])


def with_rows(runs: Sequence[Run]) -> Iterator[tuple[Run, range]]:
    """Each run, with its rows among the step's logits."""
    first = 0
    for run in runs:
        yield run, range(first, first := first + run.outputs)


@dataclass
class Step:
    tokens_left: int
    outputs_left: int
    """Neither counts what is reserved."""
    reserved: dict[Request, Share] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    """To be made first, in this order."""
    runs: list[Run] = field(default_factory=list)

    def reserve(self, shares: Mapping[Request, Share]) -> None:
        self.reserved.update(shares)
        self.tokens_left -= sum(share.tokens for share in shares.values())
        self.outputs_left -= sum(share.outputs for share in shares.values())

    def claim(self, request: Request) -> None:
        """It is the request's turn, so what was reserved for it can be used."""
        share = self.reserved.pop(request, Share())
        self.tokens_left += share.tokens
        self.outputs_left += share.outputs


@dataclass(eq=False)
class _Sequence:
    request: Request
    allocation: Allocation
    long_rope: bool
    cached: int
    prompt_length: int
    scheduled: int
    computed: int
    """It is behind `scheduled` while a step is on its way."""
    awaits_drafts: bool = False
    is_spoiled: bool = False


class _Prospect(NamedTuple):
    """What the cache had for a waiting request when it was last searched."""

    cached: int
    awaited: _Sequence | None
    """A running sequence that is about to compute more of its prompt."""
    common: int
    """The tokens that it will get from that sequence."""


def _reusable(request: Request, source: Request) -> int:
    """How many tokens `request` may take from the cache, once `source` has computed its own."""
    if request.salt != source.salt:
        return 0
    common = common_prefix(source.history, request.history)
    allowed = request.whole_messages(common)
    if common >= source.prompt_length:
        allowed = max(allowed, source.prompt_length - 1)
    return min(allowed, request.first_output)


class Scheduler:
    def __init__(self, limits: Limits, long_after: int | None = None, sizes: Mapping[Group, int] | None = None) -> None:
        """`sizes` has the blocks that exist already. A sequence over `long_after` tokens is computed anew."""
        self.pools = [BlockPool(group, most, sizes[group] if sizes else 0) for group, most in limits.blocks.items()]
        self.waiting: deque[Request] = deque()
        self._running: dict[Request, _Sequence] = {}
        self._limits, self._long_after = limits, long_after
        self._lacks_room: set[Request] = set()
        self._prospects: dict[Request, _Prospect] = {}

    @property
    def running(self) -> list[Request]:
        return list(self._running)

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits
        self._lacks_room.clear()
        for pool in self.pools:
            pool.limit = limits.blocks[pool.group]

    def schedule(self) -> Step:
        """The next step. It may be asked for before the previous one's `update`, and then it may be empty."""
        self._retire()
        step = Step(self._limits.step_tokens, self._limits.step_outputs)
        step.reserve(self._shares())
        for request in self.running:
            step.claim(request)
            if request in self._running and not self._add_run(step, self._running[request]):
                return step
        queue = [request for request in self.waiting.copy() if not request.is_paused or request.finish_reason]
        is_blocked = False
        for index, request in enumerate(queue):
            if is_blocked and request not in step.reserved:
                continue
            step.claim(request)
            if request.finish_reason or self._admit(step, request, queue[index + 1 : index + 2]):
                self.waiting.remove(request)
                self._prospects.pop(request, None)
            else:
                is_blocked = True
        return step

    def update(self, step: Step, outputs: Sequence[Sequence[Output]]) -> None:
        """`outputs` has a list for each run."""
        for run, own in zip(step.runs, outputs, strict=True):
            sequence, request = self._running[run.request], run.request
            rejected = len(run.drafts) - common_prefix(run.drafts, [output.token for output in own])
            sequence.computed = run.end - rejected
            if run.drafts:
                sequence.scheduled, sequence.awaits_drafts = sequence.computed, False
                request.count_drafts(len(run.drafts), len(run.drafts) - rejected)
            if not sequence.is_spoiled:
                for output in own[: len(own) - rejected]:
                    request.accept(output)
                sequence.allocation.publish(sequence.computed)
        self._retire()

    def is_spoiled(self, request: Request) -> bool:
        return self._running[request].is_spoiled

    def spoil(self, request: Request) -> None:
        """Its outputs are ignored, and unless it has ended it starts again. Nothing that is cached is trusted."""
        self._running[request].is_spoiled = True
        for pool in self.pools:
            pool.forget()

    def rewind(self) -> None:
        """No step that is on its way will be updated. Each request goes on from what was published."""
        for sequence in reversed(list(self._running.values())):
            self._release(sequence)

    def _is_long(self, length: int) -> bool:
        return self._long_after is not None and length > self._long_after

    def _must_stop(self, sequence: _Sequence) -> bool:
        request = sequence.request
        has_outgrown_rope = not sequence.long_rope and self._is_long(min(sequence.scheduled + 1, request.max_positions))
        return bool(request.finish_reason) or request.is_paused or sequence.is_spoiled or has_outgrown_rope

    def _retire(self) -> None:
        for sequence in reversed(list(self._running.values())):
            if sequence.computed == sequence.scheduled and self._must_stop(sequence):
                self._release(sequence)

    def _release(self, sequence: _Sequence) -> None:
        is_settled = sequence.computed == sequence.scheduled > sequence.cached
        sequence.allocation.release(keeps_state=is_settled and not sequence.is_spoiled)
        del self._running[sequence.request]
        self._lacks_room.clear()
        if not sequence.request.finish_reason:
            self.waiting.appendleft(sequence.request)

    def _next_tokens(self, step: Step, sequence: _Sequence) -> tuple[list[int], list[int]]:
        """The tokens that it can run now, and then its drafts."""
        request, start, history = sequence.request, sequence.scheduled, sequence.request.history
        if sequence.awaits_drafts or start > len(history) or self._must_stop(sequence):
            return [], []
        ends = [request.max_positions, start + step.tokens_left, max(start, request.first_output) + step.outputs_left]
        if sequence.allocation.state:
            ends += [each for each in sequence.allocation.checkpoints if each > start]
        if self._long_after and not sequence.long_rope:
            ends.append(self._long_after)
        tokens = (history[start : min(ends)] if start < len(history) else [UNREAD])[: max(0, min(ends) - start)]
        return tokens, request.drafts[: min(ends) - len(history)] if tokens and start == len(history) - 1 else []

    def _add_run(self, step: Step, sequence: _Sequence) -> bool:
        """False if the cache is too full for it now."""
        request, allocation, start = sequence.request, sequence.allocation, sequence.scheduled
        tokens, drafts = self._next_tokens(step, sequence)
        request.drafts, end = [], start + len(tokens) + len(drafts)
        if not tokens:
            return True
        while not allocation.can_reach(end, end - start):
            latest = next(reversed(self._running.values()))
            if latest.computed < latest.scheduled or (latest is sequence and len(self._running) > 1):
                return False
            if latest is sequence:  # a sequence on its own may go past the limits, so that none is ever stuck
                break
            self._release(latest)
        allocation.extend(end)
        if start > sequence.cached:
            step.copies += allocation.save_state(start)
        outputs, state = max(0, end - max(start, request.first_output)), allocation.state.id if allocation.state else 0
        step.runs.append(
            Run(request, start, tokens + drafts, outputs, drafts, allocation.tables, state, sequence.long_rope)
        )
        step.tokens_left, step.outputs_left = step.tokens_left - (end - start), step.outputs_left - outputs
        sequence.scheduled, sequence.awaits_drafts = end, bool(drafts)
        return True

    def _allocation(self, request: Request) -> Allocation:
        salt = request.salt + bytes([self._is_long(len(request.history))])
        return Allocation(self.pools, request, salt, request.answer_start if self._limits.has_stages else None)

    def _prospect(self, request: Request, cached: int) -> _Prospect:
        """It waits for a running sequence that is about to give it a block or more of its prompt."""
        for other in self._running.values():
            if other.computed < other.prompt_length and not request.is_retry:
                common = _reusable(request, other.request)
                if common >= max(other.computed, cached + BLOCK):
                    return _Prospect(cached, other, common)
        return _Prospect(cached, None, 0)

    def _is_stale(self, prospect: _Prospect) -> bool:
        other = prospect.awaited
        if other is None:
            return False
        return self._running.get(other.request) is not other or other.computed > prospect.common

    def _running_demands(self, whole: Share) -> Iterator[Demand]:
        for request, sequence in self._running.items():
            tokens, drafts = self._next_tokens(Step(*whole), sequence)
            if tokens:
                start = sequence.scheduled
                count = len(tokens) + len(drafts)
                outputs = max(0, start + count - max(start, request.first_output))
                yield Demand(request, max(1, len(request.history) - start), Share(count, outputs), is_running=True)

    def _waiting_demands(self) -> Iterator[Demand]:
        for request in self.waiting.copy():
            if request.is_paused or request.finish_reason or request in self._lacks_room:
                continue
            # To search the cache for every waiting request at every step would take longer than the step.
            prospect = self._prospects.get(request)
            if prospect is None or self._is_stale(prospect):
                cached, _ = self._allocation(request).match(0 if request.is_retry else request.first_output)
                prospect = self._prospect(request, cached)
                self._prospects[request] = prospect
            if not prospect.awaited:
                end = min(len(request.history), request.max_positions)
                remaining = end - prospect.cached
                yield Demand(request, remaining, Share(remaining, end - request.first_output), is_running=False)

    def _shares(self) -> dict[Request, Share]:
        """Nothing is reserved unless the running prompts would take the whole step."""
        if all(sequence.scheduled >= sequence.prompt_length for sequence in self._running.values()):
            return {}
        whole = Share(self._limits.step_tokens, self._limits.step_outputs)
        demands = list(self._running_demands(whole))
        if not fills(demands, whole):
            return {}
        free_places = self._limits.sequences - len(self._running)
        if free_places > 0:
            demands += self._waiting_demands()
        return reserve(demands, whole, free_places)

    def _has_room(self, step: Step, request: Request, allocation: Allocation) -> bool:
        """For its whole prompt, beside the rest of the prompts that are running."""
        promised = [
            other.allocation.missing(min(other.prompt_length, other.request.max_positions), self._limits.step_tokens)
            for other in self._running.values()
        ]
        return allocation.can_reach(min(len(request.history), request.max_positions), step.tokens_left, promised)

    def _admit(self, step: Step, request: Request, following: Sequence[Request]) -> bool:
        is_busy = len(self._running) >= self._limits.sequences or not step.tokens_left or not step.outputs_left
        if is_busy or request in self._lacks_room:
            return False
        allocation = self._allocation(request)
        cached, seen = allocation.match(0 if request.is_retry else request.first_output)
        self._prospects[request] = self._prospect(request, cached)
        if self._prospects[request].awaited:
            return False
        allocation.share_whole_blocks(cached)
        if self._running and not self._has_room(step, request, allocation):
            allocation.release(keeps_state=False)
            self._lacks_room.add(request)
            return False
        step.copies += allocation.take_the_rest(cached, request.is_tentative)
        forks = [seen, *(_reusable(each, request) for each in following)]
        forks = [min(each, request.first_output) for each in forks if each >= cached + BLOCK]
        allocation.checkpoints = {cached, request.stable, *forks}
        request.begin(cached)
        length = len(request.history)
        sequence = _Sequence(request, allocation, self._is_long(length), cached, length, cached, cached)
        self._running[request] = sequence
        self._add_run(step, sequence)
        return True

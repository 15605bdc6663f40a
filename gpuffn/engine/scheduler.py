"""Decides which tokens each step computes. The scheduler is plain data, and touches no device.

There is no prefill phase and no decode phase: a request only has tokens that have not been computed yet.
Each step first gives a chunk to every running request, oldest first, and then admits waiting requests while there is room.
When the cache is full, the newest running request is preempted. It waits again, and later goes on from what is still cached.
Long prompts leave a quota of each step to shorter ones.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.engine.allocation import Allocation
from gpuffn.engine.blocks import BlockPool, common_prefix
from gpuffn.engine.limits import Limits
from gpuffn.engine.prefix_cache import PrefixLookup, reusable_tokens
from gpuffn.engine.quotas import Demand, Quota, fills_step, quotas_for
from gpuffn.engine.request import Output, Request
from gpuffn.engine.step import UNREAD, Chunk, Step
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import Group


@dataclass(eq=False)
class _Sequence:
    """A running request, with its blocks and its progress in tokens."""

    request: Request
    allocation: Allocation
    long_rope: bool
    cached: int
    """The cache had this many tokens when the request was admitted."""
    prompt_length: int
    """The history had this many tokens when the request was admitted."""
    scheduled: int
    computed: int
    """This count is behind `scheduled` while a step is in flight."""
    awaits_drafts: bool = False
    """A step in flight is checking drafts, so the position of the next token is not known yet."""
    is_spoiled: bool = False


class _Prospect(NamedTuple):
    """What the cache had for a waiting request when it was last searched."""

    cached: int
    awaited: _Sequence | None = None
    """This running sequence is about to compute more of the request's prompt."""
    common: int = 0
    """The request will get this many tokens from the awaited sequence."""


class Scheduler:
    def __init__(self, limits: Limits, long_after: int | None = None, sizes: Mapping[Group, int] | None = None) -> None:
        """`sizes` counts the blocks that exist already. A sequence over `long_after` tokens is computed anew."""
        self.pools = [BlockPool(group, most, sizes[group] if sizes else 0) for group, most in limits.blocks.items()]
        self.waiting: deque[Request] = deque()
        self._running: dict[Request, _Sequence] = {}
        self._limits = limits
        self._long_after = long_after
        self._lacks_room: set[Request] = set()
        """These waiting requests did not fit in the cache, and are not tried again until it has more room."""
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
        """Return the next step. It may be asked for before the previous step's `update`, and may then be empty."""
        self._retire()
        step = Step(self._limits.step_tokens, self._limits.step_outputs)
        if self._is_prefilling():
            step.reserve(self._quotas())
        for request in self.running:
            step.claim(request)
            if request not in self._running:  # An older request has just preempted this one.
                continue
            if not self._add_chunk(step, self._running[request]):
                return step
        if self.waiting:
            self._admit_waiting(step)
        return step

    def update(self, step: Step, outputs: Sequence[Sequence[Output]]) -> None:
        """Hand each request its outputs, and publish what `step` computed. `outputs` has a list for each chunk."""
        for chunk, chunk_outputs in zip(step.chunks, outputs, strict=True):
            request = chunk.request
            sequence = self._running[request]
            if chunk.drafts:
                accepted = common_prefix(chunk.drafts, [output.token for output in chunk_outputs])
                rejected = len(chunk.drafts) - accepted
                chunk_outputs = chunk_outputs[: len(chunk_outputs) - rejected]
                sequence.computed = chunk.end - rejected
                sequence.scheduled = sequence.computed
                sequence.awaits_drafts = False
                request.count_drafts(len(chunk.drafts), accepted)
            else:
                sequence.computed = chunk.end
            if not sequence.is_spoiled:
                for output in chunk_outputs:
                    request.accept(output)
                sequence.allocation.publish(sequence.computed)
        self._retire()

    def is_spoiled(self, request: Request) -> bool:
        return self._running[request].is_spoiled

    def spoil(self, request: Request) -> None:
        """Ignore the request's outputs, and start it again unless it has ended. Nothing that is cached is trusted."""
        self._running[request].is_spoiled = True
        for pool in self.pools:
            pool.forget()

    def rewind(self) -> None:
        """Give up on the steps in flight. Each request goes on from what was published."""
        for sequence in reversed(list(self._running.values())):
            self._release(sequence)

    # Running requests

    def _is_long(self, length: int) -> bool:
        return self._long_after is not None and length > self._long_after

    def _must_stop(self, sequence: _Sequence) -> bool:
        """Whether the sequence has ended, or must go back to the queue."""
        request = sequence.request
        if request.finish_reason or request.is_paused or sequence.is_spoiled:
            return True
        next_length = min(sequence.scheduled + 1, request.max_positions)
        return not sequence.long_rope and self._is_long(next_length)

    def _retire(self) -> None:
        """Release the sequences that must stop and have no step in flight."""
        for sequence in reversed(list(self._running.values())):
            if sequence.computed == sequence.scheduled and self._must_stop(sequence):
                self._release(sequence)

    def _release(self, sequence: _Sequence) -> None:
        """Give back the sequence's blocks. A request that has not ended goes to the front of the queue."""
        is_settled = sequence.computed == sequence.scheduled
        has_advanced = sequence.computed > sequence.cached
        sequence.allocation.release(keeps_state=is_settled and has_advanced and not sequence.is_spoiled)
        del self._running[sequence.request]
        self._lacks_room.clear()
        if not sequence.request.finish_reason:
            self.waiting.appendleft(sequence.request)

    def _furthest_end(self, sequence: _Sequence, tokens_left: int, outputs_left: int) -> int:
        """Return the position at which the sequence's next chunk must end, at the latest."""
        request = sequence.request
        start = sequence.scheduled
        first_output = max(start, request.first_output)
        ends = [request.max_positions, start + tokens_left, first_output + outputs_left]
        if sequence.allocation.state:  # A recurrent state can only be saved between two chunks.
            points = (request.images.last_cut(start, point) for point in sequence.allocation.resume_points)
            ends += [point for point in points if point > start]
        if self._long_after and not sequence.long_rope:
            ends.append(self._long_after)
        return request.images.last_cut(start, min(ends))

    def _next_chunk(self, sequence: _Sequence, tokens_left: int, outputs_left: int) -> Chunk | None:
        """Return what the sequence can compute now in that much of a step, if anything. Nothing is changed."""
        request = sequence.request
        start = sequence.scheduled
        known = len(request.history)
        if sequence.awaits_drafts or start > known or self._must_stop(sequence):
            return None
        end = self._furthest_end(sequence, tokens_left, outputs_left)
        if end <= start:
            return None
        drafts = request.drafts[: end - known] if start == known - 1 else []
        tokens = [UNREAD] if start == known else request.history[start:end] + drafts
        allocation = sequence.allocation
        return Chunk(
            request=request,
            start=start,
            tokens=tokens,
            outputs=max(0, start + len(tokens) - max(start, request.first_output)),
            drafts=drafts,
            tables=allocation.tables,
            state=allocation.state.id if allocation.state else 0,
            long_rope=sequence.long_rope,
        )

    def _add_chunk(self, step: Step, sequence: _Sequence) -> bool:
        """Add the sequence's next chunk to `step`, if it has one. Return False if the cache is too full for it now."""
        chunk = self._next_chunk(sequence, step.tokens_left, step.outputs_left)
        sequence.request.drafts = []
        if chunk is None:
            return True
        end = chunk.end
        if not self._make_room(sequence, end):
            return False
        sequence.allocation.extend(end)
        if chunk.start > sequence.cached:
            step.copies += sequence.allocation.save_state(chunk.start)
        step.add(chunk)
        sequence.scheduled = end
        sequence.awaits_drafts = bool(chunk.drafts)
        return True

    def _make_room(self, sequence: _Sequence, length: int) -> bool:
        """Preempt the newest sequences until `sequence` can grow to `length`. Return False if it must wait."""
        while not sequence.allocation.can_reach(length, length - sequence.scheduled):
            newest = next(reversed(self._running.values()))
            if newest.computed < newest.scheduled:  # A step in flight still uses its blocks.
                return False
            if newest is sequence:
                # A sequence on its own may go past the limits, so that no request is ever stuck.
                return len(self._running) == 1
            self._release(newest)
        return True

    # Waiting requests

    def _admit_waiting(self, step: Step) -> None:
        """Admit requests in order. Once one has to wait, only those that have a quota may overtake it."""
        queue = [request for request in self.waiting.copy() if not request.is_paused or request.finish_reason]
        is_blocked = False
        for index, request in enumerate(queue):
            if is_blocked and request not in step.reserved:
                continue
            step.claim(request)
            following = queue[index + 1] if index + 1 < len(queue) else None
            if request.finish_reason or self._admit(step, request, following):
                self.waiting.remove(request)
                self._prospects.pop(request, None)
            else:
                is_blocked = True

    def _admit(self, step: Step, request: Request, following: Request | None) -> bool:
        """Start `request` in `step`, or return False if it must wait. `following` is the next one in the queue."""
        is_step_full = not step.tokens_left or not step.outputs_left
        if is_step_full or len(self._running) >= self._limits.sequences or request in self._lacks_room:
            return False
        lookup = self._lookup(request)
        cached, seen = lookup.match()
        prospect = self._prospect(request, cached)
        self._prospects[request] = prospect
        if prospect.awaited:
            return False

        allocation = Allocation(lookup)
        allocation.share_whole_blocks(cached)
        if self._running and not self._has_room(step, request, allocation):
            allocation.release(keeps_state=False)
            self._lacks_room.add(request)
            return False
        step.copies += allocation.take_writable_blocks(cached)
        allocation.resume_points = _resume_points(request, cached, seen, following)

        request.begin(cached)
        sequence = _Sequence(
            request=request,
            allocation=allocation,
            long_rope=self._is_long(len(request.history)),
            cached=cached,
            prompt_length=len(request.history),
            scheduled=cached,
            computed=cached,
        )
        self._running[request] = sequence
        self._add_chunk(step, sequence)
        return True

    def _has_room(self, step: Step, request: Request, allocation: Allocation) -> bool:
        """Whether the cache can hold the request's whole prompt, beside the rest of the prompts that are running."""
        promised = []
        for other in self._running.values():
            other_length = min(other.prompt_length, other.request.max_positions)
            promised.append(other.allocation.missing(other_length, self._limits.step_tokens))
        length = min(len(request.history), request.max_positions)
        return allocation.can_reach(length, step.tokens_left, promised)

    def _lookup(self, request: Request) -> PrefixLookup:
        # Keys that were rotated for a long sequence are of no use to a short one, and the other way round.
        rope = b"\1" if self._is_long(len(request.history)) else b"\0"
        answer_start = request.answer_start if self._limits.has_stages else None
        return PrefixLookup(self.pools, request, request.cache_scope + rope, answer_start)

    def _prospect(self, request: Request, cached: int) -> _Prospect:
        """A request waits for a running sequence that is about to give it a block or more of its prompt."""
        if request.is_retry:
            return _Prospect(cached)
        for other in self._running.values():
            if other.computed < other.prompt_length:
                common = reusable_tokens(request, other.request)
                if common >= max(other.computed, cached + BLOCK):
                    return _Prospect(cached, awaited=other, common=common)
        return _Prospect(cached)

    def _is_stale(self, prospect: _Prospect) -> bool:
        """Whether the awaited sequence has stopped, or has computed all that it was awaited for."""
        awaited = prospect.awaited
        if awaited is None:
            return False
        return self._running.get(awaited.request) is not awaited or awaited.computed > prospect.common

    # Quotas

    def _is_prefilling(self) -> bool:
        return any(sequence.scheduled < sequence.prompt_length for sequence in self._running.values())

    def _quotas(self) -> dict[Request, Quota]:
        """Nothing is reserved unless the running requests would take the whole step."""
        whole_step = Quota(self._limits.step_tokens, self._limits.step_outputs)
        demands = list(self._running_demands(whole_step))
        if not fills_step(demands, whole_step):
            return {}
        free_slots = self._limits.sequences - len(self._running)
        if free_slots > 0:
            demands += self._waiting_demands()
        return quotas_for(demands, whole_step, free_slots)

    def _running_demands(self, whole_step: Quota) -> Iterator[Demand]:
        for request, sequence in self._running.items():
            chunk = self._next_chunk(sequence, whole_step.tokens, whole_step.outputs)
            if chunk is not None:
                remaining = max(1, len(request.history) - chunk.start)
                yield Demand(request, remaining, Quota(len(chunk.tokens), chunk.outputs), is_running=True)

    def _waiting_demands(self) -> Iterator[Demand]:
        for request in self.waiting.copy():
            if request.is_paused or request.finish_reason or request in self._lacks_room:
                continue
            # To search the cache for every waiting request at every step would take longer than the step.
            prospect = self._prospects.get(request)
            if prospect is None or self._is_stale(prospect):
                prospect = self._prospect(request, self._lookup(request).match().usable)
                self._prospects[request] = prospect
            if not prospect.awaited:
                end = min(len(request.history), request.max_positions)
                remaining = end - prospect.cached
                yield Demand(request, remaining, Quota(remaining, end - request.first_output), is_running=False)


def _resume_points(request: Request, cached: int, seen: int, following: Request | None) -> set[int]:
    """Return the lengths of the request's prompt from which other requests are likely to go on.

    Beside its start and its stable part, those are where it parts from an earlier request, and from the next one.
    """
    points = {cached, request.stable}
    forks = [seen]
    if following is not None:
        forks.append(reusable_tokens(following, request))
    for fork in forks:
        if fork >= cached + BLOCK:
            points.add(min(fork, request.first_output))
    return points

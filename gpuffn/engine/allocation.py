"""The blocks of one sequence: found by its tokens, taken as it grows, and given back."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuffn.engine.blocks import Block, BlockPool, Tokens
from gpuffn.engine.request import Request
from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK
from gpuffn.models.cache import RECURRENT, Group

_ANSWER = 1 << 31  # a bit that no token has


class Copy(NamedTuple):
    group: Group
    source: int
    destination: int


class Allocation:
    def __init__(self, pools: Sequence[BlockPool], request: Request, salt: bytes, answer_start: int | None) -> None:
        """It finds only blocks that were computed under the same `salt`.

        With `answer_start`, the tokens from there on are computed otherwise, and never stand in for a prompt's.
        """
        self._answer_start = answer_start
        self._request = request
        self._history = request.history
        self._prefixes = [salt]
        self._states = next((pool for pool in pools if pool.group == RECURRENT), None)
        self._blocks: dict[BlockPool, dict[int, Block]] = {pool: {} for pool in pools if pool is not self._states}
        self.tables = {pool.group: array("I") for pool in self._blocks}
        self.state: Block | None = None
        self._origin: Block | None = None
        """The saved state that it started from, which is kept for others who start there."""
        self.checkpoints: set[int] = set()
        """Lengths from which other sequences may want to go on. Their windows and recurrent states are kept."""
        self._saved: list[tuple[Block, int]] = []
        self._published = 0

    def _keys(self, start: int, stop: int) -> list[int]:
        """The tokens, as the cache tells them apart."""
        tokens = self._history[start:stop]
        if self._answer_start is None or stop <= self._answer_start:
            return tokens
        prompt_count = max(0, self._answer_start - start)
        return tokens[:prompt_count] + [token | _ANSWER for token in tokens[prompt_count:]]

    def _place(self, index: int, length: int) -> tuple[bytes, Tokens]:
        """A block's prefix, and those of its tokens that come before `length`."""
        while (known := len(self._prefixes)) <= index:
            tokens = array("I", self._keys((known - 1) * BLOCK, known * BLOCK))
            self._prefixes.append(hashlib.sha256(self._prefixes[-1] + tokens.tobytes()).digest())
        return self._prefixes[index], tuple(self._keys(index * BLOCK, min((index + 1) * BLOCK, length)))

    def _saved_states(self, prefix: bytes, tokens: Tokens) -> dict[int, Block]:
        blocks = self._states.starting_like(prefix, tokens) if self._states else ()
        return {len(block.tokens): block for block in blocks if block.tokens == tokens[: len(block.tokens)]}

    def match(self, most: int) -> tuple[int, int]:
        """How many of the first `most` tokens need not be computed, and how many some layers at least have seen."""
        if most and self._request.message_ends is not None:
            _, seen = self._match(len(self._history))
            most = min(most, max(self._request.whole_messages(seen), self._earlier_prompt(seen)))
        return self._match(most)

    def _earlier_prompt(self, seen: int) -> int:
        """The length, less its last token, of the longest prompt in the cache with which the history starts."""
        for start in reversed(range(0, seen, BLOCK)):
            place = self._place(start // BLOCK, seen)
            own = tuple(self._history[start : start + BLOCK + 1])
            blocks = (block for pool in self._blocks for block in pool.starting_like(*place))
            if lengths := [len(end) for block in blocks for end in block.prompt_ends if end == own[: len(end)]]:
                return min(seen, start + max(lengths) - 1)
        return 0

    def _match(self, most: int) -> tuple[int, int]:
        usable = seen = 0
        unbroken_from = dict.fromkeys(self._blocks, 0)
        for start in range(0, most, BLOCK):
            place = self._place(start // BLOCK, most)
            common = {pool: pool.closest(*place)[0] for pool in self._blocks}
            seen = max([seen, *(start + count for count in common.values() if count)])
            shared = min(common.values(), default=BLOCK)
            for count in self._saved_states(*place) if self._states else [shared]:
                windows = (pool.group.first_visible(start + count) >= first for pool, first in unbroken_from.items())
                if 0 < count <= shared and all(windows):
                    usable = max(usable, start + count)
            unbroken_from |= {pool: start + BLOCK for pool, count in common.items() if count < BLOCK}
            if any(first and not pool.group.window for pool, first in unbroken_from.items()):
                break
        return usable if usable > 1 else 0, seen  # copying a block costs more than one token does

    def _hold(self, pool: BlockPool, block: Block) -> None:
        self._blocks[pool][len(self.tables[pool.group])] = block
        self.tables[pool.group].append(block.id)

    def share_whole_blocks(self, length: int) -> None:
        """Of the `length` tokens that `match` found."""
        self._published = length
        for pool in self._blocks:
            first = min(pool.group.first_visible(length), length) // BLOCK
            self.tables[pool.group].extend([0] * first)
            for index in range(first, length // BLOCK):
                _, block = pool.closest(*self._place(index, length))
                assert block
                self._hold(pool, pool.share(block))

    def take_the_rest(self, length: int, overwrites: bool) -> list[Copy]:
        """What it will write to, and so cannot share: the last block if that is not full, and the recurrent state."""
        copies = []
        for pool in self._blocks if length % BLOCK else ():
            place = self._place(length // BLOCK, length)
            _, found = pool.closest(*place)
            assert found
            if not found.users and (overwrites or found.tokens == place[1]):
                pool.publish(own := pool.share(found), *place)
            else:
                own = pool.take()
            self._hold(pool, own)
            copies.append(Copy(pool.group, found.id, own.id))
        if self._states:
            last = (length - 1) // BLOCK
            saved = self._saved_states(*self._place(last, length))[length - last * BLOCK] if length else None
            if saved and self._states.room > (not saved.users):
                self._origin = self._states.share(saved)
            self.state = self._states.take()
            copies += [Copy(RECURRENT, saved.id, self.state.id)] if saved else []
        return [copy for copy in copies if copy.source != copy.destination]

    def missing(self, length: int, step: int) -> dict[BlockPool, int]:
        """The blocks that it must still take to grow to `length`, by `step` tokens at a time."""
        missing = {}
        for pool in self._blocks:
            count = max(0, groups(length, BLOCK) - len(self.tables[pool.group]))
            missing[pool] = min(count, groups(step, BLOCK) + 1) if pool.group.window else count
        return missing

    def can_reach(self, length: int, step: int, promised: Sequence[Mapping[BlockPool, int]] = ()) -> bool:
        """Whether there is room for the blocks that it is missing, beside those `promised` to others."""
        for pool, count in self.missing(length, step).items():
            if count + sum(each[pool] for each in promised) > pool.room:
                return False
        return bool(self.state or not self._states or self._states.room)

    def extend(self, length: int) -> None:
        for pool in self._blocks:
            while len(self.tables[pool.group]) * BLOCK < length:
                self._hold(pool, pool.take())

    def save_state(self, length: int) -> list[Copy]:
        """A recurrent state cannot be wound back, so it is copied at each checkpoint, if there is room."""
        if not (self._states and self.state and length in self.checkpoints and self._states.room):
            return []
        self._saved.append((block := self._states.take(), length))
        return [Copy(RECURRENT, self.state.id, block.id)]

    def _release_state(self, block: Block, length: int) -> None:
        """It is published as the state after `length` tokens, unless that is 0."""
        assert self._states
        if length:
            self._states.publish(block, *self._place((length - 1) // BLOCK, length))
        self._states.release(block)

    def _mark_prompt_end(self) -> None:
        """The mark is on a block, so that it cannot outlive the prompt and lead on into another request's blocks."""
        prompt_length = self._request.prompt_length
        index = (prompt_length - 2) // BLOCK
        end = tuple(self._history[index * BLOCK : prompt_length])
        for blocks in self._blocks.values():
            if index in blocks:
                blocks[index].prompt_ends |= {end}

    def publish(self, length: int) -> None:
        """Let others find the first `length` tokens, and give back the blocks that have left every window."""
        for index in range(self._published // BLOCK, groups(length, BLOCK)):
            place = self._place(index, length)
            for pool, blocks in self._blocks.items():
                pool.publish(blocks[index], *place)
        if self._published <= self._request.prompt_length - 1 <= length:
            self._mark_prompt_end()
        self._published = length
        while self._saved:
            self._release_state(*self._saved.pop())
        for pool, blocks in self._blocks.items():
            first_visible = pool.group.first_visible
            for index in range(len(self.tables[pool.group]) - len(blocks), first_visible(length) // BLOCK):
                is_wanted = any(first_visible(each) // BLOCK <= index <= each // BLOCK for each in self.checkpoints)
                pool.release(blocks.pop(index), is_expendable=not is_wanted)

    def release(self, keeps_state: bool) -> None:
        """With `keeps_state`, its recurrent state is that of exactly the tokens that were published."""
        for pool, blocks in self._blocks.items():
            for block in reversed(blocks.values()):  # so that its end is dropped before its start
                pool.release(block)
        for block, _ in self._saved:
            self._release_state(block, 0)
        if self.state:
            self._release_state(self.state, self._published if keeps_state else 0)
        if self._origin:
            self._release_state(self._origin, 0)

"""The blocks that one sequence holds: shared with the cache at first, taken as it grows, and given back."""

from array import array
from collections.abc import Mapping, Sequence

from gpuffn.engine.blocks import Block, BlockCopy, BlockPool
from gpuffn.engine.prefix_cache import PrefixLookup
from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import RECURRENT


class Allocation:
    """A sequence has a block table for each group of attention layers, and one block for its recurrent state."""

    def __init__(self, lookup: PrefixLookup) -> None:
        self._lookup = lookup
        self._request = lookup.request
        self._state_pool = lookup.state_pool
        self._held: dict[BlockPool, dict[int, Block]] = {pool: {} for pool in lookup.attention_pools}
        """The blocks are kept by their indices in the table. Those that have left their window are missing."""
        self.tables = {pool.group: array("I") for pool in lookup.attention_pools}
        self.state: Block | None = None
        self.resume_points: set[int] = set()
        """Other sequences may want to go on from these lengths, so the windows and states there are kept."""
        self._initial_state: Block | None = None
        """The sequence started from this saved state, and keeps it in the cache for others that start there."""
        self._unpublished_states: list[tuple[Block, int]] = []
        """A step in flight saves these states, each after that many tokens."""
        self._published = 0
        """Other sequences can find this many of the first tokens."""

    def share_whole_blocks(self, cached: int) -> None:
        """Start the tables with the full blocks among the `cached` tokens that the lookup found."""
        self._published = cached
        for pool in self._held:
            first = min(pool.group.first_visible(cached), cached) // BLOCK
            self.tables[pool.group].extend([0] * first)  # The blocks before a window are never read.
            for index in range(first, cached // BLOCK):
                _, block = pool.closest(*self._lookup.key(index, cached))
                assert block
                self._append(pool, pool.share(block))

    def take_writable_blocks(self, cached: int) -> list[BlockCopy]:
        """Take what the sequence writes to, and so cannot share: a last block that is not full, and the state."""
        copies = []
        if cached % BLOCK:
            for pool in self._held:
                copies += self._take_partial_block(pool, cached)
        if self._state_pool:
            copies += self._take_state(self._state_pool, cached)
        return [copy for copy in copies if copy.source != copy.destination]

    def _take_partial_block(self, pool: BlockPool, cached: int) -> list[BlockCopy]:
        """Copy the last cached block, or take it over if nobody uses it and nothing of value is overwritten."""
        digest, tokens = self._lookup.key(cached // BLOCK, cached)
        _, found = pool.closest(digest, tokens)
        assert found
        if not found.users and (self._request.is_tentative or found.tokens == tokens):
            pool.publish(pool.share(found), digest, tokens)
            self._append(pool, found)
            return []
        own = pool.take()
        self._append(pool, own)
        return [BlockCopy(pool.group, found.id, own.id)]

    def _take_state(self, pool: BlockPool, cached: int) -> list[BlockCopy]:
        if not cached:
            self.state = pool.take()
            return []
        saved = self._lookup.saved_state(cached)
        # A saved state that nobody uses counts as room, and holding it takes that room away.
        room_needed = 1 if saved.users else 2
        if pool.room >= room_needed:
            self._initial_state = pool.share(saved)
        self.state = pool.take()
        return [BlockCopy(RECURRENT, saved.id, self.state.id)]

    def _append(self, pool: BlockPool, block: Block) -> None:
        table = self.tables[pool.group]
        self._held[pool][len(table)] = block
        table.append(block.id)

    def missing(self, length: int, chunk_tokens: int) -> dict[BlockPool, int]:
        """Count the blocks that the sequence must still take to grow to `length`, by `chunk_tokens` at a time."""
        missing = {}
        for pool in self._held:
            count = max(0, groups(length, BLOCK) - len(self.tables[pool.group]))
            if pool.group.window:  # A window gives back old blocks as it takes new ones.
                count = min(count, groups(chunk_tokens, BLOCK) + 1)
            missing[pool] = count
        return missing

    def can_reach(self, length: int, chunk_tokens: int, promised: Sequence[Mapping[BlockPool, int]] = ()) -> bool:
        """Whether the pools have room for the missing blocks, beside those that are `promised` to other sequences."""
        for pool, count in self.missing(length, chunk_tokens).items():
            for promise in promised:
                count += promise[pool]
            if count > pool.room:
                return False
        if self._state_pool and not self.state:
            return self._state_pool.room > 0
        return True

    def extend(self, length: int) -> None:
        """Take new blocks until the tables cover `length` tokens."""
        for pool in self._held:
            while len(self.tables[pool.group]) * BLOCK < length:
                self._append(pool, pool.take())

    def save_state(self, length: int) -> list[BlockCopy]:
        """A recurrent state cannot be wound back, so it is copied at each resume point, if there is room."""
        pool = self._state_pool
        if not (pool and self.state and length in self.resume_points and pool.room):
            return []
        block = pool.take()
        self._unpublished_states.append((block, length))
        return [BlockCopy(RECURRENT, self.state.id, block.id)]

    def publish(self, length: int) -> None:
        """Let others find the first `length` tokens, and give back the blocks that have left their window."""
        for index in range(self._published // BLOCK, groups(length, BLOCK)):
            digest, tokens = self._lookup.key(index, length)
            for pool, blocks in self._held.items():
                pool.publish(blocks[index], digest, tokens)
        if self._published <= self._request.prompt_length - 1 <= length:
            self._mark_prompt_end()
        self._published = length
        while self._unpublished_states:
            block, saved_length = self._unpublished_states.pop()
            self._release_state(block, publish_at=saved_length)
        for pool in self._held:
            if pool.group.window:
                self._slide_window(pool, length)

    def _mark_prompt_end(self) -> None:
        """The mark is on a block, so that it cannot outlive the prompt and lead on into another request's blocks."""
        prompt_length = self._request.prompt_length
        index = (prompt_length - 2) // BLOCK
        end = tuple(self._request.identities(index * BLOCK, prompt_length))
        for blocks in self._held.values():
            if index in blocks:
                blocks[index].prompt_ends |= {end}

    def _slide_window(self, pool: BlockPool, length: int) -> None:
        """Give back the blocks before the window. The pool drops them first, unless a resume point needs them."""
        blocks = self._held[pool]
        first_visible = pool.group.first_visible
        oldest = len(self.tables[pool.group]) - len(blocks)
        for index in range(oldest, first_visible(length) // BLOCK):
            is_wanted = any(first_visible(point) // BLOCK <= index <= point // BLOCK for point in self.resume_points)
            pool.release(blocks.pop(index), is_expendable=not is_wanted)

    def release(self, keeps_state: bool) -> None:
        """Give back every block. `keeps_state` says that the recurrent state is that of the published tokens."""
        for pool, blocks in self._held.items():
            for block in reversed(blocks.values()):  # The pool then drops the sequence's end before its start.
                pool.release(block)
        for block, _ in self._unpublished_states:
            self._release_state(block)
        if self.state:
            self._release_state(self.state, publish_at=self._published if keeps_state else None)
        if self._initial_state:
            self._release_state(self._initial_state)

    def _release_state(self, block: Block, publish_at: int | None = None) -> None:
        """With `publish_at`, others can then find the block as the state after that many tokens."""
        assert self._state_pool
        if publish_at:
            self._state_pool.publish(block, *self._lookup.state_key(publish_at))
        self._state_pool.release(block)

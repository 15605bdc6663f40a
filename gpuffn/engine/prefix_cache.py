"""Prefix caching: how the cache knows a request's blocks, and how much of the request it holds already.

A block is known by its own tokens, and by a digest of all the tokens before them.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuffn.engine.blocks import Block, BlockPool, Tokens, common_prefix
from gpuffn.engine.request import Request
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import RECURRENT

_ANSWER_BIT = 1 << 31  # No token's id has this bit.


class PrefixMatch(NamedTuple):
    usable: int
    """This many of the first tokens need not be computed."""
    seen: int
    """Some layers, at least, hold the tokens up to here."""


def reusable_tokens(request: Request, source: Request) -> int:
    """Return how many tokens `request` may take from the cache, once `source` has computed its own."""
    if request.cache_scope != source.cache_scope:
        return 0
    common = common_prefix(source.history, request.history)
    if source.images or request.images:
        common = common_prefix(source.identities(0, common), request.identities(0, common))
    allowed = request.whole_messages(common)
    if common >= source.prompt_length:
        allowed = max(allowed, source.prompt_length - 1)
    return min(allowed, request.first_output)


class PrefixLookup:
    """Searches the pools for the blocks of one request. It takes none of them."""

    def __init__(self, pools: Sequence[BlockPool], request: Request, salt: bytes, answer_start: int | None) -> None:
        """Only blocks that were computed under the same `salt` are found.

        With `answer_start`, the tokens from there on are computed otherwise, and never stand in for a prompt's.
        """
        self.request = request
        self.state_pool = next((pool for pool in pools if pool.group == RECURRENT), None)
        self.attention_pools = [pool for pool in pools if pool is not self.state_pool]
        self._history = request.history
        self._answer_start = answer_start
        self._digests = [salt]
        """Each block has a digest of all the tokens before it."""

    def key(self, index: int, length: int) -> tuple[bytes, Tokens]:
        """Return the digest of the block at `index`, and those of its tokens that come before `length`."""
        while len(self._digests) <= index:
            end = len(self._digests) * BLOCK
            tokens = repr(self._marked_tokens(end - BLOCK, end)).encode()
            self._digests.append(hashlib.sha256(self._digests[-1] + tokens).digest())
        start = index * BLOCK
        return self._digests[index], tuple(self._marked_tokens(start, min(start + BLOCK, length)))

    def state_key(self, length: int) -> tuple[bytes, Tokens]:
        """The recurrent state after `length` tokens has the key of the block that holds the last of them."""
        return self.key((length - 1) // BLOCK, length)

    def saved_state(self, length: int) -> Block:
        """Return the recurrent state after `length` tokens, which `match` has found."""
        digest, tokens = self.state_key(length)
        return self._saved_states(digest, tokens)[len(tokens)]

    def match(self) -> PrefixMatch:
        """Find the longest start of the request that it may take from the cache."""
        request = self.request
        most = 0 if request.is_retry else request.first_output
        if most and request.message_ends is not None:
            seen = self._match_up_to(len(self._history)).seen
            allowed = max(request.whole_messages(seen), self._earlier_prompt(seen))
            most = min(most, allowed)
        return self._match_up_to(most)

    def _marked_tokens(self, start: int, stop: int) -> list[int]:
        """Return a slice of the history, in which the tokens of the answer differ from those of any prompt."""
        tokens = self.request.identities(start, stop)
        if self._answer_start is None or stop <= self._answer_start:
            return tokens
        prompt_count = max(0, self._answer_start - start)
        return tokens[:prompt_count] + [token | _ANSWER_BIT for token in tokens[prompt_count:]]

    def _saved_states(self, digest: bytes, tokens: Tokens) -> dict[int, Block]:
        """Return the recurrent states that were saved within a block, by how many of its `tokens` each has read."""
        assert self.state_pool
        states = {}
        for block in self.state_pool.starting_like(digest, tokens):
            count = len(block.tokens)
            if block.tokens == tokens[:count]:
                states[count] = block
        return states

    def _earlier_prompt(self, seen: int) -> int:
        """Return the length, less its last token, of the longest cached prompt with which the history starts."""
        for start in reversed(range(0, seen, BLOCK)):
            digest, tokens = self.key(start // BLOCK, seen)
            own = tuple(self.request.identities(start, start + BLOCK + 1))
            lengths = []
            for pool in self.attention_pools:
                for block in pool.starting_like(digest, tokens):
                    lengths += [len(end) for end in block.prompt_ends if end == own[: len(end)]]
            if lengths:
                return min(seen, start + max(lengths) - 1)
        return 0

    def _match_up_to(self, most: int) -> PrefixMatch:
        usable = 0
        seen = 0
        # Each pool has every block from this position up to the one in hand. A windowed pool may lack earlier ones.
        unbroken_from = dict.fromkeys(self.attention_pools, 0)
        for start in range(0, most, BLOCK):
            digest, tokens = self.key(start // BLOCK, most)
            found = {pool: pool.closest(digest, tokens)[0] for pool in self.attention_pools}
            in_every_pool = min(found.values(), default=BLOCK)
            if any(found.values()):
                seen = start + max(found.values())

            # A recurrent model can go on only from where a state was saved.
            counts = list(self._saved_states(digest, tokens)) if self.state_pool else [in_every_pool]
            for count in counts:
                if 0 < count <= in_every_pool and _holds_all_visible(unbroken_from, start + count):
                    usable = max(usable, start + count)

            broken = [pool for pool, count in found.items() if count < BLOCK]
            if any(not pool.group.window for pool in broken):
                break
            unbroken_from |= dict.fromkeys(broken, start + BLOCK)
        if usable == 1:  # To copy a block costs more than to compute one token.
            usable = 0
        return PrefixMatch(usable, seen)


def _holds_all_visible(unbroken_from: Mapping[BlockPool, int], position: int) -> bool:
    """Whether each pool has all the earlier tokens to which the token at `position` attends."""
    return all(pool.group.first_visible(position) >= first for pool, first in unbroken_from.items())

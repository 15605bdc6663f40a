"""Who uses each block of the cache, and which tokens it holds. A pool is plain data, and touches no device."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.nn.cache import RECURRENT, Group

Tokens = tuple[int, ...]
_FIRST_BLOCKS = 64
_FIRST_STATES = 4


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both sequences start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


@dataclass(eq=False, slots=True)
class Block:
    id: int
    users: int = 0
    digest: bytes = b""
    """This is the digest of all the tokens before the block's own."""
    tokens: Tokens = ()
    """The block can be found again by these tokens, if any. A recurrent state is the one after exactly these."""
    prompt_ends: frozenset[Tokens] = frozenset()
    """Each prompt whose last token but one is in this block has its tokens here, from the start of the block on."""


class BlockCopy(NamedTuple):
    """An order to copy the contents of one block into another, on the device."""

    group: Group
    source: int
    destination: int


class BlockPool:
    """The blocks of one group of layers. The pool grows up to `limit`, and then evicts the least recently used."""

    def __init__(self, group: Group, limit: int, size: int = 0) -> None:
        self.group = group
        self.limit = limit
        self.size = size
        self._empty = [Block(index) for index in reversed(range(size))]
        self._idle: OrderedDict[Block, None] = OrderedDict()
        """Nobody uses these blocks, but they can still be found. The least recently used is first."""
        self._expendable: OrderedDict[Block, None] = OrderedDict()
        """These are like the idle blocks, and are evicted before them."""
        self._index: dict[tuple[bytes, int], dict[Block, None]] = {}
        """The published blocks are kept by their digests and first tokens."""

    @property
    def unused(self) -> int:
        return len(self._empty) + len(self._idle) + len(self._expendable)

    @property
    def room(self) -> int:
        return self.unused + max(0, self.limit - self.size)

    def _grow(self) -> None:
        """Double the pool, up to its limit. Past the limit, it grows by an eighth."""
        if self.size < self.limit:
            first = _FIRST_STATES if self.group == RECURRENT else _FIRST_BLOCKS
            size = min(self.limit, max(first, 2 * self.size))
        else:
            size = self.size + 1 + self.size // 8
        self._empty = [Block(index) for index in reversed(range(self.size, size))]
        self.size = size

    def take(self) -> Block:
        """Return a block for one user to write to. A pool that has no room goes past its limit."""
        if not self._empty and (self.size < self.limit or not self.unused):
            self._grow()
        if self._empty:
            block = self._empty.pop()
        elif self._expendable:
            block, _ = self._expendable.popitem(last=False)
        else:
            block, _ = self._idle.popitem(last=False)
        self._withdraw(block)
        block.users = 1
        block.prompt_ends = frozenset()
        return block

    def share(self, block: Block) -> Block:
        self._idle.pop(block, None)
        self._expendable.pop(block, None)
        block.users += 1
        return block

    def release(self, block: Block, is_expendable: bool = False) -> None:
        """Take one user off the block. An expendable block is evicted before any other."""
        block.users -= 1
        if block.users:
            return
        if not block.tokens:
            self._empty.append(block)
        elif is_expendable:
            self._expendable[block] = None
        else:
            self._idle[block] = None

    def publish(self, block: Block, digest: bytes, tokens: Tokens) -> None:
        """Let the block be found by `digest` and `tokens`, and no longer by what it held before."""
        self._withdraw(block)
        block.digest = digest
        block.tokens = tokens
        self._index.setdefault((digest, tokens[0]), {})[block] = None

    def _withdraw(self, block: Block) -> None:
        if block.tokens:
            key = (block.digest, block.tokens[0])
            block.tokens = ()
            del self._index[key][block]
            if not self._index[key]:
                del self._index[key]

    def forget(self) -> None:
        """Make every published block impossible to find."""
        for blocks in list(self._index.values()):
            for block in list(blocks):
                self._withdraw(block)

    def starting_like(self, digest: bytes, tokens: Tokens) -> Iterable[Block]:
        """Return the blocks that have this digest, and start with the first of `tokens`."""
        return self._index.get((digest, tokens[0]), ())

    def closest(self, digest: bytes, tokens: Tokens) -> tuple[int, Block | None]:
        """Return the most of `tokens` that any block starts with, and that block."""
        most = 0
        best = None
        for block in self.starting_like(digest, tokens):
            if block.tokens == tokens:
                return len(tokens), block
            is_closer = most < len(tokens) and block.tokens[: most + 1] == tokens[: most + 1]
            if is_closer:
                most = common_prefix(block.tokens, tokens)
                best = block
        return most, best

"""Who uses each block of the cache, and which tokens it holds. It is plain data, and touches no device."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuffn.models.cache import RECURRENT, Group

Tokens = tuple[int, ...]
_FIRST_BLOCKS, _FIRST_STATES = 64, 4


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(eq=False, slots=True)
class Block:
    id: int
    users: int = 0
    prefix: bytes = b""
    """A digest of all the tokens before its own."""
    tokens: Tokens = ()
    """Those by which it can be found again, if any. A recurrent state is the one after exactly these."""
    prompt_ends: frozenset[Tokens] = frozenset()
    """How the prompts end whose last token but one it holds: their tokens from the start of this block on."""


class BlockPool:
    """The blocks of one group of layers. It grows up to `limit`, and then drops the least recently used."""

    def __init__(self, group: Group, limit: int, size: int = 0) -> None:
        self.group, self.limit, self.size = group, limit, size
        self._empty = [Block(index) for index in reversed(range(size))]
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._expendable: OrderedDict[Block, None] = OrderedDict()
        self._index: dict[tuple[bytes, int], dict[Block, None]] = {}

    @property
    def unused(self) -> int:
        return len(self._empty) + len(self._idle) + len(self._expendable)

    @property
    def room(self) -> int:
        return self.unused + max(0, self.limit - self.size)

    def take(self) -> Block:
        """With no room it goes past its limit."""
        if not self._empty and (self.size < self.limit or not self.unused):
            first = _FIRST_STATES if self.group == RECURRENT else _FIRST_BLOCKS
            size = max(min(self.limit, max(first, 2 * self.size)), self.size + 1)
            size += self.size // 8 if size > self.limit else 0
            self._empty, self.size = [Block(index) for index in reversed(range(self.size, size))], size
        block = self._empty.pop() if self._empty else (self._expendable or self._idle).popitem(last=False)[0]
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
        """An expendable block is dropped before any other."""
        block.users -= 1
        if block.users:
            return
        if block.tokens:
            (self._expendable if is_expendable else self._idle)[block] = None
        else:
            self._empty.append(block)

    def publish(self, block: Block, prefix: bytes, tokens: Tokens) -> None:
        self._withdraw(block)
        block.prefix, block.tokens = prefix, tokens
        self._index.setdefault((prefix, tokens[0]), {})[block] = None

    def _withdraw(self, block: Block) -> None:
        if block.tokens:
            key, block.tokens = (block.prefix, block.tokens[0]), ()
            del self._index[key][block]
            if not self._index[key]:
                del self._index[key]

    def forget(self) -> None:
        """Make every block that holds something impossible to find."""
        for block in [block for blocks in self._index.values() for block in blocks]:
            self._withdraw(block)

    def starting_like(self, prefix: bytes, tokens: Tokens) -> Iterable[Block]:
        return self._index.get((prefix, tokens[0]), ())

    def closest(self, prefix: bytes, tokens: Tokens) -> tuple[int, Block | None]:
        """The block that starts with the most of `tokens`, after the number of those."""
        best: tuple[int, Block | None] = 0, None
        for block in self.starting_like(prefix, tokens):
            if block.tokens == tokens:
                return len(tokens), block
            if best[0] < len(tokens) and block.tokens[: best[0] + 1] == tokens[: best[0] + 1]:
                best = common_prefix(block.tokens, tokens), block
        return best

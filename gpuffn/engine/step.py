"""What the scheduler hands to the runner: a step, which has a chunk of tokens for each of some requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuffn.engine.blocks import BlockCopy
from gpuffn.engine.images import TileSpan
from gpuffn.engine.quotas import Quota
from gpuffn.engine.request import Request
from gpuffn.kernels.operands import groups
from gpuffn.kernels.positions import BLOCK
from gpuffn.nn.cache import Group

UNREAD = -1
"""This id stands for a token that the previous step draws, and that the host has not read yet."""


class Chunk(NamedTuple):
    """The consecutive tokens of one request that a step computes."""

    request: Request
    start: int
    """The first token has this position in the request."""
    tokens: list[int]
    outputs: int
    """This many of the last tokens need logits."""
    drafts: list[int]
    """These are the last of `tokens`, where those are only guesses."""
    tables: Mapping[Group, Sequence[int]]
    """The request has a block table for each group of attention layers."""
    state: int
    """This block holds the request's recurrent state, if the model has one."""
    long_rope: bool

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def settings(self) -> bytes:
        """The sampler's settings for each of the chunk's outputs."""
        end = self.end
        return b"".join(map(self.request.settings, range(end - self.outputs, end)))

    @property
    def is_prefill(self) -> bool:
        return len(self.tokens) - len(self.drafts) > 1 or not self.outputs

    @property
    def tile_spans(self) -> list[TileSpan]:
        """The tiles of images to which some of the chunk's tokens belong."""
        images = self.request.images
        return images.within(self.start, self.end) if images else []

    def visible_blocks(self, group: Group) -> Sequence[int]:
        """Return the part of the block table that the chunk's tokens attend to."""
        return self.tables[group][group.first_visible(self.start) // BLOCK : groups(self.end, BLOCK)]

    def split_at(self, position: int) -> tuple["Chunk", "Chunk"]:
        """Split off the tokens before `position`, of which none may have an output. Either part may be empty."""
        count = min(max(0, position - self.start), len(self.tokens))
        before = self._replace(tokens=self.tokens[:count], outputs=0, drafts=[])
        after = self._replace(start=self.start + count, tokens=self.tokens[count:])
        return before, after


def with_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, range]]:
    """Yield each chunk with its rows among the step's logits."""
    first = 0
    for chunk in chunks:
        yield chunk, range(first, first + chunk.outputs)
        first += chunk.outputs


@dataclass
class Step:
    """One pass through the model. `tokens_left` and `outputs_left` are the room that is neither used nor reserved."""

    tokens_left: int
    outputs_left: int
    reserved: dict[Request, Quota] = field(default_factory=dict)
    copies: list[BlockCopy] = field(default_factory=list)
    """These copies are made before the pass, in this order."""
    chunks: list[Chunk] = field(default_factory=list)

    def reserve(self, quotas: Mapping[Request, Quota]) -> None:
        for request, quota in quotas.items():
            self.reserved[request] = quota
            self.tokens_left -= quota.tokens
            self.outputs_left -= quota.outputs

    def claim(self, request: Request) -> None:
        """Free the room that was reserved for `request`, whose turn has come."""
        if request in self.reserved:
            quota = self.reserved.pop(request)
            self.tokens_left += quota.tokens
            self.outputs_left += quota.outputs

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.tokens_left -= len(chunk.tokens)
        self.outputs_left -= chunk.outputs

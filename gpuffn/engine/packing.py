"""Whole sequences side by side in one step, for encoding and for training."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.models.batch import Batch, Packing
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import zeros


class PackedInputs:
    """A batch of `tokens` whose values can be written anew before each replay."""

    def __init__(self, device: Device, tokens: int) -> None:
        self._words, self._tokens = zeros(5 * tokens, "u32", device=device), tokens
        ids, positions, types = (self._words.span(index * tokens, tokens) for index in range(3))
        self.batch = Batch(ids, Packing(positions, self._words.span(3 * tokens, tokens, 2), types))

    def write(self, sequences: Sequence[Array], second_texts: Sequence[int] | None = None) -> Array:
        """Returns where each starts. `second_texts` has, for each, the position from which its tokens have type 1."""
        used = sum(map(len, sequences))
        lengths = np.array([*map(len, sequences), *[1] * (self._tokens - used)])  # a token of padding sees only itself
        starts: Array = np.cumsum(lengths) - lengths
        spans = np.repeat(np.stack([starts, starts + lengths], -1), lengths, 0)
        words = np.zeros((3, self._tokens), np.uint32)
        words[0, :used], words[1] = np.concatenate(sequences), np.arange(self._tokens) - spans[:, 0]
        if second_texts is not None:
            words[2, :used] = words[1, :used] >= np.repeat(second_texts, lengths[: len(sequences)])
        self._words.write(np.concatenate([words.ravel(), spans.ravel()]))
        return starts[: len(sequences)]


class Pack(NamedTuple):
    members: range
    tokens: int


def packs(lengths: Iterable[int], most_tokens: int, most_sequences: int) -> Iterator[Pack]:
    """Consecutive sequences. One that is over `most_tokens` is a pack by itself."""
    first = end = tokens = 0
    for length in lengths:
        if end > first and (tokens + length > most_tokens or end - first == most_sequences):
            yield Pack(range(first, end), tokens)
            first, tokens = end, 0
        end, tokens = end + 1, tokens + length
    if end > first:
        yield Pack(range(first, end), tokens)

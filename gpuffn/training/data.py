"""A run's examples: all checked before it starts, and then dealt out in an order that follows from the seed."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.packing import packs
from gpuffn.errors import ArgumentError
from gpuffn.llm.prompts import Prompts
from gpuffn.training.files import Examples
from gpuffn.training.reading import read_examples
from gpuffn.training.settings import Settings
from gpuffn.training.turns import Example, Tokens

_USUAL_HOLDOUT = 0.05
_FEWEST_FOR_HOLDOUT = 100
_MOST_HELD_OUT = 200


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


def _held_out_count(total: int, share: float | None) -> int:
    if share is None:
        return min(_MOST_HELD_OUT, round(_USUAL_HOLDOUT * total)) if total >= _FEWEST_FOR_HOLDOUT else 0
    return max(1, round(share * total)) if share else 0


def _sequences(examples: Sequence[Example]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example]


class Data:
    def __init__(
        self, prompts: Prompts, settings: Settings, examples: Examples, eval_examples: Examples | None, progress: bool
    ) -> None:
        if eval_examples is not None and settings.holdout:
            raise ArgumentError("holdout takes examples to hold out, and eval_examples has them already: give one")
        self._settings = settings
        self.examples, digest = read_examples("examples", examples, prompts, settings, progress)
        if eval_examples is None:
            self.held_out = self._hold_out()
        else:
            self.held_out = read_examples("eval_examples", eval_examples, prompts, settings, progress).examples
        self.rows_digest = f"{len(self.examples)} of {digest}"

    def _hold_out(self) -> list[Example]:
        """Take the examples that only measure the loss out of `examples`, and return them."""
        total = len(self.examples)
        share = self._settings.holdout
        count = _held_out_count(total, share)
        if count >= total:
            raise ArgumentError(f"holdout must leave an example to train on, got {share} of {total}")
        chosen = set(np.random.default_rng([self._settings.seed, 0]).permutation(total)[:count].tolist())
        held = [each for index, each in enumerate(self.examples) if index in chosen]
        self.examples = [each for index, each in enumerate(self.examples) if index not in chosen]
        return held

    def batch(self, step: int) -> list[Example]:
        size = self._settings.batch_size
        count = len(self.examples)
        batch = []
        for index in range(step * size, (step + 1) * size):
            epoch, position = divmod(index, count)
            if self._settings.shuffle:
                position = _order(self._settings.seed, epoch, count)[position]
            batch.append(self.examples[position])
        return batch

    @functools.cached_property
    def most_tokens(self) -> int:
        """The most tokens in one pack."""
        lengths = [sum(len(each.ids) for each in example) for example in self.examples]
        # A batch that is larger than the data set has some examples more than once.
        longest_first = itertools.cycle(sorted(lengths, reverse=True))
        largest_batch = sum(itertools.islice(longest_first, self._settings.batch_size))
        longest_sequence = max(len(each.ids) for each in _sequences([*self.examples, *self.held_out]))
        return max(min(largest_batch, self._settings.pack_tokens), longest_sequence)

    def packs(self, examples: Sequence[Example]) -> Iterator[list[Tokens]]:
        sequences = _sequences(examples)
        lengths = [len(each.ids) for each in sequences]
        for members, _ in packs(lengths, self.most_tokens, len(sequences)):
            yield sequences[members.start : members.stop]

    @property
    def tokens_digest(self) -> str:
        digest = hashlib.sha256()
        for ids, learned in _sequences(self.examples):
            digest.update(len(ids).to_bytes(4) + ids.tobytes() + learned.tobytes())
        return digest.hexdigest()

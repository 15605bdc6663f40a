"""A run's examples: all checked before it starts, and then dealt out in an order that follows from the seed."""

import functools
import hashlib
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

_USUAL_HOLDOUT, _FEWEST_FOR_HOLDOUT, _MOST_HELD_OUT = 0.05, 100, 200


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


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
        total, share = len(self.examples), self._settings.holdout
        usual = min(_MOST_HELD_OUT, round(_USUAL_HOLDOUT * total)) * (total >= _FEWEST_FOR_HOLDOUT)
        count = usual if share is None else max(round(share * total), share > 0)
        if count >= total:
            raise ArgumentError(f"holdout must leave an example to train on, got {share} of {total}")
        chosen = set(np.random.default_rng([self._settings.seed, 0]).permutation(total)[:count].tolist())
        held = [each for index, each in enumerate(self.examples) if index in chosen]
        self.examples = [each for index, each in enumerate(self.examples) if index not in chosen]
        return held

    def batch(self, step: int) -> list[Example]:
        size, count, settings = self._settings.batch_size, len(self.examples), self._settings
        places = (divmod(index, count) for index in range(step * size, (step + 1) * size))
        return [
            self.examples[_order(settings.seed, epoch, count)[at] if settings.shuffle else at] for epoch, at in places
        ]

    @functools.cached_property
    def most_tokens(self) -> int:
        """In one pack."""
        size, everything = self._settings.batch_size, [*self.examples, *self.held_out]
        totals = sorted(sum(len(each.ids) for each in example) for example in self.examples)
        in_a_batch = sum((totals[-size:] * size)[-size:]) if size > len(totals) else sum(totals[-size:])
        return max(min(in_a_batch, self._settings.pack_tokens), *(len(ids) for each in everything for ids, _ in each))

    def packs(self, examples: Sequence[Example]) -> Iterator[list[Tokens]]:
        sequences = [each for example in examples for each in example]
        for members, _ in packs((len(each.ids) for each in sequences), self.most_tokens, len(sequences)):
            yield sequences[members.start : members.stop]

    @property
    def tokens_digest(self) -> str:
        whole = hashlib.sha256()
        for ids, learned in (each for example in self.examples for each in example):
            whole.update(len(ids).to_bytes(4) + ids.tobytes() + learned.tobytes())
        return whole.hexdigest()

"""Speculative decoding: guesses at the next tokens, which one step then checks together.

A guess is kept only if it is the very token that the model draws there, so the text is the same with any drafts.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuffn.checks import Array
from gpuffn.engine.blocks import common_prefix
from gpuffn.engine.engine import Engine
from gpuffn.engine.generation import Generation
from gpuffn.engine.request import Output, Request
from gpuffn.errors import NumericalError

# Costs are in plain decode steps. They are fixed and not timed, so that one seed still gives one text.
_ROUND_COST, _TOKEN_COST = 0.4, 0.12
_ALLOWANCE = 0.02  # for each token, towards trying again
_MOST_CREDIT, _MOST_DEBT = 8.0, 4.0
_FEWEST, _MOST = 3, 15  # with the token before them, whole tiles
_MOST_SEQUENCES = 4  # more keep the device busy without drafts
_NGRAM, _CONVINCING, _CANDIDATES = 3, 8, 16


@dataclass
class _Account:
    """What drafts have saved one sequence, less what they have cost it."""

    credit: float = 1.0
    length: int = _FEWEST
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    followers: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    """The positions that follow each run of a few tokens."""
    indexed: int = _NGRAM

    def update(self, generation: Generation, token_cost: float) -> None:
        stats = generation.stats
        self.credit += _ALLOWANCE * (len(generation.tokens) - self.tokens)
        if drafted := stats.drafted_tokens - self.drafted:
            accepted = stats.accepted_tokens - self.accepted
            self.credit += accepted - _ROUND_COST - drafted * token_cost
            if accepted == drafted or 2 * accepted < drafted:
                self.length = min(_MOST, 2 * self.length + 1) if accepted == drafted else max(_FEWEST, self.length // 2)
        self.credit = min(self.credit, _MOST_CREDIT)
        self.tokens, self.drafted, self.accepted = len(generation.tokens), stats.drafted_tokens, stats.accepted_tokens


class Speculation:
    """Drafts for a sequence for as long as they pay, and now and then tries again."""

    draft_cost = 0.0

    def __init__(self) -> None:
        self._accounts: weakref.WeakKeyDictionary[Generation, _Account] = weakref.WeakKeyDictionary()

    def _due(self, running: list[Request]) -> list[tuple[Generation, _Account]]:
        due = []
        for each in running if len(running) <= _MOST_SEQUENCES else ():
            if isinstance(each, Generation) and each.takes_drafts:
                account = self._accounts.setdefault(each, _Account())
                account.update(each, _TOKEN_COST * len(running) + self.draft_cost)
                due += [(each, account)] if self._is_promising(each.history, account) else []
        return due

    def is_due(self, running: list[Request]) -> bool:
        return bool(self._due(running))

    def propose(self, running: list[Request]) -> None:
        for generation, account in self._due(running):
            if (count := min(account.length, generation.max_positions - len(generation.history))) > 0:
                generation.drafts = self._guess(generation, account, count)

    def _is_promising(self, history: list[int], account: _Account) -> bool:
        return account.credit >= 0

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        raise NotImplementedError


class PromptDrafts(Speculation):
    """Guesses that the text goes on as it did where its last tokens occurred before."""

    @staticmethod
    def _source(history: list[int], account: _Account) -> tuple[int, int]:
        """How many tokens agree before the best earlier place, and that place."""
        for position in range(account.indexed, len(history)):
            account.followers.setdefault(tuple(history[position - _NGRAM : position]), []).append(position)
        account.indexed = max(account.indexed, len(history))
        backwards, places = history[: -2 * _CONVINCING - 1 : -1], account.followers.get(tuple(history[-_NGRAM:]), [])
        befores = ((history[max(0, place - len(backwards)) : place][::-1], place) for place in places[-_CANDIDATES:])
        return max(((common_prefix(before, backwards), place) for before, place in befores), default=(0, 0))

    def _is_promising(self, history: list[int], account: _Account) -> bool:
        agreeing, _ = self._source(history, account)
        return agreeing >= (_NGRAM if account.credit >= 0 else _CONVINCING) and account.credit > -_MOST_DEBT

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        _, place = self._source(generation.history, account)
        return (generation.history[place : place + count] * count)[:count]  # a short loop goes round again


class _Draft(Request):
    """It draws with the same noise as the sequence that it guesses at, so the two agree wherever their odds do."""

    is_tentative = True

    def __init__(self, generation: Generation, count: int) -> None:
        super().__init__(
            list(generation.history), len(generation.history) + count - 1, generation.stable, generation.salt
        )
        self._generation, self.sampling, self.is_plain = generation, generation.sampling, generation.is_plain
        self.answer_start = generation.answer_start
        self.prompt_length = generation.prompt_length
        if not generation.stats.drafted_tokens:  # Later drafts go on from this sequence's own tokens.
            self.message_ends = generation.message_ends
        self.has_output = True

    def settings(self, position: int) -> bytes:
        return self._generation.settings(position)

    def edits(self, drafts: Sequence[int]) -> Array | None:
        return self._generation.edits(self.history[len(self._generation.history) :])

    def accept(self, output: Output) -> None:
        self.history.append(output.token)
        self.repair()

    def repair(self) -> None:
        if len(self.history) > self.max_positions:
            self.finish_reason = self.finish_reason or "length"


class ModelDrafts(Speculation):
    def __init__(self, engine: Engine, vocabulary: int, draft_cost: float) -> None:
        """`draft_cost` is that of a step of the draft model, in steps of the model."""
        super().__init__()
        self._engine, self._vocabulary, self.draft_cost = engine, vocabulary, draft_cost

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        if (count := min(count, self._engine.runner.context - len(generation.history))) < 1:
            return []
        self._engine.finish(draft := _Draft(generation, count))
        if isinstance(draft.error, NumericalError):
            account.credit = -_MOST_DEBT
        elif draft.error:
            raise draft.error
        return [min(token, self._vocabulary - 1) for token in draft.history[len(generation.history) :]]

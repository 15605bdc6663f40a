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
_ROUND_COST = 0.4
_TOKEN_COST = 0.12
_ALLOWANCE = 0.02  # Each new token earns this much credit, towards trying again.
_MOST_CREDIT = 8.0
_MOST_DEBT = 4.0

# With the token before them, these numbers of drafts fill whole tiles.
_FEWEST_DRAFTS = 3
_MOST_DRAFTS = 15
_MOST_SEQUENCES = 4  # More sequences keep the device busy without drafts.

_NGRAM = 3  # An earlier place is found by this many tokens.
_CONVINCING = 8  # Where this many tokens agree, a draft is tried even in debt.
_CANDIDATES = 16  # Only this many of the latest places are compared.


@dataclass
class _Account:
    """What drafts have saved one sequence, less what they have cost it."""

    credit: float = 1.0
    length: int = _FEWEST_DRAFTS
    """The next draft has this many tokens."""
    tokens: int = 0
    """This count and the next two are the generation's at the last update."""
    drafted: int = 0
    accepted: int = 0
    followers: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    """Each n-gram of the history has the positions that follow it."""
    indexed: int = _NGRAM
    """`followers` has the positions before this one."""

    def update(self, generation: Generation, token_cost: float) -> None:
        stats = generation.stats
        token_count = len(generation.tokens)
        drafted = stats.drafted_tokens - self.drafted
        accepted = stats.accepted_tokens - self.accepted
        self.credit += _ALLOWANCE * (token_count - self.tokens)
        if drafted:
            self.credit += accepted - _ROUND_COST - drafted * token_cost
            if accepted == drafted:
                self.length = min(_MOST_DRAFTS, 2 * self.length + 1)
            elif 2 * accepted < drafted:
                self.length = max(_FEWEST_DRAFTS, self.length // 2)
        self.credit = min(self.credit, _MOST_CREDIT)
        self.tokens = token_count
        self.drafted = stats.drafted_tokens
        self.accepted = stats.accepted_tokens


class Speculation:
    """Drafts for a sequence for as long as they pay, and now and then tries again."""

    draft_cost = 0.0

    def __init__(self) -> None:
        self._accounts: weakref.WeakKeyDictionary[Generation, _Account] = weakref.WeakKeyDictionary()

    def _due(self, running: list[Request]) -> list[tuple[Generation, _Account]]:
        """Return the generations that should get drafts now, each with its account."""
        sequences = len(running)
        if sequences > _MOST_SEQUENCES:
            return []
        due = []
        for request in running:
            if isinstance(request, Generation) and request.takes_drafts:
                account = self._accounts.setdefault(request, _Account())
                account.update(request, token_cost=_TOKEN_COST * sequences + self.draft_cost)
                if self._is_promising(request.history, account):
                    due.append((request, account))
        return due

    def is_due(self, running: list[Request]) -> bool:
        return bool(self._due(running))

    def propose(self, running: list[Request]) -> None:
        for generation, account in self._due(running):
            count = min(account.length, generation.max_positions - len(generation.history))
            if count > 0:
                generation.drafts = self._guess(generation, account, count)

    def _is_promising(self, history: list[int], account: _Account) -> bool:
        return account.credit >= 0

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        raise NotImplementedError


class PromptDrafts(Speculation):
    """Guesses that the text goes on as it did where its last tokens occurred before."""

    @staticmethod
    def _source(history: list[int], account: _Account) -> tuple[int, int]:
        """Find the earlier place whose text ends most like the history. Return how many tokens agree, and the place."""
        for position in range(account.indexed, len(history)):
            ngram = tuple(history[position - _NGRAM : position])
            account.followers.setdefault(ngram, []).append(position)
        account.indexed = max(account.indexed, len(history))
        ending = history[-2 * _CONVINCING :]
        places = account.followers.get(tuple(history[-_NGRAM:]), [])
        best = (0, 0)
        for place in places[-_CANDIDATES:]:
            before = history[max(0, place - len(ending)) : place]
            agreeing = common_prefix(before[::-1], ending[::-1])
            best = max(best, (agreeing, place))
        return best

    def _is_promising(self, history: list[int], account: _Account) -> bool:
        agreeing, _ = self._source(history, account)
        needed = _NGRAM if account.credit >= 0 else _CONVINCING
        return agreeing >= needed and account.credit > -_MOST_DEBT

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        _, place = self._source(generation.history, account)
        following = generation.history[place : place + count]
        return (following * count)[:count]  # A short loop goes round again.


class _Draft(Request):
    """The draft model's request. It draws with the generation's own noise, so the two agree wherever their odds do."""

    is_tentative = True

    def __init__(self, generation: Generation, count: int) -> None:
        history = list(generation.history)
        super().__init__(
            history, max_positions=len(history) + count - 1, stable=generation.stable, salt=generation.cache_scope
        )
        self._generation = generation
        self.sampling = generation.sampling
        self.is_plain = generation.is_plain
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
    """Guesses with a smaller model, which has an engine of its own."""

    def __init__(self, engine: Engine, vocabulary: int, draft_cost: float) -> None:
        """`draft_cost` is that of a step of the draft model, in steps of the model."""
        super().__init__()
        self._engine = engine
        self._vocabulary = vocabulary
        self.draft_cost = draft_cost

    def _guess(self, generation: Generation, account: _Account, count: int) -> list[int]:
        count = min(count, self._engine.runner.context - len(generation.history))
        if count < 1:
            return []
        draft = _Draft(generation, count)
        self._engine.finish(draft)
        if isinstance(draft.error, NumericalError):
            account.credit = -_MOST_DEBT
        elif draft.error:
            raise draft.error
        return [min(token, self._vocabulary - 1) for token in draft.history[len(generation.history) :]]

"""From a conversation to its sequences, in which the loss covers the assistant's turns."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, Error, UnsupportedError
from gpuffn.llm.prompts import Prompts
from gpuffn.text.fitting import Variables
from gpuffn.text.history import in_turns
from gpuffn.text.messages import Message, Messages
from gpuffn.training.answers import Answers

_LEAD_TOKENS = 8
_NUMBER = "number in the row"


class Tokens(NamedTuple):
    """One sequence."""

    ids: Array
    learned: Array
    """True for each token that the model is to predict."""

    @classmethod
    def of(cls, ids: list[int], first: int) -> "Tokens":
        """The tokens from the index `first` on are learned. Nothing predicts a sequence's very first token."""
        return cls(np.array(ids, np.uint32), np.arange(len(ids)) >= max(1, first))


Example = list[Tokens]


class _TurnKind(NamedTuple):
    """All that a template is known to consider when it writes a turn as an earlier one."""

    parts: tuple[bool, ...]
    """Whether the turn has content, reasoning and tool calls."""
    role_before: str
    precedes_a_question: bool
    precedes_an_answer: bool


class _Turn(NamedTuple):
    """One of the assistant's turns."""

    place: int
    """Its index among the messages."""
    lead: list[int]
    """The last tokens of its prompt."""
    ids: list[int]
    kind: _TurnKind


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _as_text(ids: list[int]) -> str:
    """A string has a quick search, which a list lacks."""
    return "".join(map(chr, ids))


class Turns:
    def __init__(self, prompts: Prompts) -> None:
        tokenizer = prompts.tokenizer
        markers = tokenizer.reply_markers
        handovers = {markers[each] for each in tokenizer.template.calls.ends if each in markers}
        self._tokenizer = tokenizer
        self._ends = prompts.config.end_tokens | tokenizer.end_ids | handovers
        self._eos = min(prompts.config.end_tokens, default=None) if tokenizer.eos_id is None else tokenizer.eos_id
        spellings = (tokenizer.text_of([token], skip_special_tokens=False) for token in self._ends)
        self._answers = Answers(tokenizer, list(filter(None, spellings)))

    def ended(self, ids: list[int]) -> list[int]:
        if self._eos is None:
            raise UnsupportedError("the model has no end token, so it cannot learn where an answer ends")
        return ids if ids[-1] in self._ends else [*ids, self._eos]

    def _turn_ids(self, earlier: Messages, message: Message, variables: Variables) -> tuple[list[int], list[int]]:
        """The ids of its prompt, and its own up to its end token."""
        if not earlier:
            raise ArgumentError("the assistant must not speak first, since nothing would prompt it")
        if not (message["content"].strip() or "tool_calls" in message):
            raise ArgumentError("it must not be empty")
        answer = self._answers.answer(earlier, message, variables)
        prompt = self._tokenizer.ids_of(answer.prompt)
        return prompt, self.ended(self._tokenizer.encode_after(prompt, answer.text + answer.end))

    def _turns(self, messages: list[Message], learned: dict[int, int], variables: Variables) -> Iterator[_Turn]:
        """How a turn is written depends only on the messages nearest to it, so the others are not rendered for it.

        `learned` has the index of each turn to learn, with the number of its message in the row.
        """
        roles = [message["role"] for message in messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        last_answer = max((index for index, message in enumerate(messages) if _is_answer(message)), default=-1)
        question = 0
        previous = 0
        for index, message in enumerate(messages):
            if roles[index] == "user":
                question = index
            if roles[index] != "assistant":
                continue
            nearest = sorted({0, question, *range(max(question, previous), index)}) if index else []
            previous = index
            try:
                prompt, ids = self._turn_ids([messages[each] for each in nearest], message, variables)
            except Error as error:
                if index in learned:
                    raise type(error)(f"the assistant's message {learned[index]}: {error}") from error
                continue
            parts = tuple(bool(message.get(key)) for key in ("content", "reasoning_content", "tool_calls"))
            kind = _TurnKind(
                parts=parts,
                role_before=roles[index - 1],
                precedes_a_question=index < last_user,
                precedes_an_answer=index < last_answer,
            )
            yield _Turn(index, prompt[-_LEAD_TOKENS:], ids, kind)

    def conversation(self, messages: list[Message], first: int, variables: Variables) -> Example:
        """It is one sequence, unless the template writes a turn differently once another follows it.

        Only the turns from the message `first` on are learned.
        """
        messages = [self._answers.with_reasoning_apart(message) for message in messages]
        if any("reasoning_content" in message for message in messages):
            variables = {"enable_thinking": True, **variables}
        # A message may become several turns, which each keep its number.
        messages = [message | {_NUMBER: index} for index, message in enumerate(messages)]
        messages = in_turns(messages, self._tokenizer.template.written_form(variables))
        numbers = [message.pop(_NUMBER) for message in messages]
        weights = [message.pop("weight", 1) for message in messages]
        learned = {
            index: numbers[index]
            for index, message in enumerate(messages)
            if message["role"] == "assistant" and weights[index] != 0 and numbers[index] >= first
        }
        if not learned:
            raise ArgumentError("messages must have a turn of the role 'assistant' to learn from, got none")
        turns = list(self._turns(messages[: max(learned) + 1], learned, variables))

        @functools.lru_cache(maxsize=1)
        def prompt_of(index: int) -> list[int]:
            return self._tokenizer.ids_of(self._tokenizer.chat_text(messages[:index], variables))

        example: Example = []
        while turns:
            last = turns.pop()
            if last.place in learned:
                example.append(_sequence(last, turns, learned, prompt_of))
        return example[::-1]


def _sequence(
    last: _Turn, turns: list[_Turn], learned: dict[int, int], prompt_of: Callable[[int], list[int]]
) -> Tokens:
    """The sequence that ends with `last`. It takes from `turns` those before it that stand there as they do in use.

    Rendering the whole prompt of every turn would take quadratic time. So that is done for one turn of each kind, and
    the others of that kind are only looked for.
    """
    prompt = prompt_of(last.place)
    ids = prompt + last.ids
    sequence = Tokens.of(ids, len(prompt))
    text = _as_text(ids)
    end = len(prompt)
    proven_kinds = set()
    while turns:
        turn = turns[-1]
        found = text.rfind(_as_text(turn.lead + turn.ids), 0, end)
        start = found + len(turn.lead)
        if turn.place in learned:
            if found < 0 or turn.kind not in proven_kinds:
                own_prompt = prompt_of(turn.place)
                start = len(own_prompt)
                if ids[: start + len(turn.ids)] != own_prompt + turn.ids:
                    break
                proven_kinds.add(turn.kind)
            sequence.learned[start : start + len(turn.ids)] = True
            end = start
        elif found >= 0:
            end = start
        turns.pop()
    return sequence

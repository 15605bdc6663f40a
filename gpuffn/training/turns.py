"""From a conversation to its tokens, and which of those the loss covers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.engine.blocks import common_prefix
from gpuffn.engine.prompts import Prompts
from gpuffn.errors import ArgumentError, UnsupportedError


class Tokens(NamedTuple):
    """One sequence."""

    ids: Array
    learned: Array
    """True for each token that the model is to predict."""

    @classmethod
    def of(cls, ids: list[int], first: int) -> "Tokens":
        return cls(np.array(ids, np.uint32), np.arange(len(ids)) >= max(1, first))


Example = list[Tokens]


class Turns:
    def __init__(self, prompts: Prompts) -> None:
        self._tokenizer = tokenizer = prompts.tokenizer
        handovers = {tokenizer.reply_markers.get(each) for each in tokenizer.template.calls.ends}
        self._ends = prompts.config.end_tokens | tokenizer.end_ids | handovers
        self._eos = min(prompts.config.end_tokens, default=None) if tokenizer.eos_id is None else tokenizer.eos_id

    def ended(self, ids: list[int]) -> list[int]:
        if self._eos is None:
            raise UnsupportedError("the model has no end token, so it cannot learn where an answer ends")
        return ids if ids[-1] in self._ends else [*ids, self._eos]

    def _opens_thinking(self, prompt: list[int]) -> bool:
        form = self._tokenizer.template.thinking
        return bool(form and self._tokenizer.text_of(prompt[-32:], False).rstrip().endswith(form.open.strip()))

    def _turn(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> Tokens:
        """The last message, up to its end token, after the prompt that the model would have for it."""
        *earlier, last = messages
        if not earlier:
            raise ArgumentError("the assistant must not speak first, since nothing would prompt it")
        if not (last["content"].strip() or "tool_calls" in last):
            raise ArgumentError(f"the assistant's message {len(earlier)} must not be empty")
        before = self._tokenizer.template.without_loss(earlier, variables)

        def ending_with(message: Mapping[str, Any]) -> list[int]:
            return self._tokenizer.encode_chat([*before, message], add_generation_prompt=False, **variables)

        ids = ending_with(last)
        if "reasoning_content" in last and ids == ending_with({**last, "reasoning_content": None}):
            raise ArgumentError(f"the model's template leaves out the reasoning of message {len(earlier)}: remove it")
        first = common_prefix(prompt := self._tokenizer.encode_chat(before, **variables), ids)
        if first < len(prompt) and not self._opens_thinking(prompt):
            # Some templates write the prompt otherwise once it has an answer, such as without its system message.
            own = min(common_prefix(ids, ending_with({"role": "assistant", "content": other})) for other in "ab")
            ids, first = prompt + ids[own:], len(prompt)
        end = next((index for index in range(first, len(ids)) if ids[index] in self._ends), None)
        return Tokens.of(self.ended(ids) if end is None else ids[: end + 1], first)

    def conversation(self, messages: list[dict[str, Any]], first: int, variables: Mapping[str, Any]) -> Example:
        """It is one sequence, unless the template writes a turn differently once another follows it."""
        example: Example = []
        if any("reasoning_content" in message for message in messages):
            variables = {**variables, "enable_thinking": True}
        for index, message in enumerate(messages[first:], first):
            if message["role"] == "assistant" and message.get("weight") != 0:
                turn = self._turn(messages[: index + 1], variables)
                if example and np.array_equal(turn.ids[: len(example[-1].ids)], example[-1].ids):
                    learned = example.pop().learned
                    turn.learned[: len(learned)] |= learned
                example.append(turn)
        if not example:
            raise ArgumentError("messages must have a turn of the role 'assistant' to learn from, got none")
        return example

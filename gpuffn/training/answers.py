"""What the model has to write after its prompt, for its reply to be read as a given turn."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from gpuffn.errors import ArgumentError
from gpuffn.text.arguments import MALFORMED, loose_json
from gpuffn.text.calls import written_calls
from gpuffn.text.marked import unmarked
from gpuffn.text.messages import Message, Messages
from gpuffn.text.replies import ReplyParser
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import Tool, checked_tools

_ANCHOR = 8
"""The characters at the end of a prompt by which its answer is found, where the template writes the rest otherwise."""


class Answer(NamedTuple):
    """The texts have stand-ins for the markers that the messages spell."""

    prompt: str
    text: str
    end: str
    """The spelling of the token with which the template ends this turn, if it has one."""


def _comparable(value: object) -> str:
    """Between tags a value is only text, so "3" must count as 3."""
    if isinstance(value, str):
        with contextlib.suppress(*MALFORMED):
            value = loose_json(value)
    return json.dumps(value, sort_keys=True)


class _Parts(NamedTuple):
    """What must be the same in a turn and in its reading. White space and the types of arguments may differ."""

    reasoning: str
    text: str
    calls: list[tuple[str, dict[str, str]]]

    @classmethod
    def of(cls, reasoning: str, text: str, calls: list[tuple[str, Mapping[str, Any]]]) -> "_Parts":
        comparable_calls = []
        for name, arguments in calls:
            comparable_calls.append((name, {str(key): _comparable(value) for key, value in arguments.items()}))
        return cls("".join(reasoning.split()), "".join(text.split()), comparable_calls)


class Answers:
    def __init__(self, tokenizer: Tokenizer, ends: Collection[str]) -> None:
        """`ends` has the spellings of the tokens that end a turn."""
        self._tokenizer = tokenizer
        self._template = tokenizer.template
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")

    def with_reasoning_apart(self, message: Message) -> Message:
        """Data sets often have the thinking within the assistant's content, in the model's own tags."""
        form = self._template.thinking
        if not form or message["role"] != "assistant" or "reasoning_content" in message:
            return message
        if not form.is_within(message["content"]):
            return message
        thought, _, answer = message["content"].lstrip().removeprefix(form.open.strip()).partition(form.close.strip())
        before, after = form.around_answer
        answer = answer.strip().removeprefix(before).removesuffix(after)
        separated = message | {"content": answer}
        if thought.strip():
            separated["reasoning_content"] = thought.strip()
        return separated

    def answer(self, earlier: Messages, turn: Message, variables: Mapping[str, Any]) -> Answer:
        """It is the template's own text for the turn where that reads back rightly, and otherwise the model's form."""
        prompt = self._tokenizer.chat_text(earlier, variables)
        whole = self._tokenizer.chat_text(
            [*earlier, turn], {**variables, "add_generation_prompt": False}, refuses_loss=False
        )
        ends = self._end.findall(whole.removeprefix(prompt))
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
        wanted = _Parts.of(turn.get("reasoning_content", ""), turn["content"], calls)
        names = {*checked_tools(variables.get("tools") or ()), *(name for name, _ in calls)}
        for text, end in self._candidates(prompt, whole, turn, ends):
            if self._reading(prompt, text, names) == wanted:
                return Answer(prompt, text, end)
        if wanted.reasoning and self._reading(prompt, self._written(prompt, turn), names).reasoning != wanted.reasoning:
            raise ArgumentError("the model has no place for its reasoning: remove that, or let the model think")
        raise ArgumentError(
            "the model's reply would not be read as this turn, since it has text that looks like markup"
        )

    def _candidates(self, prompt: str, whole: str, turn: Message, ends: list[str]) -> Iterator[tuple[str, str]]:
        """Texts that may be the answer, the likeliest first, each with the spelling of its end token."""
        anchor = prompt if whole.startswith(prompt) else prompt[-_ANCHOR:]
        if anchor in whole:
            text = whole[whole.rindex(anchor) + len(anchor) :]
            end = self._end.search(text)
            yield (text[: end.start()], end[0]) if end else (text, "")
        # Some templates write the end of the whole text after that of its last turn.
        handovers = [end for end in self._template.calls.ends if end in ends and "tool_calls" in turn]
        own_ends = self._end.findall(whole[-4 * _ANCHOR :])
        likely_ends = [*handovers, *own_ends, *reversed(ends)]
        yield self._written(prompt, turn), likely_ends[0] if likely_ends else ""

    def _written(self, prompt: str, turn: Message) -> str:
        """The turn in the form in which the model writes its replies."""
        turn = self._tokenizer.markers.hidden(turn)
        form = self._template.thinking
        thought = turn.get("reasoning_content", "")
        thinking = ""
        if form and form.is_opened_by(prompt):
            thinking = thought + form.close
        elif form and thought and not form.is_closed_by(prompt):
            thinking = form.open + thought + form.close
        if "tool_calls" in turn:
            return thinking + written_calls(self._template.calls, turn["tool_calls"], turn["content"])
        before, after = form.around_answer if form and (thinking or form.always_has_header) else ("", "")
        return str(thinking + before + turn["content"] + after)

    def _reading(self, prompt: str, text: str, names: Collection[str]) -> _Parts:
        """What the parser of replies makes of `text`. `names` has the tools that may be called."""
        marked = self._tokenizer.markers.marked(text)
        fields = self._template.fields(with_calls=bool(names))
        if not fields:
            return _Parts.of("", unmarked(marked), [])
        tools = {name: Tool(name, "", {}, strict=False) for name in names}
        parser = ReplyParser(fields, tools, self._tokenizer.unseen_markers, self._template.opening(prompt, ""))
        pieces = parser.feed(marked, final=True)
        reasoning = "".join(value for kind, value in pieces if kind == "reasoning")
        said = "".join(value for kind, value in pieces if kind == "text")
        calls = [(value.name, value.arguments) for kind, value in pieces if kind == "call"]
        return _Parts.of(reasoning, said, calls)

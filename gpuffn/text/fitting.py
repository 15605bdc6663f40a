"""Finds how a conversation must be arranged for a template, by rendering a random word, a probe, for each text."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuffn.errors import ArgumentError, Error, FileError
from gpuffn.text.arrangements import ARRANGEMENTS, Conversation, with_someone_to_answer
from gpuffn.text.messages import Message, Messages
from gpuffn.text.templates import TemplateError

Variables = Mapping[str, Any]
Steps = list[Callable[[Conversation], Conversation]]
Render = Callable[[Messages, Variables, Steps], str]
QUESTION = {"role": "user", "content": "x"}
_TOOLS = -1
"""In place of a message's index. Some templates show the tools only beside a message of a certain role."""


class _Probes:
    def __init__(self, messages: Messages, variables: Variables) -> None:
        self._secret = secrets.token_hex(8)
        self._owners: list[int] = []
        """For each probe, the index of its message."""
        self.messages = [self._probed(index, message) for index, message in enumerate(messages)]
        self.variables = dict(variables)
        if tools := variables.get("tools"):
            self.variables["tools"] = [tools[0] | {"function": tools[0]["function"] | {"name": self._probe(_TOOLS)}}]

    def _probe(self, index: int) -> str:
        self._owners.append(index)
        return f"{self._secret}x{len(self._owners) - 1}x"

    def _probed(self, index: int, given: Mapping[str, Any]) -> Message:
        """Reasoning gets no probe, since templates drop that of earlier turns on purpose."""
        message = dict(given)
        if message["content"].strip():
            message["content"] = self._probe(index)
        if "reasoning_content" in message:
            message["reasoning_content"] = "x"
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": {"name": call["function"]["name"], "arguments": {"x": self._probe(index)}}}
                for call in message["tool_calls"]
            ]
        return message

    def missing_from(self, text: str) -> list[int]:
        """The indices of the messages of which something is not in a rendered text."""
        found = set(map(int, re.findall(rf"{self._secret}x([0-9]+)x", text)))
        return [owner for probe, owner in enumerate(self._owners) if probe not in found]

    def roles(self, indices: Sequence[int]) -> set[str]:
        return {"system" if index == _TOOLS else self.messages[index]["role"] for index in indices}

    def describe(self, index: int) -> str:
        return f"messages[{index}], of the role {self.messages[index]['role']!r:.60}"


def _ends_open(render: Render, text: str, variables: Variables, steps: Steps) -> bool:
    """Whether a text ends with what the template adds to open the model's turn, or else as a question does."""
    question = QUESTION | {"content": secrets.token_hex(8)}
    closed = render([question], {**variables, "add_generation_prompt": False}, steps)
    opened = render([question], variables, steps)
    differences = (index for index, pair in enumerate(zip(closed, opened, strict=False)) if pair[0] != pair[1])
    opening = opened[next(differences, len(closed)) :]
    return text.endswith(opening or opened.rpartition(question["content"])[2])


def _lost(render: Render, probes: _Probes, steps: Steps) -> list[int]:
    """The messages that the template leaves out. `steps` gains one if the template would not open the model's turn."""
    variables = probes.variables
    text = render(probes.messages, variables, steps)
    is_answerable = probes.messages[-1]["role"] in ("user", "tool") or with_someone_to_answer in steps
    if variables["add_generation_prompt"] and not is_answerable and not _ends_open(render, text, variables, steps):
        steps.insert(0, with_someone_to_answer)
        text = render(probes.messages, variables, steps)
    return probes.missing_from(text)


def fitting_steps(render: Render, messages: Messages, variables: Variables, origin: str, refuses_loss: bool) -> Steps:
    """The steps after which the template takes the conversation, shows all of it, and opens the model's turn.

    Where there are none, the error is that of the conversation as it was given.
    """
    probes = _Probes(messages, variables)
    steps: Steps = []
    untried = list(ARRANGEMENTS)
    faults: list[Error] = []
    renderings: list[tuple[Steps, list[int]]] = []
    while True:
        try:
            lost = _lost(render, probes, steps)
        except (ArgumentError, TemplateError) as refusal:
            faults.append(refusal)
            useful = untried
        else:
            if not lost:
                return steps
            renderings.append((list(steps), [index for index in lost if index != _TOOLS]))
            faults.append(FileError(f"{origin}: the chat template leaves out {probes.describe(max(lost))}"))
            useful = [each for each in untried if probes.roles(lost) & set(each.saves)]
        if not useful:
            break
        steps.append(useful[0].apply)
        untried.remove(useful[0])
    # A template may name no tool at all, and a grammar can still make its model call one.
    usable = [steps for steps, lost in renderings if not lost]
    usable += [] if refuses_loss else [steps for steps, _ in renderings]
    if not usable:
        raise faults[0]
    return usable[0]

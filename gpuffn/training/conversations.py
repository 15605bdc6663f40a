"""A data set's messages, in OpenAI's form or in ShareGPT's, brought into OpenAI's."""

import json
from collections.abc import Mapping
from typing import Any

from gpuffn.errors import ArgumentError, ArgumentTypeError

Message = dict[str, Any]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def from_json(name: str, value: object) -> Any:
    """A table's cell holds a list or an object as JSON text, and so do many data sets of other formats."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} must be JSON where it is text, got {value!r:.60}: {error}") from error


def json_list(name: str, value: object) -> list[Any]:
    """The list, or each of its members, may be JSON text."""
    members = from_json(name, value)
    if not isinstance(members, list | tuple):
        raise ArgumentTypeError(f"{name} must be a list, got {members!r:.60}")
    return [from_json(f"{name}[{index}]", member) for index, member in enumerate(members)]


def _weight(name: str, value: object) -> int:
    spelled = str(value).strip().lower()
    if spelled not in _WEIGHTS:
        raise ArgumentError(f"{name}'s weight must be 0 or 1, got {value!r:.60}")
    return _WEIGHTS[spelled]


def _message(name: str, given: object) -> Message:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"{name} must be an object with a role and content, got {given!r:.60}")
    message = dict(given)
    for theirs, ours in _SHAREGPT_KEYS.items():
        if theirs in message and message.get(ours) is None:
            message[ours] = message.pop(theirs)
    if message.get("weight") is not None:
        message["weight"] = _weight(name, message["weight"])
    if message.get("tool_calls"):
        message["tool_calls"] = json_list(f"{name}['tool_calls']", message["tool_calls"])
    return message


def _add_calls(name: str, turn: Message, messages: list[Message]) -> None:
    """ShareGPT gives calls a turn of their own. They belong to the same reply as what the assistant has just said."""
    parsed = from_json(f"{name}'s function_call", turn.pop("content", None))
    calls = parsed if isinstance(parsed, list) else [parsed]
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and last.get("weight") == turn.get("weight"):
        last["tool_calls"] = [*(last.get("tool_calls") or []), *calls]
    else:
        messages.append(turn | {"role": "assistant", "tool_calls": calls})


def openai_messages(name: str, value: object) -> list[Message]:
    messages: list[Message] = []
    for index, given in enumerate(json_list(name, value)):
        message = _message(f"{name}[{index}]", given)
        role = str(message.get("role")).lower()
        if role in _ROLES:
            message["role"] = _ROLES[role]
        if role == "function_call":
            _add_calls(f"{name}[{index}]", message, messages)
        else:
            messages.append(message)
    if not messages:
        raise ArgumentError(f"{name} must not be empty")
    return messages

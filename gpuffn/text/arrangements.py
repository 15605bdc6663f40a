"""Ways to rearrange a conversation for a template that refuses it, or leaves part of it out. None drops any text."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuffn.text.history import with_results
from gpuffn.text.messages import Message

Conversation = list[Message]
_EMPTY_USER = {"role": "user", "content": ""}
_EMPTY_ASSISTANT = {"role": "assistant", "content": " "}  # Some templates refuse one with no text at all.


def _merged(messages: Sequence[Message]) -> Message:
    merged = dict(messages[-1])
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    return merged


def _leading_systems(messages: Conversation) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _one_system(messages: Conversation) -> Conversation:
    count = _leading_systems(messages)
    return [_merged(messages[:count]), *messages[count:]] if count else messages


def _later_systems_as_users(messages: Conversation) -> Conversation:
    """They stay in their places, so that the cache keeps what came before them."""
    count = _leading_systems(messages)
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in messages[count:]]
    return messages[:count] + rest


def _lone_results_as_users(messages: Conversation) -> Conversation:
    arranged: Conversation = []
    for message, results in with_results(messages):
        if message["role"] == "tool":
            message = {"role": "user", "content": f"A tool's result:\n{message['content']}"}
        arranged += [message, *results]
    return arranged


def _repeats_merged(messages: Conversation) -> Conversation:
    arranged: Conversation = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        if role not in ("user", "assistant"):
            arranged += group
            continue
        run: Conversation = []
        for message in group:
            run.append(message)
            if "tool_calls" in message:  # Calls end a turn.
                arranged.append(_merged(run))
                run = []
        arranged += [_merged(run)] if run else []
    return arranged


def _user_first(messages: Conversation) -> Conversation:
    count = _leading_systems(messages)
    has_one = count < len(messages) and messages[count]["role"] == "user"
    return messages if has_one else [*messages[:count], _EMPTY_USER, *messages[count:]]


def _alternating(messages: Conversation) -> Conversation:
    """Users and answers take turns. As in Mistral's templates, calls and their results count as neither."""
    arranged: Conversation = []
    expected = "user"
    for message in messages:
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] != expected:
                arranged.append(_EMPTY_USER if expected == "user" else _EMPTY_ASSISTANT)
            expected = "assistant" if message["role"] == "user" else "user"
            if message["role"] == "assistant" and not message["content"]:
                message = message | _EMPTY_ASSISTANT
        arranged.append(message)
    return arranged


def _system_in_first_user(messages: Conversation) -> Conversation:
    count = _leading_systems(messages)
    messages = _user_first(messages)
    return [_merged(messages[: count + 1]), *messages[count + 1 :]]


def with_someone_to_answer(messages: Conversation) -> Conversation:
    """For a template that opens the model's turn only after a user's message or a result."""
    calls = messages[-1].get("tool_calls", ())
    results = [
        {"role": "tool", "content": "", "tool_call_id": each["id"], "name": each["function"]["name"]} for each in calls
    ]
    return [*messages, *(results or [_EMPTY_USER])]


class Arrangement(NamedTuple):
    apply: Callable[[Conversation], Conversation]
    saves: tuple[str, ...] = ()
    """The roles whose loss it may mend. Any arrangement may mend a refusal."""


ARRANGEMENTS = (
    Arrangement(_one_system, ("system",)),
    Arrangement(_later_systems_as_users, ("system",)),
    Arrangement(_lone_results_as_users, ("tool",)),
    Arrangement(_repeats_merged),
    Arrangement(_user_first, ("system", "assistant", "tool")),
    Arrangement(_alternating),
    Arrangement(_system_in_first_user, ("system",)),
)
"""They are tried in this order, the mildest first, and each on top of those that were taken before it."""

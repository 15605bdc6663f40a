"""Messages as clients send them, checked and brought into one form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.text.image_parts import is_image
from gpuffn.text.tools import checked_call

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
"""Any other role is the template's own affair."""


def _content(name: str, content: object, role: str) -> str:
    are_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if role == "tool" and not isinstance(content, str) and not (content and are_parts):
        try:
            content = json.dumps(content, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentTypeError(f"{name}['content'] must be text or JSON data: {error}") from error
    if isinstance(content, list):
        if any(map(is_image, content)):
            raise ArgumentError(f"{name} has an image, which only a model's chat can take")
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise ArgumentError(f"{name} must have only parts of text or images, got {content!r:.80}")
        content = "".join(checks.text(f"{name}'s text", part.get("text")) for part in content)
    return checks.text(f"{name}['content']", "" if content is None and role == "assistant" else content)


def _checked(name: str, given: object) -> Message:
    if not isinstance(given, Mapping) or "role" not in given:
        raise ArgumentTypeError(f"{name} must be a dict with a role and content, got {given!r:.60}")
    role = checks.text(f"{name}['role']", given["role"])
    role = _ROLES.get(role.strip().lower(), role)
    if "content" not in given and role != "assistant":
        raise ArgumentTypeError(f"{name} must be a dict with a role and content, got {given!r:.60}")
    if given.get("images"):  # This is Ollama's form.
        raise ArgumentError(f"{name} must have its images as parts of its content, got the key 'images'")
    # Templates ask whether a key is there, and not whether it holds anything.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = role
    message["content"] = _content(name, given.get("content"), role)
    if refusal := message.pop("refusal", None):
        message["content"] += checks.text(f"{name}['refusal']", refusal)
    if older_call := message.pop("function_call", None):
        if message.get("tool_calls"):
            raise ArgumentError(f"{name} must have either tool_calls or function_call, got both")
        message["tool_calls"] = [older_call]
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, Sequence) or isinstance(calls, str):
            raise ArgumentTypeError(f"{name}['tool_calls'] must be a list, got {calls!r:.60}")
        if role != "assistant":
            raise ArgumentError(f"{name} must be of the role 'assistant' to have calls, got {role!r:.60}")
        message["tool_calls"] = [checked_call(f"{name}['tool_calls'][{i}]", call) for i, call in enumerate(calls)]
    thoughts = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    if thought := next(filter(None, thoughts), None):
        message["reasoning_content"] = checks.text(f"{name}'s reasoning", thought)
    return message


def are_messages(prompt: object) -> TypeGuard[Messages]:
    """Whether it is a list that starts with a dict, which no plain prompt is."""
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def listed_messages(messages: object) -> Messages:
    """Check only that these cannot be taken for a plain prompt."""
    if not are_messages(messages):
        raise ArgumentTypeError(f"messages must be a list of dicts with a role and content, got {messages!r:.60}")
    return messages


def checked_messages(messages: object) -> list[Message]:
    return [_checked(f"messages[{index}]", message) for index, message in enumerate(listed_messages(messages))]

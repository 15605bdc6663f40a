"""A conversation as the text of a prompt, through the model's template."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, FileError, UnsupportedError
from gpuffn.text.named_templates import NAMED_TEMPLATES
from gpuffn.text.templates import render_template

Messages = Sequence[Mapping[str, Any]]
# transformers acts on these itself. A template would take them for variables, and ignore them.
_CONTROLS = {"chat_template", "tokenize", "truncation", "max_length", "padding", "return_tensors", "return_dict"}


def checked_messages(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentTypeError(f"messages must be a list of dicts with a role and content, got {messages!r:.60}")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
            raise ArgumentTypeError(f"messages[{index}] must be a dict with a role and content, got {message!r:.60}")
        content = message["content"]
        if isinstance(content, list):
            if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
                raise ArgumentError(f"messages[{index}] must have only text parts, got {content!r:.80}")
            content = "".join(checks.text(f"messages[{index}]'s text", part.get("text")) for part in content)
        checks.text(f"messages[{index}]['role']", message["role"])
        checked.append({**message, "content": checks.text(f"messages[{index}]['content']", content)})
    return checked


class ChatTemplate:
    def __init__(self, source: str, origin: str, named_tokens: Mapping[str, str]) -> None:
        self.source, self._origin, self._named_tokens = (
            NAMED_TEMPLATES.get(source.strip(), source),
            origin,
            named_tokens,
        )

    def _render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        if not self.source:
            raise UnsupportedError(f"{self._origin} has no chat template: continue plain text with generate, or --raw")
        if self.source.replace("-", "").replace(".", "").replace("_", "").strip().isalnum():
            raise UnsupportedError(
                f"{self._origin}: its chat template is only the name {self.source!r:.60}, "
                f"which is not one of {', '.join(NAMED_TEMPLATES)}"
            )
        return render_template(
            self.source, {**self._named_tokens, "tools": None, **variables, "messages": messages}, self._origin
        )

    def render(self, messages: Messages, variables: Mapping[str, object], continues: bool = False) -> str:
        """With `continues`, the text ends where the last message's content does."""
        if controls := sorted(_CONTROLS & variables.keys()):
            raise ArgumentError(f"options must be variables of the chat template, got {', '.join(controls)}")
        for name in ("tools", "documents"):
            if variables.get(name) and name not in self.source:
                raise UnsupportedError(f"{self._origin}: its chat template has no place for {name}")
        if not continues:
            return self._render(messages, variables)
        end, last = secrets.token_hex(8), messages[-1]
        text = self._render([*messages[:-1], {**last, "content": f"{last['content']}{end} "}], variables)
        if end not in text:
            raise FileError(f"{self._origin}: the chat template leaves out the message that is to be continued")
        # A template that trims messages never showed the model one that ends in a space.
        return text[: text.rindex(end)] if f"{end} " in text else text[: text.rindex(end)].rstrip()

    def without_loss(self, messages: Messages, variables: Mapping[str, object]) -> Messages:
        """A system message that the template has no place for joins the first user's. Any other loss is refused."""
        mark, messages = secrets.token_hex(8), checked_messages(messages)
        marked = [{**message, "content": f"{mark}x{index}x"} for index, message in enumerate(messages)]
        text = self._render(marked, {"add_generation_prompt": True, **variables})
        lost = [
            index for index, each in enumerate(marked) if each["content"] not in text and messages[index]["content"]
        ]
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        systems = [index for index in lost if messages[index]["role"] == "system" and users]
        for index in set(lost) - set(systems):
            if index in (len(messages) - 1, *users[-1:]):
                raise FileError(
                    f"{self._origin}: the chat template leaves out messages[{index}], of the role {messages[index]['role']!r}"
                )
        if not systems:
            return messages
        if users[0] in lost:
            raise FileError(f"{self._origin}: the chat template leaves out the system message")
        messages[users[0]]["content"] = "\n\n".join(messages[index]["content"] for index in [*systems, users[0]])
        return [message for index, message in enumerate(messages) if index not in systems]

    def turn_markup(self) -> str:
        """What the template writes around messages of each role."""
        texts = []
        for roles in ("user assistant user", "system user", "user assistant tool assistant user"):
            with contextlib.suppress(ArgumentError, FileError):  # not every template has every role
                messages = [{"role": role, "content": "x"} for role in roles.split()]
                texts.append(self._render(messages, {"add_generation_prompt": True}))
        return "\n".join(texts)

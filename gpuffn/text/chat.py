"""A conversation as the text of a prompt, through the model's template."""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.text.fields import SECONDS, Field, Pattern, read_fields, read_response_template
from gpuffn.text.forms import CALLS, GENERIC, HERMES, THINKING
from gpuffn.text.history import for_template, with_tools_described
from gpuffn.text.messages import Messages, checked_messages
from gpuffn.text.named_templates import NAMED_TEMPLATES
from gpuffn.text.templates import render_template

# transformers acts on these itself. A template would take them for variables, and ignore them.
_CONTROLS = {"chat_template", "tokenize", "truncation", "max_length", "padding", "return_tensors", "return_dict"}


class Templates(NamedTuple):
    """Those that a checkpoint comes with."""

    chat: str
    tool_use: str = ""
    """One that takes the place of `chat` where there are tools."""
    response: str = ""
    """transformers' `response_template`, as JSON."""


class ChatTemplate:
    def __init__(
        self, templates: Templates, origin: str, named_tokens: Mapping[str, str], added: Collection[str]
    ) -> None:
        """`added` has the spellings of the vocabulary's added tokens."""
        self.templates, self._origin, self._named_tokens = templates, origin, named_tokens
        self.source = NAMED_TEMPLATES.get(templates.chat.strip(), templates.chat)
        self._tool_source = templates.tool_use or self.source
        known = " ".join([self.source, *added])
        self.thinking = next((form for form in THINKING if all(sign in known for sign in form.signs)), None)
        self.calls = next((form for form in CALLS if all(sign in self._tool_source for sign in form.signs)), GENERIC)
        self._declares_calls = "tool_calls" in templates.response and "tool_calls" in self._tool_source

    @property
    def has_unknown_calls(self) -> bool:
        """Whether only its response template says how it writes calls. That is enough to read them, but not to write them."""
        return self._declares_calls and self.calls is GENERIC

    @functools.cached_property
    def _declared(self) -> tuple[list[Field], Pattern | None]:
        return read_response_template(self.templates.response, self._origin)

    def fields(self, with_calls: bool) -> list[Field]:
        """Of a reply. The checkpoint's own come first, and those of its family stand in for any that it lacks."""
        if self.templates.response:
            fields = [field for field in self._declared[0] if with_calls or field.kind != "call"]
        else:
            fields = read_fields(self.thinking.fields if self.thinking else {})
        is_read = any(field.kind == "call" for field in fields)
        return fields + read_fields(self.calls.fields if with_calls and (self.calls is GENERIC or not is_read) else {})

    def opening(self, prompt: str, continued: str) -> str:
        """The part of the reply with which `prompt` ends. `continued` is the content of a message that was left open."""
        if self.templates.response and (anchor := self._declared[1]):
            with contextlib.suppress(TimeoutError):
                return prompt[
                    max((each.end() for each in anchor.finditer(prompt, timeout=SECONDS)), default=len(prompt)) :
                ]
        is_thinking = self.thinking and prompt.rstrip().endswith(self.thinking.open.strip())
        return self.thinking.open if self.thinking and is_thinking else continued

    def reply_markup(self) -> str:
        """A text that has every marker of a reply in it."""
        declared = [field.spec for field in self._declared[0]] if self.templates.response else []
        return json.dumps([self.thinking, self.calls, declared], ensure_ascii=False).replace("\\", "")

    @functools.cached_property
    def _has_system(self) -> bool:
        mark = secrets.token_hex(8)
        with contextlib.suppress(ArgumentError, FileError):
            return mark in self._render([{"role": "system", "content": mark}, {"role": "user", "content": "x"}], {})
        return False

    def _render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        source, form = self._tool_source if variables.get("tools") else self.source, self.calls
        if not source:
            raise UnsupportedError(f"{self._origin} has no chat template: continue plain text with generate, or --raw")
        if source.replace("-", "").replace(".", "").replace("_", "").strip().isalnum():
            raise UnsupportedError(
                f"{self._origin}: its chat template is only the name {source!r:.60}, "
                f"which is not one of {', '.join(NAMED_TEMPLATES)}"
            )
        if self.has_unknown_calls:
            form = HERMES  # for its template to write them
        elif not form.is_inline and "tool_calls" not in source:
            form = GENERIC
        messages = for_template(messages, source, self.thinking, form)
        if variables.get("tools") and (form is GENERIC or not re.search(r"\btools\b", source)):
            messages = with_tools_described(messages, variables["tools"], form, self._has_system)
            variables = {**variables, "tools": None}
        defaults = {**self._named_tokens, "tools": None}
        if "enable_thinking" in variables and "enable_thinking" not in source:
            defaults["thinking"] = variables["enable_thinking"]  # Granite's and DeepSeek's name for it
        return render_template(source, {**defaults, **variables, "messages": messages}, self._origin)

    def render(self, messages: Messages, variables: Mapping[str, object], continues: bool = False) -> str:
        """With `continues`, the text ends where the last message's content does."""
        if controls := sorted(_CONTROLS & variables.keys()):
            raise ArgumentError(f"options must be variables of the chat template, got {', '.join(controls)}")
        if variables.get("documents") and "documents" not in self.source:
            raise UnsupportedError(f"{self._origin}: its chat template has no place for documents")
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
        """A text that has every marker which the template writes."""
        texts = []
        for roles in ("user assistant user", "system user", "user assistant tool assistant user"):
            with contextlib.suppress(ArgumentError, FileError):  # not every template has every role
                messages = [{"role": role, "content": "x"} for role in roles.split()]
                texts.append(self._render(messages, {"add_generation_prompt": True}))
        return "\n".join(
            [*texts, self.source, self._tool_source, self.reply_markup(), "<tool_response></tool_response>"]
        )

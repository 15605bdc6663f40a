"""A conversation as the text of a prompt, through the model's template."""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.text import history
from gpuffn.text.arrangements import Conversation
from gpuffn.text.calls import call_fields
from gpuffn.text.fields import SECONDS, Field, Pattern, read_fields, read_response_template
from gpuffn.text.fitting import QUESTION, Steps, Variables, fitting_steps
from gpuffn.text.forms import CALLS, GENERIC, HERMES, THINKING, Calls
from gpuffn.text.image_parts import as_parts, has_placeholder
from gpuffn.text.messages import Message, Messages
from gpuffn.text.named_templates import NAMED_TEMPLATES
from gpuffn.text.templates import TemplateError, render_template
from gpuffn.text.tools import Tool

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# transformers acts on these itself. A template would take them for variables, and ignore them.
_CONTROLS = {"chat_template", "tokenize", "truncation", "max_length", "padding", "return_tensors", "return_dict"}


class Templates(NamedTuple):
    """Those that a checkpoint comes with."""

    chat: str
    tool_use: str = ""
    """One that takes the place of `chat` where there are tools."""
    response: str = ""
    """transformers' `response_template`, as JSON."""


class _Shown(NamedTuple):
    """The parts of an earlier message with calls that a template renders."""

    text: bool
    calls: bool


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
        self._shown: dict[str, _Shown] = {}
        self._shown_contents: dict[tuple[str, bool], bool] = {}

    @property
    def has_unknown_calls(self) -> bool:
        """Whether only its response template says how it writes calls. That is enough to read them, but not to write them."""
        return self._declares_calls and self.calls is GENERIC

    @functools.cached_property
    def _declared(self) -> tuple[list[Field], Pattern | None]:
        return read_response_template(self.templates.response, self._origin)

    def fields(self, with_calls: bool) -> list[Field]:
        """The parts of a reply. Calls of a known form are read by that form, so that its grammar and its parser agree."""
        if self.templates.response:
            declares_calls = with_calls and self.calls is GENERIC
            fields = [field for field in self._declared[0] if declares_calls or field.kind != "call"]
        else:
            fields = read_fields(self.thinking.fields if self.thinking else {})
        return fields + (read_fields(call_fields(self.calls)) if with_calls else [])

    def opening(self, prompt: str, continued: str) -> str:
        """The part of the reply with which `prompt` ends. `continued` is the content of a message that was left open."""
        if self.templates.response and (anchor := self._declared[1]):
            with contextlib.suppress(TimeoutError):
                return prompt[
                    max((each.end() for each in anchor.finditer(prompt, timeout=SECONDS)), default=len(prompt)) :
                ]
        return self.thinking.open if self.thinking and self.thinking.is_opened_by(prompt) else continued

    def reply_markup(self) -> str:
        """A text that has every marker of a reply in it."""
        declared = [field.spec for field in self._declared[0]] if self.templates.response else []
        calls = self.calls._replace(turn_marks=None)
        return json.dumps([self.thinking, calls, declared], ensure_ascii=False).replace("\\", "")

    def nearest_effort(self, wanted: str, variables: Variables) -> str:
        """The level that the template takes. Of two that are equally near, it is the higher."""
        named = [
            each for each in EFFORTS if each in ("low", "medium", "high") or re.search(f"['\"]{each}['\"]", self.source)
        ]
        place = EFFORTS.index(wanted) + 0.1
        by_distance = sorted(named, key=lambda each: abs(EFFORTS.index(each) - place))
        for level in by_distance if "reasoning_effort" in self.source else ():
            with contextlib.suppress(ArgumentError, FileError):
                self._render([QUESTION], {**variables, "add_generation_prompt": True, "reasoning_effort": level})
                return level
        return by_distance[0]

    def _source(self, variables: Variables) -> str:
        source = self._tool_source if variables.get("tools") else self.source
        if not source:
            raise UnsupportedError(
                f"{self._origin} has no chat template. Name one with chat_template or --chat-template, or continue plain "
                "text with generate or --raw."
            )
        if source.replace("-", "").replace(".", "").replace("_", "").strip().isalnum():
            raise UnsupportedError(
                f"{self._origin}: its chat template is only the name {source!r:.60}, "
                f"which is not one of {', '.join(NAMED_TEMPLATES)}"
            )
        return source

    def written_form(self, variables: Variables) -> Calls:
        """The form in which the calls of earlier turns are written. `calls` is the one that is read and enforced."""
        if self.has_unknown_calls:
            return HERMES  # Any form that is not inline will do, since the template then writes them in its own.
        source = self._source(variables)
        if self.calls.is_inline:
            return self.calls
        if "tool_calls" not in source:
            return GENERIC
        return self.calls if self._shown_of_calls(source).calls else self.calls._replace(is_inline=True)

    def _render(self, messages: Messages, variables: Variables, steps: Steps | None = None) -> str:
        """One try at a prompt. `render` first tries it on probes, to learn which `steps` the conversation needs.

        Results are paired with calls, and calls and tools that the template has no place for become text. Then come the
        steps and the template itself, and last the mending of what the template is known to leave out.
        """
        source = self._source(variables)
        form = self.written_form(variables)
        conversation = history.in_turns(messages, form)
        if form.is_inline:
            conversation = history.with_calls_inline(conversation, form)
        defaults = {**self._named_tokens, "tools": None}
        if "enable_thinking" in variables and "enable_thinking" not in source:
            defaults["thinking"] = variables["enable_thinking"]  # Granite's and DeepSeek's name for it
        template_variables = {**defaults, **variables}
        if variables.get("tools") and (form is GENERIC or not re.search(r"\btools\b", source)):
            conversation = history.with_tools_described(conversation, variables["tools"], form)
            template_variables["tools"] = None
        for step in steps or ():
            conversation = step(conversation)
        texts = self._taken_texts(conversation, variables)
        conversation = [history.with_reasoning_placed(each, self.thinking, source) for each in conversation]
        if re.search(r"""["']image["']""", source):
            conversation = [self._with_content_shaped(each, source) for each in conversation]
        template_variables["messages"] = conversation
        text = render_template(source, template_variables, self._origin)
        text = history.with_texts_before_calls(text, texts, form)
        return history.with_turns_opened(text, form, bool(variables.get("add_generation_prompt")))

    def _shows(self, source: str, as_list: bool) -> bool:
        """Whether a template shows a user's content that is a list of parts, or else one that is a string."""
        if (source, as_list) not in self._shown_contents:
            words = [secrets.token_hex(8), secrets.token_hex(8)]
            content = [{"type": "text", "text": word} for word in words] if as_list else "".join(words)
            variables = {**self._named_tokens, "tools": None, "messages": [{"role": "user", "content": content}]}
            try:
                is_shown = "".join(words) in render_template(source, variables, self._origin)
            except (ArgumentError, TemplateError):
                is_shown = False
            self._shown_contents[source, as_list] = is_shown
        return self._shown_contents[source, as_list]

    def _with_content_shaped(self, message: Message, source: str) -> Message:
        """A template lays out a user's images itself, if it takes parts. Some templates take nothing but parts."""
        has_images = message["role"] == "user" and has_placeholder(message["content"])
        if (has_images or not self._shows(source, as_list=False)) and self._shows(source, as_list=True):
            return message | {"content": as_parts(message["content"])}
        return message

    def _taken_texts(self, conversation: Conversation, variables: Variables) -> dict[str, str]:
        """Many templates drop the text of a message that has calls. It is taken out, and put back after rendering."""
        has_both = any(each["content"] and "tool_calls" in each for each in conversation)
        if has_both and not self.has_unknown_calls and not self._shown_of_calls(self._source(variables)).text:
            return history.take_texts_beside_calls(conversation)
        return {}

    def _shown_of_calls(self, source: str) -> _Shown:
        if source not in self._shown:
            text = secrets.token_hex(8)
            argument = secrets.token_hex(8)
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": argument}}}
            asking = {"role": "assistant", "content": text, "tool_calls": [call]}
            result = {"role": "tool", "content": "x", "tool_call_id": call["id"], "name": "f"}
            messages = [QUESTION, asking, result, {"role": "assistant", "content": "x"}, QUESTION]
            tool = Tool("f", "x", {"type": "object", "properties": {}}, strict=False).as_dict()
            try:
                prompt = render_template(
                    source, {**self._named_tokens, "tools": [tool], "messages": messages}, self._origin
                )
                self._shown[source] = _Shown(text in prompt, argument in prompt)
            except (ArgumentError, TemplateError):  # Some refuse a message that has both.
                self._shown[source] = _Shown(text=False, calls=True)
        return self._shown[source]

    def render(self, messages: Messages, variables: Variables, continues: bool, refuses_loss: bool) -> str:
        """The one way from checked messages to a prompt. They are rearranged as far as the template needs.

        With `continues`, the text ends where the last message's content does.
        """
        if controls := sorted(_CONTROLS & variables.keys()):
            raise ArgumentError(f"options must be variables of the chat template, got {', '.join(controls)}")
        if variables.get("documents") and "documents" not in self.source:
            raise UnsupportedError(f"{self._origin}: its chat template has no place for documents")
        end = secrets.token_hex(8)
        if continues:
            messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{end} "}]
        steps = fitting_steps(self._render, messages, variables, self._origin, refuses_loss)
        text = self._render(messages, variables, steps)
        if not continues:
            return text
        if end not in text:
            raise FileError(f"{self._origin}: the chat template leaves out the message that is to be continued")
        # A template that trims messages never showed the model one that ends in a space.
        return text[: text.rindex(end)] if f"{end} " in text else text[: text.rindex(end)].rstrip()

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

"""What the options of a chat ask of the reply: how it is parsed, and which grammar holds it."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gpuffn.engine.blocks import common_prefix
from gpuffn.engine.images import ImageSpans
from gpuffn.engine.schema import json_schema
from gpuffn.errors import ArgumentError
from gpuffn.text.call_grammar import MAX_CALLS, CallGrammar
from gpuffn.text.grammar import Grammar
from gpuffn.text.image_parts import ImagePart, with_placeholders
from gpuffn.text.messages import Messages, checked_messages, listed_messages
from gpuffn.text.replies import ReplyParser
from gpuffn.text.tokenizer import Tokenizer, far_too_long
from gpuffn.text.tools import checked_choice, checked_tools

EncodeWithImages = Callable[[str, Sequence[ImagePart]], tuple[list[int], ImageSpans]]
_OPENING_TOKENS = 64  # No template writes this many tokens to begin a reply.


def _require_room(tokenizer: Tokenizer, messages: Messages, context: int) -> None:
    """Refuse a conversation that is far too long before its template runs, which may take a long time over it."""
    # The assistant's texts do not count, since the template may drop the thinking within them.
    said = "\n".join(each["content"] for each in messages if each["role"] != "assistant")
    with_text = [each for each in messages if each["content"].strip()]
    fewest_tokens = 2 * len(with_text) - 1  # Each text has a token, and another stands between two texts.
    if fewest_tokens > context or len(tokenizer.start_of(said, context)) < len(said):
        raise far_too_long("prompt", context)


def _refuse_images(text: str, images: Sequence[ImagePart]) -> NoReturn:
    raise ArgumentError(f"{images[0].name} is an image, which needs a model that can see")


class Chat:
    """One conversation as a prompt, with the parser and the grammar of its reply."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Messages,
        options: Mapping[str, Any],
        variables: Mapping[str, Any],
        context: int = sys.maxsize,
        encode_with_images: EncodeWithImages = _refuse_images,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.template
        self._options = options
        tools = checked_tools(options.get("tools", ()))
        self._mode, self._callable_tools = checked_choice(options.get("tool_choice", "auto"), tools)
        self._variables = dict(variables)
        if "reasoning_effort" in options and "reasoning_effort" not in variables:
            thinking = {"enable_thinking": variables.get("enable_thinking", True)}
            self._variables["reasoning_effort"] = self._template.nearest_effort(options["reasoning_effort"], thinking)
        if self._callable_tools:
            self._variables["tools"] = [each.as_dict() for each in tools.values()]
        messages, image_parts = with_placeholders(listed_messages(messages))
        self._messages = checked_messages(messages)
        _require_room(tokenizer, self._messages, context)
        self._text = tokenizer.chat_text(self._messages, self._variables)
        if image_parts:
            self.ids, self.images = encode_with_images(self._text, image_parts)
        else:
            self.ids = tokenizer.ids_of(self._text, context)
            self.images = ImageSpans()
        self.starts_turn = not variables.get("continue_final_message")

        if self.starts_turn:
            last_ids = self.ids[-_OPENING_TOKENS:]
            reply_so_far = ""
        else:
            last_ids = self.ids
            reply_so_far = self._messages[-1]["content"]
        self._ending = tokenizer.text_of(last_ids, False)
        opening = self._template.opening(self._ending, reply_so_far)
        fields = self._template.fields(bool(self._callable_tools))
        self.markers = tokenizer.reply_markers if fields else {}
        self.parser = None
        if fields:
            known = {tool.name: tool for tool in self._callable_tools} if self._most_calls else tools
            self.parser = ReplyParser(fields, known, tokenizer.unseen_markers, opening, self._most_calls)
        self.end_tokens = {self.markers[end] for end in self._template.calls.ends if end in self.markers}

    @property
    def _most_calls(self) -> int | None:
        """The most calls that the grammar allows, or None where no grammar holds the calls."""
        if not self._callable_tools:
            return None
        if self._mode == "one" or not self._options.get("parallel_tool_calls", True):
            return 1
        is_held = self._mode != "auto" or "schema" in self._options or any(tool.strict for tool in self._callable_tools)
        return MAX_CALLS if is_held else None

    def length_before_the_reply(self) -> int:
        """Count the prompt's first tokens that it would also have if it did not open the model's turn."""
        variables = self._variables | {"add_generation_prompt": False}
        closed = self._tokenizer.ids_of(self._tokenizer.chat_text(self._messages, variables, refuses_loss=False))
        # Images come before the end, where the two differ, so their placeholders can stand in for them.
        opened = self._tokenizer.ids_of(self._text) if self.images else self.ids
        return max(0, len(self.ids) - len(opened) + common_prefix(opened[:-1], closed))

    def split_stops(self, stops: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the stop strings that name a marker, which end the reply anywhere, and those that end only its answer."""
        spellings = [*self.markers, *self._tokenizer.special_spellings.values()]
        spellings += re.findall(r"</?\w+>", self._template.reply_markup())  # Not every tag is a token.
        with_markers = [stop for stop in stops if any(spelling in stop for spelling in spellings)]
        return with_markers, [stop for stop in stops if stop not in with_markers]

    def _thinking(self, grammar: Grammar) -> str:
        """Return the rule for the thinking with which the reply may begin."""
        form = self._template.thinking
        if not form:
            return ""
        if self.parser and self.parser.starts_thinking:
            return grammar.thinking(form, is_open=True)
        # Unless it was asked to think, a model may begin only with a token that it has for that.
        is_allowed = self._variables.get("enable_thinking", form.open.startswith(tuple(self.markers)))
        is_over = not self.starts_turn or form.is_closed_by(self._ending)
        return grammar.thinking(form, is_open=False) if is_allowed and not is_over else ""

    def _may_call_while_thinking(self, grammar: Grammar) -> bool:
        """Models often call without closing the thinking that their prompt opened. Only tokens make that unambiguous."""
        form = self._template.thinking
        if not (form and self.parser and self.parser.starts_thinking):
            return False
        return all(map(grammar.starts_with_token, (form.close.strip(), self._template.calls.openers[0])))

    def _around_answer(self, may_think: bool) -> tuple[str, str]:
        """Return what the model writes before its answer, and after it."""
        form = self._template.thinking
        if form and self.starts_turn and (form.always_has_header or may_think):
            return form.around_answer
        return "", ""

    def grammar(self) -> str | None:
        """Return the text of the reply's grammar, or None where the reply is free."""
        schema = self._options.get("schema")
        if schema is None and not self._most_calls:
            return None
        grammar = Grammar(self._tokenizer.reply_markers)
        thinking = self._thinking(grammar)
        before, after = self._around_answer(may_think=bool(thinking))
        answer = ""
        if schema is not None and (self._mode == "auto" or not self._callable_tools):
            answer = f"{grammar.literal(before)} {grammar.json(json_schema(schema))} {grammar.literal(after)}"
        if not self._most_calls:
            return grammar.text_of(f"{thinking} {answer}")
        calls = CallGrammar(grammar, self._template.calls, self._callable_tools, several=self._most_calls > 1)
        if answer:
            answer = f"({answer} | {calls.calls()})"
        elif self._mode != "auto":
            answer = calls.calls()
        elif self._template.has_unknown_calls:
            # The template's form of calls has no grammar here, but the parser still gives out only allowed calls.
            return None
        else:
            answer = calls.text_or_calls("" if after else before)
        unclosed = f" | {calls.calls_after_text()}" if self._may_call_while_thinking(grammar) else ""
        return grammar.text_of(f"{thinking} {answer}{unclosed}")

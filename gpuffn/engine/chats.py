"""What the options of a chat ask of the reply: how it is parsed, and which grammar holds it."""

from collections.abc import Mapping
from typing import Any

from gpuffn.engine.schema import json_schema
from gpuffn.errors import UnsupportedError
from gpuffn.text.grammar import Grammar
from gpuffn.text.messages import Messages
from gpuffn.text.replies import ReplyParser
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.tools import checked_choice, checked_tools

_OPENING_TOKENS = 64  # more than any template writes to begin a reply


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, messages: Messages, options: Mapping[str, Any], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._template, self._options = tokenizer, tokenizer.template, options
        tools = checked_tools(options.get("tools", ()))
        self._mode, self._callable = checked_choice(options.get("tool_choice", "auto"), tools)
        self._variables = {
            **variables,
            **({"tools": [each.as_dict() for each in tools.values()]} if self._callable else {}),
        }
        self._messages = self._template.without_loss(messages, self._variables)
        self.ids = tokenizer.encode_chat(self._messages, **self._variables)
        self.starts_turn = not variables.get("continue_final_message")

        self._ending = tokenizer.text_of(self.ids[-_OPENING_TOKENS:] if self.starts_turn else self.ids, False)
        opening = self._template.opening(self._ending, "" if self.starts_turn else self._messages[-1]["content"])
        fields = self._template.fields(bool(self._callable))
        self.markers = tokenizer.reply_markers if fields else {}
        unseen = [spelling for spelling, token in self.markers.items() if token in tokenizer.special_spellings]
        self.parser = ReplyParser(fields, tools, unseen, opening) if fields else None
        self.end_tokens = {self.markers[end] for end in self._template.calls.ends if end in self.markers}

    def ids_before_the_reply(self) -> list[int]:
        return self._tokenizer.encode_chat(self._messages, add_generation_prompt=False, **self._variables)

    def _thinking(self, grammar: Grammar) -> str:
        if not (form := self._template.thinking):
            return ""
        if self.parser and self.parser.starts_thinking:
            return grammar.thinking(form, is_open=True)
        # Unless it was asked to think, a model may begin only with a token that it has for that.
        is_allowed = self._variables.get("enable_thinking", form.open.startswith(tuple(self.markers)))
        is_over = not self.starts_turn or (
            form.key != "thinking" and self._ending.rstrip().endswith(form.close.strip())
        )
        return grammar.thinking(form, is_open=False) if is_allowed and not is_over else ""

    def grammar(self) -> str | None:
        """None where the reply is free."""
        schema, tools, form = self._options.get("schema"), self._callable, self._template.calls
        several = bool(self._options.get("parallel_tool_calls", True))
        is_held = self._mode != "auto" or not several or any(tool.strict for tool in tools)
        if schema is None and not (tools and is_held):
            return None
        grammar, several = Grammar(self._tokenizer.reply_markers), several and self._mode != "one"
        thinking, own = self._thinking(grammar), self._template.thinking
        has_header = own and (own.key == "thinking" or thinking) and self.starts_turn
        before, after = own.around_answer if own and has_header else ("", "")
        if tools and self._mode != "auto":
            answer = grammar.calls(form, tools, several)
        elif schema is not None:
            answer = f"{grammar.literal(before)} {grammar.json(json_schema(schema))} {grammar.literal(after)}"
            answer = f"({answer} | {grammar.calls(form, tools, several)})" if tools else answer
        elif self._template.has_unknown_calls:
            raise UnsupportedError(
                "This model writes its calls in a form for which gpuffn has no grammar. With strict tools or "
                'parallel_tool_calls=False, tool_choice must be "required" or a name.'
            )
        else:
            answer = grammar.text_or_calls(form, tools, several, before if not after else "")
        return grammar.text_of(f"{thinking} {answer}")

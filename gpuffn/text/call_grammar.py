"""The grammar of tool calls, from their form in forms.py."""

from collections.abc import Sequence

from gpuffn.errors import ArgumentError
from gpuffn.text.argument_grammar import ArgumentGrammar
from gpuffn.text.forms import Calls
from gpuffn.text.grammar import Grammar
from gpuffn.text.tools import Tool

MAX_CALLS = 16  # A small model may repeat a call for ever.


class CallGrammar:
    def __init__(self, grammar: Grammar, form: Calls, tools: Sequence[Tool], several: bool) -> None:
        self._grammar = grammar
        self._form = form
        call = grammar.either([self._call(tool) for tool in tools])
        more = f"({grammar.literal(form.between)} {call}){{0,{MAX_CALLS - 1}}}" if several and form.between else ""
        self._after_opener = grammar.rule(f"{grammar.literal(form.first)} {call} {more} {grammar.literal(form.last)}")

    def _call(self, tool: Tool) -> str:
        literal = self._grammar.literal
        try:
            arguments = ArgumentGrammar(self._grammar, self._form, tool).arguments()
        except RecursionError:
            raise ArgumentError(f"The parameters of {tool.name} have too long a chain of references") from None
        head = " /[A-Za-z0-9]{9}/ ".join(
            literal(part.replace("NAME", tool.name)) for part in self._form.head.split("CODE")
        )
        return f"{head} {arguments} {literal(self._form.tail)}"

    def calls(self) -> str:
        openers = self._grammar.either([self._grammar.literal(opener) for opener in self._form.openers])
        return f"{openers} {self._after_opener}"

    def calls_after_text(self) -> str:
        return f"{self._grammar.until(self._form.openers[0])} {self._after_opener}"

    def text_or_calls(self, header: str) -> str:
        """Free text after `header`, in which whatever opens a call must go on as one."""
        grammar = self._grammar
        start_pattern = self._form.start_pattern
        text = grammar.rule(f"ANY & ~/{start_pattern}(.|\\n)*/", "TEXT") if start_pattern else "ANY"
        calls = self.calls() if header or start_pattern else self.calls_after_text()
        return grammar.either([f"{grammar.literal(header)} {grammar.rule(text)}", calls])

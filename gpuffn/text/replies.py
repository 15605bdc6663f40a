"""A reply, parsed as it streams into reasoning, text and tool calls. One parser reads every family's fields."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from gpuffn.errors import FileError
from gpuffn.text.arguments import MALFORMED, loose_json, typed
from gpuffn.text.contents import SELF_DELIMITING, value_of
from gpuffn.text.fields import SECONDS, Field, Kind, Pattern
from gpuffn.text.marked import unmarked
from gpuffn.text.schemas import Judge
from gpuffn.text.tools import NAME, Tool, ToolCall

Match = regex.Match[str]
_PLAIN = Field("text", None, None, {})
_CLOSES_TRIED = 64  # the earlier ones may be within a string


class Piece(NamedTuple):
    kind: Kind
    value: Any
    """Text, or a `ToolCall`."""


def call_id(seed: str) -> str:
    return hashlib.sha256(seed.encode()).hexdigest()[:9]  # Mistral's templates take no other length


class ReplyParser:
    """It takes the marked text of a `TextStream`, in which only a token has a marker's whole spelling."""

    def __init__(
        self,
        fields: Sequence[Field],
        tools: Mapping[str, Tool],
        unseen: Sequence[str],
        opening: str,
        most_calls: int | None = None,
    ) -> None:
        """`unseen` markers are left out where they mark nothing. `opening` is the part of the reply that the prompt has.

        `most_calls` is given where a grammar holds the calls. One that gets past the grammar is held to the same here.
        """
        self._call_openers = [(field, field.open) for field in fields if field.open and field.kind == "call"]
        self._unseen_markers = unseen
        self._most_calls = most_calls
        self._is_enforced = most_calls is not None
        self._rest = next((field for field in fields if not field.open), _PLAIN)
        self._openers = [(field, field.open) for field in fields if field.open]
        self._openers += [(self._rest, self._rest.close)] if self._rest.close else []
        self._unseen = regex.compile("|".join(map(regex.escape, unseen)) or "(?!)")
        self._tools, self._opening, self._seed = tools, opening, secrets.token_hex(16)
        self.restart()
        self.feed("\0")
        self.starts_thinking = self._field.kind == "reasoning"
        self.restart()

    def restart(self) -> None:
        self._text, self._field, self._pieces = self._opening, self._rest, list[Piece]()
        self._done = self._searched = 0
        """Up to where the text has been given out, and from where a delimiter may yet begin."""
        self._opened: Match | None = None
        self._closes: list[Match] = []
        self._is_holding_thought = False
        """What follows `_done` begins like a call, though within the thinking."""
        self._gaps: dict[Kind, str] = {}
        """White space that is given out only if more of its kind follows."""
        self._begun: set[Kind] = set()
        self._is_after_marker, self._calls = self._rest is not _PLAIN, 0

    @property
    def trailing_space(self) -> str:
        """The white space that the answer ends with so far. It is given out only if more of the answer follows."""
        may_be_layout = self._is_after_marker or self._call_openers  # A call may still follow it.
        return "" if may_be_layout or self._field.kind != "text" else self._gaps.get("text", "")

    def feed(self, text: str, final: bool = False, is_cut: bool = False) -> list[Piece]:
        """The pieces that are certain now. `final` ends the reply, and `is_cut` says that the model did not."""
        self._text += text
        try:
            while self._read_call(final) if self._field.kind == "call" else self._read_text(final):
                pass
            if final and self._is_holding_thought:
                self._end_held_thought(is_cut)
        except TimeoutError:
            raise FileError(f"A pattern of the model's response_template took over {SECONDS:g} s") from None
        if final and self._field is _PLAIN and not self._is_after_marker and self._gaps.get("text"):
            self._pieces.append(Piece("text", self._gaps.pop("text")))
        pieces, self._pieces = self._pieces, []
        return pieces

    def _search(self, wanted: Iterable[tuple[Field, Pattern]], final: bool) -> tuple[Field, Match] | None:
        """The first match, and of those the longest, unless more text could change which that is."""
        found, undecided = [], len(self._text)
        for field, pattern in wanted if self._searched <= len(self._text) else ():
            if match := pattern.search(self._text, self._searched, partial=not final, timeout=SECONDS):
                if not final and (match.partial or match.end() == len(self._text)):
                    undecided = min(undecided, match.start())
                else:
                    found.append((field, match))
        first = min(found, key=lambda each: (each[1].start(), -each[1].end()), default=None)
        if first and (final or first[1].start() < undecided):
            return first
        self._searched = max(self._searched, undecided)
        return None

    def _give(self, field: Field, end: int, is_verbatim: bool = False) -> None:
        start, kind = max(self._done, len(self._opening)), field.kind
        self._is_after_marker &= not self._text[self._done : min(start, end)].strip()
        text, self._done = self._text[start:end], end
        text = unmarked(text if is_verbatim else self._unseen.sub("", text))
        strips = field.options.get("strip", True)
        text = text.lstrip() if strips and self._is_after_marker else text
        if body := text.rstrip() if strips else text:
            self._pieces.append(Piece(kind, self._gaps.pop(kind, "") + body))
            self._is_after_marker = False
            self._begun.add(kind)
        self._gaps[kind] = self._gaps.get(kind, "") + text[len(body) :]

    def _pass_marker(self, end: int) -> None:
        """White space around a marker is only layout."""
        self._done, self._is_after_marker = end, True
        self._gaps = {kind: self._gaps.get(kind) or "\n" for kind in self._begun}

    def _read_text(self, final: bool) -> bool:
        field = self._field
        wanted = self._openers if field is self._rest else [(self._rest, field.close)] if field.close else []
        is_thinking = field.kind == "reasoning" and field is not self._rest
        if is_thinking and not self._is_holding_thought:
            wanted = [*wanted, *self._call_openers]
        if not (found := self._search(wanted, final)):
            if not self._is_holding_thought:
                self._give(field, min(self._searched, len(self._text)))
            return False
        self._is_holding_thought = is_thinking and found[0].kind == "call"
        if self._is_holding_thought:
            self._give(field, found[1].start())
            return True
        self._field, match = found
        self._give(field, match.start())
        self._searched = match.end()
        if field is self._rest:
            self._opened, self._closes = match, []
        if self._field.kind != "call":
            self._pass_marker(match.end())
        self._move_on()
        return True

    def _end_held_thought(self, is_cut: bool) -> None:
        """A model that ends its turn with calls has only forgotten to close its thinking. Any other call was a thought."""
        self._is_holding_thought = False
        fields = [field for field, _ in self._call_openers]
        openers = (match for _, pattern in self._call_openers for match in pattern.finditer(self._text, self._done))
        for start in () if is_cut else sorted(match.start() for match in openers)[-_CLOSES_TRIED:]:
            parser = ReplyParser(fields, self._tools, self._unseen_markers, "", self._most_calls)
            pieces = parser.feed(self._text[start:], final=True)
            if pieces and all(piece.kind == "call" for piece in pieces):
                self._give(self._field, start)
                self._pieces += pieces
                return
        self._give(self._field, len(self._text))

    def _move_on(self) -> None:
        """Delimiters of no length must not be found again."""
        if self._field is self._rest and self._opened:
            self._searched = max(self._searched, self._opened.start() + 1)

    def _read_call(self, final: bool) -> bool:
        field = self._field
        if not final and self._opened and self._opened.groupdict().get("slip"):
            return False  # Only what follows shows whether it is a call or a quotation.
        if found := self._search([(field, field.close)] if field.close else [], final):
            self._closes.append(close := found[1])
            self._searched = max(close.end(), close.start() + 1)
            if self._take_calls(close.start(), close.end(), close.groupdict()):
                return True
            if len(self._closes) < _CLOSES_TRIED:
                return True
        elif not final:
            return False
        elif field.spec.get("content") in SELF_DELIMITING and self._take_calls(len(self._text), len(self._text), {}):
            return True
        # It is malformed or cut off. As text it is neither lost nor run.
        self._give(_PLAIN, self._closes[0].end() if self._closes else len(self._text), is_verbatim=True)
        self._leave_call()
        return True

    def _leave_call(self) -> None:
        self._field, self._searched = self._rest, self._done
        self._move_on()

    @staticmethod
    def _has_another_call(field: Field, body: str) -> bool:
        """Whether a call that was never closed has run into the next. Within a line, an opener is part of a value."""
        assert field.open
        starts = (match.start() for match in field.open.finditer(body, timeout=SECONDS))
        return any(field.spec.get("content") != "tags" or body[start - 1 : start] == "\n" for start in starts)

    def _take_calls(self, end: int, after: int, captures: Mapping[str, str | None]) -> bool:
        field, opened = self._field, self._opened
        assert opened and field.open
        body = self._text[opened.end() : end]
        if field.spec.get("content") not in SELF_DELIMITING and self._has_another_call(field, body):
            return False
        names = {key: unmarked(text) for key, text in [*opened.groupdict().items(), *captures.items()] if text}
        if "slip" in names and (following := self._text[after:].lstrip()) and not field.open.match(following):
            return False
        try:
            tool = self._tools.get(names.get("name", ""))
            value = value_of(field, body, names, tool.parameters.get("properties", ()) if tool else ())
            calls = [self._call(each) for each in (value if isinstance(value, list) else [value])]
        except (*MALFORMED, TimeoutError, regex.error):
            return False
        # With no marker, it may be an answer that happens to look like a call.
        must_be_known = not opened[0].strip() or "slip" in names or self._is_enforced
        if not calls or (must_be_known and any(name not in self._tools for name, _ in calls)):
            return False
        if self._most_calls is not None and self._calls + len(calls) > self._most_calls:
            return False
        for name, arguments in calls:
            self._calls += 1
            self._pieces.append(Piece("call", ToolCall(call_id(f"{self._seed}{self._calls}"), name, arguments)))
        self._pass_marker(after)
        self._leave_call()
        return True

    def _call(self, value: Any) -> tuple[str, dict[str, Any]]:
        function = value["function"] if isinstance(value.get("function"), dict) else value
        name, given = function["name"], [function[key] for key in ("arguments", "parameters") if key in function]
        if not given and function.keys() - {"name", "type", "id"}:
            raise ValueError("its arguments are out of place")
        arguments = loose_json(given[0]) if given and isinstance(given[0], str) else given[0] if given else {}
        if not isinstance(arguments, dict) or not NAME.fullmatch(name):
            raise ValueError("it is no call")
        tool = self._tools.get(name)
        judge = Judge(tool.parameters if tool else {})
        arguments = typed(arguments, judge, self._is_enforced)
        if tool and tool.strict and not judge.fits(arguments, judge.root):
            raise ValueError("it breaks the schema of a strict tool")
        return name[:], arguments

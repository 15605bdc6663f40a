"""How each family of models writes its thinking and its tool calls.

A call's form is defined once, by how it is written. calls.py writes and reads it from that, and call_grammar.py enforces it.
The `fields` of thinking are in the format of transformers' `response_template`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Fields = Mapping[str, Mapping[str, Any]]


class Thinking(NamedTuple):
    signs: tuple[str, ...]
    """A model has this form if its template or its vocabulary has all of these."""
    open: str
    close: str
    fields: Fields
    around_answer: tuple[str, str] = ("", "")
    key: str = "reasoning_content"
    """Of a message. A template that does not read it gets the thinking within the content."""
    always_has_header: bool = False
    """Every part of a reply names itself. So an answer has `around_answer` even where no thinking comes before it."""

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open.strip())

    def is_closed_by(self, prompt: str) -> bool:
        return not self.always_has_header and prompt.rstrip().endswith(self.close.strip())

    def is_within(self, content: str) -> bool:
        """Whether a message's content starts with thinking. Where a prompt opened that, the content only closes it."""
        close = self.close.strip()
        return close in content and (content.lstrip().startswith(self.open.strip()) or f"\n{close}" in content)


class Syntax(NamedTuple):
    """How a call's arguments are written."""

    key: str
    """KEY stands for an argument's name."""
    separator: str = ""
    braces: tuple[str, str] = ("", "")
    quote: str = ""
    """It stands on both sides of a string, which then has no escapes."""
    closing_tag: str = ""
    """With one, each value stands on lines of its own between the key and this tag, and a string has no quotes."""


JSON = Syntax('"KEY": ', ", ", ("{", "}"))
GEMMA = Syntax("KEY:", ",", ("{", "}"), quote='<|"|>')
XML = Syntax("<parameter=KEY>", closing_tag="</parameter>")


class Calls(NamedTuple):
    """Calls are written as an opener, `first`, each `call` with `between` them, and `last`."""

    signs: tuple[str, ...]
    """A model has this form if its template has all of these."""
    openers: tuple[str, ...]
    """The first is the proper one."""
    call: str
    """NAME, ARGUMENTS and CODE stand for the tool's name, its arguments and the call's id."""
    between: str | None
    """None where a message holds only one call."""
    first: str = ""
    last: str = ""
    arguments: Syntax = JSON
    around_text: tuple[str, str] = ("", "\n")
    """These enclose the text that comes before the calls."""
    other_open: str = ""
    """A pattern for the other ways in which models begin a call. With the group `slip`, the tool must be a known one,
    and only calls may follow."""
    other_close: str = ""
    """A pattern for the other ways in which models end a call."""
    start_pattern: str | None = None
    """Plain text that is taken for a call, though only at the start of a reply."""
    ends: tuple[str, ...] = ()
    """Tokens with which the model hands over to its tools."""
    is_inline: bool = False
    """Its template cannot be given `tool_calls`, so they go within the content."""
    result_role: str = "tool"
    template_opener: str = ""
    """What its template begins a call with, if that is none of `openers`."""
    turn_marks: tuple[str, str, str] | None = None
    """What ends a turn, begins any turn and begins the model's, for a template that may leave the last out."""

    @property
    def head(self) -> str:
        """What `call` has before the arguments."""
        return self.call.partition("ARGUMENTS")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("ARGUMENTS")[2]


def _markup(pattern: str) -> dict[str, str]:
    return {"open_pattern": pattern, "close_pattern": ""}


# Only at the start: an answer about this tag would have the very same token.
_THINK = {"reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>"}}
THINKING = (
    Thinking(
        ("<|channel|>",),
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        {
            "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
            "header": _markup(
                r"<\|start\|>assistant|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w*)?<\|message\|>"
            ),
        },
        around_answer=("<|channel|>final<|message|>", ""),
        key="thinking",
        always_has_header=True,
    ),
    Thinking(
        ("<|channel>",),
        "<|channel>thought\n",
        "<channel|>",
        {"reasoning_content": {"open": "<|channel>thought", "close": "<channel|>"}},
    ),
    Thinking(("[THINK]",), "[THINK]", "[/THINK]", {"reasoning_content": {"open": "[THINK]", "close": "[/THINK]"}}),
    Thinking(
        ("<think>", "<response>"),
        "<think>",
        "</think>",
        _THINK | {"content": {"open_pattern": r"(?<=</think>\s*)<response>", "close_pattern": r"</response>\s*\Z"}},
        around_answer=("<response>", "</response>"),
    ),
    Thinking(("think>",), "<think>\n", "\n</think>\n\n", _THINK),
)

_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_MISTRAL = Calls(
    ("[TOOL_CALLS]", "[ARGS]"),
    openers=("[TOOL_CALLS]",),
    call="NAME[ARGS]ARGUMENTS",
    between="[TOOL_CALLS]",
    around_text=("", ""),
    other_open=r"\[TOOL_CALLS\](?P<name>[\w.:-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))",
)
HERMES = Calls(
    ("<tool_call>", '"arguments'),
    openers=("<tool_call>",),
    call=f"\n{_JSON_CALL}\n</tool_call>",
    between="\n<tool_call>",
)
GENERIC = HERMES._replace(signs=(), is_inline=True, result_role="user")
"""For a template that has no form of its own, or none that is known here."""
CALLS = (
    Calls(  # gpt-oss, which may also name the tool before the channel
        ("<|channel|>", "<|call|>"),
        openers=("<|channel|>commentary to=functions.",),
        call="NAME <|constrain|>json<|message|>ARGUMENTS",
        between=None,
        around_text=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
        other_open=r"(?:(?:\A|<\|start\|>assistant) to=functions\.(?P<name>[^\s<]+)<\|channel\|>\w+"
        r"|<\|channel\|>\w+ to=functions\.(?P<name>[^\s<]+)) ?(?:<\|constrain\|>)?\w*<\|message\|>",
        other_close=r"<\|call\|>|<\|end\|>",
        ends=("<|call|>",),
        template_opener=" to=functions.",
    ),
    Calls(  # Gemma 4
        ("<|tool_call>",),
        openers=("<|tool_call>",),
        call="call:NAMEARGUMENTS<tool_call|>",
        between="<|tool_call>",
        arguments=GEMMA,
        around_text=("", ""),
        ends=("<|tool_response>",),
        turn_marks=("<turn|>\n", "<|turn>", "<|turn>model\n"),
    ),
    Calls(  # Qwen3-Coder and Qwen3.5, which may leave out either of the outer tags
        ("<tool_call>", "<function=", "<parameter="),
        openers=("<tool_call>",),
        call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n<tool_call>",
        arguments=XML,
        around_text=("", "\n\n"),
        other_open=r"(?<![^\n])(?P<slip><function=)(?P<name>[\w.:-]+)>",
        other_close=r"(?<=(?:</parameter>|<function=[\w.:-]+>)\s*)</function>\s*(?=<function=|<tool_call>|[^\s<]|\Z)",
    ),
    _MISTRAL._replace(signs=("[TOOL_CALLS]", "[CALL_ID]"), call="NAME[CALL_ID]CODE[ARGS]ARGUMENTS"),
    _MISTRAL,
    Calls(  # Mistral Nemo and earlier
        ("[TOOL_CALLS]",),
        openers=("[TOOL_CALLS]",),
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]",
        around_text=("", ""),
    ),
    Calls(  # Granite 3, whose small models spell the marker in a way of their own
        ("<|tool_call|>",),
        openers=("<|tool_call|>", "<tool_call>"),
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]",
        other_open=r"\A\s*<tool_call>",
        other_close="</tool_call>",
        start_pattern=r"\s*<tool_call>",
        is_inline=True,
    ),
    Calls(  # DeepSeek, whose template leaves a single call unclosed
        ("<｜tool▁calls▁begin｜>", "```json"),
        openers=("<｜tool▁calls▁begin｜>",),
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        between="\n",
        last="<｜tool▁calls▁end｜>",
        is_inline=True,
    ),
    HERMES,
    Calls(  # Llama 3, whose call is bare JSON
        ("<|start_header_id|>", '"parameters": '),
        openers=("", "<|python_tag|>"),
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
        around_text=("", "<|python_tag|>"),
        other_open=r'\A(?=\s*\{\s*"(?:name|type)")',
        start_pattern=r'\s*\{\s*"(name|type)"',
        ends=("<|eom_id|>",),
        template_opener='{"name": "',
    ),
)

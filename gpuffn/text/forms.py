"""How each family of models writes its thinking and its tool calls. This file is only data.

`fields` say how a reply is read, in the format of transformers' `response_template`. The other members say how the same
is written, for earlier turns and for a grammar.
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


class Calls(NamedTuple):
    """Calls are written as an opener, `first`, each `call` with `between` them, and `last`."""

    signs: tuple[str, ...]
    """A model has this form if its template has all of these."""
    fields: Fields
    openers: tuple[str, ...]
    """The first is the proper one."""
    call: str
    between: str | None
    """None where a message holds only one call."""
    first: str = ""
    last: str = ""
    arguments: str = "json"
    """Or "xml", or "gemma"."""
    start_pattern: str | None = None
    """Plain text that is taken for a call, though only at the start of a reply."""
    ends: tuple[str, ...] = ()
    """Tokens with which the model hands over to its tools."""
    is_inline: bool = False
    """Its template cannot be given `tool_calls`, so they go within the content."""
    result_role: str = "tool"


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

_NAMED = {"content": "json", "transform": {"name": "{name}", "arguments": "{content}"}}
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_MISTRAL = {
    "tool_calls": _NAMED
    | {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
    }
}
HERMES = Calls(
    ("<tool_call>", '"arguments'),
    {"tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}},
    openers=("<tool_call>",),
    call=f"\n{_JSON_CALL}\n</tool_call>",
    between="\n<tool_call>",
)
GENERIC = HERMES._replace(signs=(), is_inline=True, result_role="user")
"""For a template that has no form of its own, or none that is known here."""
CALLS = (
    Calls(  # gpt-oss
        ("<|channel|>", "<|call|>"),
        {
            "tool_calls": _NAMED
            | {
                "open_pattern": r"(?:(?:\A|<\|start\|>assistant) to=functions\.(?P<name>[^\s<]+)<\|channel\|>\w+"
                r"|<\|channel\|>\w+ to=functions\.(?P<name>[^\s<]+)) ?(?:<\|constrain\|>)?\w*<\|message\|>",
                "close": ["<|call|>", "<|end|>"],
            }
        },
        openers=("<|channel|>commentary to=functions.",),
        call="NAME <|constrain|>json<|message|>ARGUMENTS",
        between=None,
        ends=("<|call|>",),
    ),
    Calls(  # Gemma 4
        ("<|tool_call>",),
        {
            "tool_calls": _NAMED
            | {
                "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)",
                "close": "<tool_call|>",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            }
        },
        openers=("<|tool_call>",),
        call="call:NAME{ARGUMENTS}<tool_call|>",
        between="<|tool_call>",
        arguments="gemma",
        ends=("<|tool_response>",),
    ),
    Calls(  # Qwen3-Coder and Qwen3.5
        ("<tool_call>", "<function=", "<parameter="),
        {
            "tool_calls": _NAMED
            | {
                "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
                "close_pattern": r"</function>\s*</tool_call>",
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
                    r"(?=\s*(?:<parameter=|\Z))"
                },
            }
        },
        openers=("<tool_call>",),
        call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n<tool_call>",
        arguments="xml",
    ),
    Calls(
        ("[TOOL_CALLS]", "[CALL_ID]"), _MISTRAL, ("[TOOL_CALLS]",), "NAME[CALL_ID]CODE[ARGS]ARGUMENTS", "[TOOL_CALLS]"
    ),
    Calls(("[TOOL_CALLS]", "[ARGS]"), _MISTRAL, ("[TOOL_CALLS]",), "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]"),
    Calls(  # Mistral Nemo and earlier
        ("[TOOL_CALLS]",),
        {"tool_calls": {"open": "[TOOL_CALLS]", "content": "json"}},
        openers=("[TOOL_CALLS]",),
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]",
    ),
    Calls(  # Granite 3, whose small models spell the marker in a way of their own
        ("<|tool_call|>",),
        {
            "tool_calls": {
                "open_pattern": r"<\|tool_call\|>|\A\s*<tool_call>",
                "close": "</tool_call>",
                "content": "json",
            }
        },
        openers=("<|tool_call|>", "<tool_call>"),
        first="[",
        call=_JSON_CALL,
        between=", ",
        last="]",
        start_pattern=r"\s*<tool_call>",
        is_inline=True,
    ),
    Calls(  # DeepSeek, whose template leaves a single call unclosed
        ("<｜tool▁calls▁begin｜>", "```json"),
        {
            "tool_calls": _NAMED
            | {
                "open_pattern": r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json",
                "close_pattern": r"```\s*<｜tool▁call▁end｜>",
            },
            "list": _markup("<｜tool▁calls▁begin｜>|<｜tool▁calls▁end｜>"),
        },
        openers=("<｜tool▁calls▁begin｜>",),
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        between="\n",
        last="<｜tool▁calls▁end｜>",
        is_inline=True,
    ),
    HERMES,
    Calls(  # Llama 3, whose call is bare JSON
        ("<|start_header_id|>", '"parameters": '),
        {"tool_calls": {"open_pattern": r'<\|python_tag\|>|\A(?=\s*\{\s*"(?:name|type)")', "content": "json"}},
        openers=('{"name": "', '<|python_tag|>{"name": "'),
        call='NAME", "parameters": ARGUMENTS}',
        between=None,
        start_pattern=r'\s*\{\s*"(name|type)"',
        ends=("<|eom_id|>",),
    ),
)

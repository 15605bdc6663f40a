"""Earlier calls, results and reasoning, put as a model's template wants them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuffn.text.forms import Calls, Thinking
from gpuffn.text.messages import Messages
from gpuffn.text.replies import call_id

Message = dict[str, Any]


def written_calls(form: Calls, functions: Sequence[Mapping[str, Any]]) -> str:
    def written(function: Mapping[str, Any]) -> str:
        values = {"NAME": function["name"], "ARGUMENTS": json.dumps(function["arguments"], ensure_ascii=False)}
        return re.sub("NAME|ARGUMENTS", lambda match: values[match[0]], form.call)

    return form.openers[0] + form.first + (form.between or "").join(map(written, functions)) + form.last


def with_tools_described(messages: Messages, tools: Sequence[object], form: Calls, has_system: bool) -> list[Message]:
    """For a template that has no place for tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = written_calls(form, [{"name": "tool_name", "arguments": {"argument": "value"}}])
    text = f"You can call these tools:\n{listed}\n\nTo call one, write this, and wait for the result:\n{example}"
    first, *rest = map(dict, messages)
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, first, *rest]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _turns(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or not index]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield dict(messages[start]), [dict(each) for each in messages[start + 1 : end]]


def _pair_up(turn: int, message: Message, results: list[Message]) -> None:
    """Most templates show no ids, so only the order tells which result is whose."""
    calls = message.get("tool_calls", [])
    places = {str(call["id"]): index for index, call in enumerate(calls) if call["id"]}
    named = [places.get(str(result.get("tool_call_id"))) for result in results]
    if None not in named:
        results[:] = [results[index] for index in sorted(range(len(results)), key=lambda index: named[index] or 0)]
    owners = range(len(results)) if None in named else sorted(each or 0 for each in named)
    for index, call in enumerate(calls):
        calls[index] = (
            call if re.fullmatch("[A-Za-z0-9]{9}", str(call["id"])) else call | {"id": call_id(f"{turn} {index}")}
        )
    for owner, result in zip(owners, results, strict=True):
        if owner < len(calls):
            result |= {"tool_call_id": calls[owner]["id"], "name": calls[owner]["function"]["name"]}


def _one_by_one(message: Message, results: list[Message]) -> Iterator[Message]:
    for index, call in enumerate(calls := message["tool_calls"]):
        yield (message if not index else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        yield from (each for each in results if each.get("tool_call_id") == call["id"])
    yield from (each for each in results if each.get("tool_call_id") not in [call["id"] for call in calls])


def _as_a_users(results: list[Message]) -> Message:
    texts = (each["content"].replace("</tool_response>", r"<\/tool_response>") for each in results)
    return {"role": "user", "content": "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)}


def _place_reasoning(message: Message, form: Thinking, source: str, is_answer: bool) -> None:
    thought, (before, after) = message.pop("reasoning_content"), form.around_answer if is_answer else ("", "")
    if not re.search(rf"""[.'"]{form.key}\b""", source):
        message["content"] = f"{form.open}{thought}{form.close}{before}{message['content']}{after}"
    elif form.key == "thinking" and "tool_calls" in message:  # gpt-oss has one place for both
        message |= {form.key: "\n\n".join(filter(None, [thought, message["content"]])), "content": ""}
    else:
        message[form.key] = thought


def for_template(messages: Messages, source: str, thinking: Thinking | None, form: Calls) -> list[Message]:
    """A template that drops the thinking of earlier turns still does so."""
    shaped: list[Message] = []
    for turn, (message, results) in enumerate(_turns(messages)):
        if has_calls := "tool_calls" in message:
            message["tool_calls"] = list(message["tool_calls"])
            _pair_up(turn, message, results)
        if has_calls and form.is_inline:
            written = written_calls(form, [call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, [message["content"], written]))
            results = [_as_a_users(results)] if results and form.result_role == "user" else results
        if thinking and "reasoning_content" in message:
            _place_reasoning(message, thinking, source, not has_calls)
        is_single = "tool_calls" in message and form.between is None
        shaped += _one_by_one(message, results) if is_single else [message, *results]
    return shaped

"""Earlier calls, results and reasoning, put as a model's template wants them."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence

from gpuffn.text.calls import text_before_calls, written_calls
from gpuffn.text.forms import Calls, Thinking
from gpuffn.text.messages import Message, Messages
from gpuffn.text.replies import call_id


def with_tools_described(messages: Messages, tools: Sequence[object], form: Calls) -> list[Message]:
    """For a template that has no place for tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = {"id": call_id(""), "function": {"name": "tool_name", "arguments": {"argument": "value"}}}
    text = f"You can call these tools:\n{listed}\n\nTo call one, write this, and wait for the result:\n"
    text += written_calls(form, [example])
    first, *rest = map(dict, messages)
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, first, *rest]


def with_results(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """A copy of each message, with the results of its calls. A result that follows no call stands by itself."""
    message: Message | None = None
    results: list[Message] = []
    for each in messages:
        if message and "tool_calls" in message and each["role"] == "tool":
            results.append(dict(each))
            continue
        if message:
            yield message, results
        message = dict(each)
        results = []
    if message:
        yield message, results


def _pair_up(turn: int, message: Message, results: list[Message]) -> None:
    """Most templates show no ids, so only the order tells which result is whose."""
    calls = message["tool_calls"] = list(message["tool_calls"])
    places = {str(call["id"]): index for index, call in enumerate(calls) if call["id"]}
    owners: Sequence[int] = range(len(results))
    if all(str(result.get("tool_call_id")) in places for result in results):
        results.sort(key=lambda result: places[str(result["tool_call_id"])])
        owners = [places[str(result["tool_call_id"])] for result in results]
    for index, call in enumerate(calls):
        if not re.fullmatch("[A-Za-z0-9]{9}", str(call["id"])):
            calls[index] = call | {"id": call_id(f"{turn} {index}")}
    for owner, result in zip(owners, results, strict=True):
        call = calls[min(owner, len(calls) - 1)]
        result |= {"tool_call_id": call["id"], "name": call["function"]["name"]}


def _one_by_one(message: Message, results: list[Message]) -> Iterator[Message]:
    by_call: dict[str, list[Message]] = {}
    for result in results:
        by_call.setdefault(result["tool_call_id"], []).append(result)
    for call in message["tool_calls"]:
        yield message | {"tool_calls": [call]}
        yield from by_call.pop(call["id"], ())
        message = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}


def in_turns(messages: Messages, form: Calls) -> list[Message]:
    """Each result follows its call, and each of the assistant's messages is what the model writes in one turn."""
    turns: list[Message] = []
    for turn, (message, results) in enumerate(with_results(messages)):
        if "tool_calls" in message:
            _pair_up(turn, message, results)
        is_split = "tool_calls" in message and form.between is None
        turns += _one_by_one(message, results) if is_split else [message, *results]
    return turns


def _as_a_users(results: Sequence[Message]) -> Message:
    texts = (each["content"].replace("</tool_response>", r"<\/tool_response>") for each in results)
    return {"role": "user", "content": "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts)}


def with_calls_inline(messages: Messages, form: Calls) -> list[Message]:
    """For a template that cannot be given `tool_calls`."""
    shaped: list[Message] = []
    for message, results in with_results(messages):
        if calls := message.pop("tool_calls", None):
            message["content"] = written_calls(form, calls, message["content"])
            message["has_inline_calls"] = True
        shaped += [message, _as_a_users(results)] if results and form.result_role == "user" else [message, *results]
    return shaped


def with_reasoning_placed(given: Message, form: Thinking | None, source: str) -> Message:
    """A template that drops the thinking of earlier turns still does so."""
    message = dict(given)
    has_calls = message.pop("has_inline_calls", False) or "tool_calls" in message
    if not (form and "reasoning_content" in message):
        return message
    thought = message.pop("reasoning_content")
    if re.search(rf"""[.'"]{form.key}\b""", source):
        return message | {form.key: thought}
    before, after = ("", "") if has_calls else form.around_answer
    return message | {"content": f"{form.open}{thought}{form.close}{before}{message['content']}{after}"}


def take_texts_beside_calls(messages: list[Message]) -> dict[str, str]:
    """Takes the text out of each message that has calls, and gives it by a mark that now begins the first call's name."""
    secret = secrets.token_hex(8)
    texts = {}
    for index, message in enumerate(messages):
        if message["content"] and "tool_calls" in message:
            mark = f"{secret}x{index}x"
            texts[mark] = message["content"]
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": mark + first["function"]["name"]}
            messages[index] = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
    return texts


def with_texts_before_calls(prompt: str, texts: Mapping[str, str], form: Calls) -> str:
    """Puts each text where the model wrote it: before the opener that precedes its mark."""
    if not texts:
        return prompt
    secret = next(iter(texts)).partition("x")[0]
    parts = re.split(f"({secret}x[0-9]+x)", prompt)
    unplaced = dict(texts)
    for index in range(1, len(parts), 2):
        before = parts[index - 1]
        start = max(before.rfind(opener) for opener in (*form.openers, form.template_opener) if opener)
        if start >= 0 and parts[index] in unplaced:  # A template may repeat the name above the result.
            parts[index - 1] = before[:start] + text_before_calls(form, unplaced.pop(parts[index])) + before[start:]
        parts[index] = ""
    return "".join(parts)


def with_turns_opened(prompt: str, form: Calls, ends_open: bool) -> str:
    """Whatever follows the end of a turn without beginning another is the model's. Gemma 4's template may not say so."""
    if not form.turn_marks:
        return prompt
    end, any_start, own_start = form.turn_marks
    not_followed_by = re.escape(any_start) if ends_open else rf"{re.escape(any_start)}|\Z"
    return re.sub(f"{re.escape(end)}(?!{not_followed_by})", lambda match: end + own_start, prompt)

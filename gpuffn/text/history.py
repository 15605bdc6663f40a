"""Earlier calls, results and reasoning, put as a model's template wants them."""

import itertools
import json
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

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


def _owners(calls: Sequence[Message], results: Sequence[Message]) -> list[int]:
    """For each result, the index of its call: by the id, or else by the tool's name, or else by the order."""
    owners: dict[int, int] = {}
    clues: list[tuple[Callable[[Message], object], str]] = [
        (lambda call: call["id"] or "", "tool_call_id"),
        (lambda call: call["function"]["name"], "name"),
    ]
    for clue, key in clues:
        answered = set(owners.values())
        waiting = defaultdict[str, deque[int]](deque)
        for index, call in enumerate(calls):
            if index not in answered:
                waiting[str(clue(call))].append(index)
        for place, result in enumerate(results):
            if place not in owners and result.get(key) and waiting[str(result[key])]:
                owners[place] = waiting[str(result[key])].popleft()
    answered = set(owners.values())
    left = (index for index in range(len(calls)) if index not in answered)
    by_id = {str(call["id"]): index for index, call in enumerate(calls)}
    for place, result in enumerate(results):
        if place not in owners:  # A call may have several results.
            again = by_id.get(str(result.get("tool_call_id", "")))
            owners[place] = next(left, len(calls) - 1) if again is None else again
    return [owners[place] for place in range(len(results))]


def _paired(askers: list[Message], results: list[Message], first_turn: int) -> Iterator[tuple[Message, list[Message]]]:
    """Each of some messages with calls, and its share of the results that follow them all.

    Most templates show no ids, so only the order tells which result is whose.
    """
    calls = [call for asker in askers for call in asker["tool_calls"]]
    by_call = defaultdict[int, list[Message]](list)
    for owner, result in zip(_owners(calls, results), results, strict=True):
        by_call[owner].append(result)
    numbers = itertools.count()
    for turn, asker in enumerate(askers, first_turn):
        own_calls: dict[str, Message] = {}
        own_results: list[Message] = []
        for index, call in enumerate(asker["tool_calls"]):
            is_usable = re.fullmatch("[A-Za-z0-9]{9}", str(call["id"])) and str(call["id"]) not in own_calls
            own_id = str(call["id"]) if is_usable else call_id(f"{turn} {index}")
            own_calls[own_id] = call | {"id": own_id}
            names = {"tool_call_id": own_id, "name": call["function"]["name"]}
            own_results += [result | names for result in by_call[next(numbers)]]
        if results and not own_results and asker is askers[-1]:  # The model's turn must still follow a result.
            own_results.append(names | {"role": "tool", "content": ""})
        yield asker | {"tool_calls": list(own_calls.values())}, own_results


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
    groups = list(with_results(messages))
    askers: list[Message] = []
    for turn, (message, results) in enumerate(groups, 1):
        if "tool_calls" not in message:
            turns.append(message)
            continue
        askers.append(message)
        if not results and turn < len(groups) and "tool_calls" in groups[turn][0]:
            continue  # Some clients send each call as a message of its own, and then all the results.
        for asker, own in _paired(askers, results, turn - len(askers)):
            turns += _one_by_one(asker, own) if form.between is None else [asker, *own]
        askers = []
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


def reads_key(source: str, key: str) -> bool:
    """Whether a template looks at this key of a message."""
    return bool(re.search(rf"""\.{re.escape(key)}\b|(['"]){re.escape(key)}\1""", source))


def with_reasoning_placed(given: Message, form: Thinking | None, source: str) -> Message:
    """A template that drops the thinking of earlier turns still does so."""
    message = dict(given)
    has_calls = message.pop("has_inline_calls", False) or "tool_calls" in message
    if not (form and "reasoning_content" in message):
        return message
    thought = message.pop("reasoning_content")
    if reads_key(source, form.key):
        return message | {form.key: thought}
    before, after = ("", "") if has_calls else form.around_answer
    return message | {"content": f"{form.open}{thought}{form.close}{before}{message['content']}{after}"}


def take_texts_beside_calls(messages: list[Message]) -> dict[str, str]:
    """Takes the text out of each message that has calls, and returns it by a placeholder put before the call's name."""
    secret = secrets.token_hex(8)
    texts = {}
    for index, message in enumerate(messages):
        if message["content"] and "tool_calls" in message:
            placeholder = f"{secret}x{index}x"
            texts[placeholder] = message["content"]
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": placeholder + first["function"]["name"]}
            messages[index] = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
    return texts


def with_texts_before_calls(prompt: str, texts: Mapping[str, str], form: Calls) -> str:
    """Puts each text where the model wrote it: before the opener that precedes its placeholder."""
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

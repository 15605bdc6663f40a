"""Any history reaches the model whole, and what fine-tuning learns of a turn reads back as that turn."""

import functools
import itertools
import random
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import gpuffn as gf
from gpuffn.llm.chats import Chat
from gpuffn.text import chat as chat_module
from gpuffn.text.history import in_turns
from gpuffn.text.messages import checked_messages
from gpuffn.training.turns import Turns
from tests.support import tools as t
from tests.support.chats import (
    TEMPLATES,
    as_message,
    every_template,
    marked_tokens,
    parsed,
    tokenizer_of,
    tokenizer_with,
)
from tests.support.tiny_models import TEMPLATE

QUESTION = [{"role": "user", "content": "Where to?"}]


def said(*turns):
    return [{"role": role, "content": text} for role, text in (turn.split(":") for turn in turns)]


def prompt(tokenizer, messages, **options):
    return tokenizer.decode(Chat(tokenizer, messages, options, {}).ids, skip_special_tokens=False)


def any_history(rng, word):
    messages = []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool", "empty"])
        thought = rng.choice(["", "Hm."])
        if role == "calls":
            calls = [("get_weather", {"city": word()}) for _ in range(rng.randint(1, 2))]
            messages.append(as_message(thought, word() if rng.random() < 0.5 else "", calls))
            answered = rng.sample(range(len(calls)), rng.choice([len(calls), len(calls), 1, 0]))
            messages += [{"role": "tool", "tool_call_id": f"call_{i}", "content": word()} for i in answered]
        elif role == "empty":
            messages.append({"role": rng.choice(["system", "user", "assistant"]), "content": ""})
        else:
            messages.append(as_message(thought, word(), []) if role == "assistant" else said(f"{role}:{word()}")[0])
    return messages


@every_template
def test_any_history_renders_whole_with_the_models_turn_open(name):
    tokenizer = tokenizer_of(name)
    for seed in range(40):
        rng = random.Random(seed)
        numbers = itertools.count()
        messages = any_history(rng, lambda: f"w{next(numbers)}w")  # noqa: B023 (called at once)
        text = prompt(tokenizer, messages, tools=[t.WEATHER] * (seed % 2 or "tool_use" in name))
        assert sorted(map(int, re.findall(r"w(\d+)w", text))) == list(range(next(numbers))), (seed, text)
        assert re.search(rf"({TEMPLATES[name].opening})\Z", text), (seed, text)
        assert "Get the current weather" in text or not seed % 2, (seed, text)


@every_template
def test_an_ordinary_history_is_not_rearranged(name):
    tokenizer = tokenizer_of(name)
    messages = said("system:S.", "user:U.", "assistant:A.", "user:V.")
    text = prompt(tokenizer, messages, tools=[t.WEATHER] * ("tool_use" in name))
    assert ("S.\n\nU." in text) == (name == "alternating")
    assert text.index("U.") < text.index("A.") < text.index("V.")


@pytest.mark.parametrize(
    ("name", "given", "same"),
    [
        ("Qwen-Qwen3-0.6B", ["developer:S", "user:U"], ["system:S", "user:U"]),
        ("channels", ["Developer:S", "USER:U"], ["system:S", "user:U"]),
        ("tags", ["system:S", "developer:D", "user:U"], ["system:S\n\nD", "user:U"]),
        ("tags", ["user:U", "assistant:A", "system:S"], ["user:U", "assistant:A", "user:S"]),
        ("alternating", ["system:S", "user:U", "user:V"], ["user:S\n\nU\n\nV"]),
        ("forgetful", ["system:S", "system:D", "user:U"], ["system:S\n\nD", "user:U"]),
    ],
)
def test_messages_are_merged_as_the_template_needs(name, given, same):
    tokenizer = tokenizer_of(name)
    assert prompt(tokenizer, said(*given)) == prompt(tokenizer, said(*same))
    assert tokenizer.encode_chat(said(*given)) == tokenizer.encode_chat(said(*same))


def test_the_older_form_of_a_call_is_a_call():
    call = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    older = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "get_weather", "content": "5"}]
    newer = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "5"}]
    assert prompt(tokenizer_of("tags"), QUESTION + older) == prompt(tokenizer_of("tags"), QUESTION + newer)


def test_a_role_that_the_template_drops_is_refused():
    with pytest.raises(gf.FileError, match=r"leaves out messages\[0\], of the role 'narrator'"):
        prompt(tokenizer_of("forgetful"), said("narrator:N", "user:U"))


@pytest.mark.parametrize(
    ("wanted", "level"),
    [("xhigh", "xhigh"), ("max", "xhigh"), ("high", "xhigh"), ("medium", "medium"), ("minimal", "low")],
)
def test_the_effort_is_the_templates_nearest_level(wanted, level):
    assert prompt(tokenizer_of("tags"), QUESTION, reasoning_effort=wanted).startswith(f"{level}<")
    takes_any = tokenizer_with("{{ reasoning_effort }}" + TEMPLATE)
    assert prompt(takes_any, QUESTION, reasoning_effort=wanted).startswith(level.removeprefix("x"))


def test_tools_among_the_templates_variables_are_checked():
    with pytest.raises(gf.ArgumentTypeError, match="tools must be a list"):
        Chat(tokenizer_with(TEMPLATE), QUESTION, {}, {"tools": 5})


def turns_of(tokenizer):
    return Turns(SimpleNamespace(tokenizer=tokenizer, config=SimpleNamespace(end_tokens=frozenset())))


def learned_spans(example):
    """For each turn, the ids before it and its own."""
    for ids, learned in example:
        for is_learned, run in itertools.groupby(range(len(ids)), learned.__getitem__):
            places = list(run)
            if is_learned:
                yield ids[: places[0]].tolist(), ids[places].tolist()


def any_conversation(rng, markers, thinks):
    def text():
        return "So" + rng.choice(["", " é", '\n"', "{", *markers]) + "."

    messages = said("system:Be brief") * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages += said("user:Go on")
        for _ in range(rng.randrange(3)):
            calls = [("get_weather", {"city": text()}) for _ in range(rng.randint(1, 2))]
            messages.append(as_message(rng.choice(["", text()]) * thinks, rng.choice(["", text()]), calls))
            messages += [{"role": "tool", "tool_call_id": f"call_{i}", "content": "Cold"} for i in range(len(calls))]
        messages.append(as_message(rng.choice(["", text()]) * thinks, rng.choice(["Yes.", text()]), []))
    for message in messages[:-1]:
        if message["role"] == "assistant" and rng.random() < 0.2:
            message["weight"] = 0
    return messages


@every_template
def test_what_is_learned_reads_back_as_its_turn_after_the_prompt_that_it_has_in_use(name):
    tokenizer = tokenizer_of(name)
    turns = turns_of(tokenizer)
    for seed in range(6):
        thinks = bool(tokenizer.template.thinking) and seed % 3 > 0 and "granite" not in name
        messages = checked_messages(any_conversation(random.Random(seed), TEMPLATES[name].markers, thinks))
        variables = {"enable_thinking": True} if any("reasoning_content" in each for each in messages) else {}
        spans = list(learned_spans(turns.conversation(messages, 0, variables | {"tools": [t.WEATHER]})))
        messages = in_turns(messages, tokenizer.template.calls)
        wanted = [i for i, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
        for index, (before, ids) in zip(wanted, spans, strict=True):
            chat = Chat(tokenizer, messages[:index], {"tools": [t.WEATHER]}, variables)
            assert before == chat.ids
            ends = tokenizer.end_ids | chat.end_tokens
            assert [place for place, token in enumerate(ids) if token in ends] == [len(ids) - 1]
            turn = messages[index]
            calls = [(each["function"]["name"], each["function"]["arguments"]) for each in turn.get("tool_calls", ())]
            reasoning, text, read_calls = parsed(chat, marked_tokens(tokenizer, chat, ids[:-1]))
            assert (reasoning, text.strip(), read_calls) == (turn.get("reasoning_content", ""), turn["content"], calls)


@pytest.mark.parametrize("name", ["forgetful", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": "A", "reasoning_content": "R"}, "R\n</think>\n\nA"),
        ({"content": "<think>\nR\n</think>\nA"}, "R\n</think>\n\nA"),
        ({"content": "R\n</think>\n\nA"}, "R\n</think>\n\nA"),
        ({"content": "A"}, "\n</think>\n\nA"),
    ],
)
def test_thinking_that_the_template_drops_is_learned(name, turn, expected):
    tokenizer = tokenizer_of(name)
    example = turns_of(tokenizer).conversation([*QUESTION, {"role": "assistant", **turn}], 0, {})
    ((_, ids),) = learned_spans(example)
    assert (tokenizer.decode(ids[:-1], skip_special_tokens=False), ids[-1]) == (expected, tokenizer.eos_id)


def test_reasoning_that_a_model_cannot_write_is_refused():
    with pytest.raises(gf.ArgumentError, match=r"message 1.*no place for its reasoning"):
        turns_of(tokenizer_of("alternating")).conversation([*QUESTION, as_message("R", "A", [])], 0, {})


def test_a_long_conversation_is_not_rendered_again_for_each_turn(monkeypatch):
    tokenizer = tokenizer_with(TEMPLATE)
    render = Mock(wraps=chat_module.render_template)
    monkeypatch.setattr(chat_module, "render_template", render)
    ((ids, learned),) = turns_of(tokenizer).conversation(said("user:ok", "assistant:ok") * 60, 0, {})
    assert tokenizer.decode(ids[learned], skip_special_tokens=False) == "ok<|im_end|>" * 60
    assert sum(len(call.args[1]["messages"]) for call in render.call_args_list) < 30 * 60


def asking(*calls):
    return {"role": "assistant", "tool_calls": [{"id": own_id, "name": name} for own_id, name in calls]}


@pytest.mark.parametrize(
    ("askers", "wind", "heat"),
    [
        ([asking((None, "heat"), (None, "wind"))], {"name": "wind"}, {"name": "heat"}),
        ([asking(("a", "heat")), asking(("b", "wind"))], {"tool_call_id": "b"}, {"tool_call_id": "a"}),
        ([asking(("a", "wind"), ("a", "heat"))], {"tool_call_id": "a"}, {"tool_call_id": "a"}),
    ],
)
def test_each_result_goes_to_its_own_call(askers, wind, heat):
    results = [{"role": "tool", "content": "5 m/s", **wind}, {"role": "tool", "content": "9 C", **heat}]
    text = prompt(tokenizer_of("channels"), [*QUESTION, *askers, *results])
    assert sorted(re.findall(r"<\|start\|>functions.(\w+)<\|message\|>([^<]*)", text)) == [
        ("heat", "9 C"),
        ("wind", "5 m/s"),
    ]


def test_an_answer_about_the_closing_tag_is_not_cut_there():
    text = prompt(tokenizer_of("forgetful"), said("user:U", "assistant:Close it with </think> first", "user:V"))
    assert "Close it with </think> first" in text


def test_an_answer_that_would_be_read_as_a_call_is_not_learned():
    messages = [*QUESTION, {"role": "assistant", "content": '{"name": "get_weather", "parameters": {}}'}]
    with pytest.raises(gf.ArgumentError, match="would not be read as this turn"):
        turns_of(tokenizer_of("bare_json")).conversation(messages, 0, {"tools": [t.WEATHER]})


def test_damaged_messages_get_a_clear_error():
    deep = functools.reduce(lambda inner, _: [inner], range(2000), [])
    for message in ({"content": ["\ud800"]}, {"content": deep}, {"content": "a", "more": deep}):
        with pytest.raises(gf.Error):
            prompt(tokenizer_of("tags"), [*QUESTION, {"role": "tool", **message}])

"""The anthropic package, against a real server on loopback."""

import json
import re
import urllib.request

import anthropic
import pydantic
import pytest

import gpuffn as gf
from gpuffn.serve.message_requests import MessagesRequest
from gpuffn.text.image_parts import with_placeholders
from gpuffn.text.messages import checked_messages
from tests.support import tools as t
from tests.support.server import serving
from tests.support.tiny_models import TEMPLATE, tiny_model

QUESTION = [{"role": "user", "content": "Weather?"}]
WEATHER = {"name": "get_weather", "description": "Get it.", "input_schema": t.WEATHER["function"]["parameters"]}
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic") / "chat"
    tiny_model("llama", folder, vocab_size=288, max_position_embeddings=1024)
    t.write_vocabulary(folder, TEMPLATE, t.HERMES_TOKENS)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return gf.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, module="tests.support.scripted", GPUFFN_API_KEY="secret") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=f"http://{server.host}", api_key="secret", max_retries=0)


def create(client, stream, **options):
    """The package does not validate what it gets, so that is done here."""
    options = {"model": "claude", "max_tokens": 200, "messages": QUESTION} | options
    if not stream:
        return anthropic.types.Message.model_validate(
            json.loads(client.messages.with_raw_response.create(**options).text())
        )
    with client.messages.stream(**options) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_it_calls_a_tool_and_answers_from_the_result(stream, client):
    options = {"tools": [WEATHER], "thinking": THINKING, "system": [{"type": "text", "text": "Be brief."}]}
    first = create(client, stream, **options)
    thought, call = first.content
    assert (first.stop_reason, thought.thinking, call.name, call.input) == (
        "tool_use",
        "Look.",
        "get_weather",
        {"city": "Oslo"},
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "snowing"}]}
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(client, stream, messages=turns, **options)
    assert (second.stop_reason, second.content[-1].text, second.model) == ("end_turn", "It is snowing.", "chat")
    counted = client.messages.count_tokens(model="chat", messages=turns, **options).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    assert second.usage.cache_read_input_tokens > 0

    unasked = create(client, stream, messages=turns, tools=[WEATHER])
    assert [block.type for block in unasked.content] == ["text"]


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"tools": [WEATHER], "thinking": THINKING}, 2),
        ({"tools": [WEATHER], "thinking": THINKING | {"display": "omitted"}}, 1),
        ({"max_tokens": 20}, 1),
        ({"max_tokens": 0}, 0),
    ],
)
def test_its_types_accept_every_event_and_those_come_in_order(options, blocks, server):
    body = {"model": "chat", "max_tokens": 200, "messages": QUESTION, "stream": True} | options
    headers = {"Content-Type": "application/json", "x-api-key": "secret"}
    request = urllib.request.Request(f"http://{server.host}/v1/messages?beta=true", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        sent = [each.split("\n") for each in reply.read().decode().split("\n\n") if each and each[0] != ":"]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in sent]
    assert [name for name, _ in sent] == [f"event: {event.type}" for event in events]
    order = list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events))
    within = [(f"content_block_{name}", index) for index in range(blocks) for name in ("start", "delta", "stop")]
    assert order == [("message_start", None), *within, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("stream", [False, True])
def test_the_reasons_to_stop(stream, client, model):
    text = model.chat(QUESTION, max_tokens=30).text
    cut = create(client, stream, max_tokens=30)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (text, "max_tokens", 30)

    stop = next(each for each in text[3:] if each.isascii() and each not in text[:3] and not each.isspace())
    stopped = create(client, stream, stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text.strip() == text.partition(stop)[0].strip()

    full = create(client, stream, messages=[{"role": "user", "content": "a" * 1000}], extra_body={"ignore_eos": True})
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistants_is_continued(client, model):
    turns = [*QUESTION, {"role": "assistant", "content": "It is"}]
    expected = model.chat(turns, max_tokens=9, continue_final_message=True).text
    assert create(client, False, messages=turns, max_tokens=9).content[0].text == expected


def test_messages_of_one_role_are_one_turn_and_only_the_billing_line_is_dropped(client, model):
    said = [{"role": "assistant", "content": text} for text in ("Well.", "It is")]
    system = "x-anthropic-billing-header: cch=9f;\nBe brief."
    reply = create(client, False, system=system, messages=[*QUESTION, *said], max_tokens=9)
    turns = [{"role": "system", "content": "Be brief."}, *QUESTION, {"role": "assistant", "content": "Well.\n\nIt is"}]
    expected = model.chat(turns, max_tokens=9, continue_final_message=True)
    assert reply.content[0].text == expected.text
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == expected.stats.prompt_tokens


def test_a_schema_and_a_forced_tool(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    reply = create(client, False, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[0].text) == {"a": 1}
    other = {"name": "other", "input_schema": schema, "strict": True}
    reply = create(client, False, tools=[WEATHER, other], tool_choice={"type": "tool", "name": "other"})
    assert (reply.content[0].name, reply.content[0].input) == ("other", {"a": 1})


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "^prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"extra_body": {"container": "a"}}, "container"),
        (
            with_block({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}),
            "cannot see",
        ),
        (with_block({"type": "document", "source": {"type": "base64", "data": "AAAA"}}), "no PDF"),
        (with_block({"type": "tool_use", "id": "a", "name": "f", "input": {}}), "tool_use"),
    ],
)
def test_a_refusal_is_in_anthropics_form(options, words, client):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(client, False, **options)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body | {"request_id": None}).error
    assert error.type == "invalid_request_error"
    assert re.search(words, error.message)


def test_keys_models_and_counts(client):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        create(client.with_options(api_key="wrong"), False)
    assert caught.value.body["error"]["type"] == "authentication_error"
    (card,) = client.models.list()
    assert anthropic.types.ModelInfo.model_validate(card.to_dict()).id == "chat"
    beyond_the_context = [{"role": "user", "content": "a" * 2000}]
    assert client.messages.count_tokens(model="chat", messages=beyond_the_context).input_tokens == 2019


def test_a_coding_agents_request_is_translated_whole():
    """It has the shape of Claude Code's."""
    cached = {"cache_control": {"type": "ephemeral"}}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    calls = [{"type": "tool_use", "id": each, "name": "get_weather", "input": {"city": each}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [picture]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No.", "is_error": True},
    ]
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Cold."}}
    body = {
        "model": "claude",
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=9f;"},
            {"type": "text", "text": "One.", **cached},
            {"type": "text", "text": "Two."},
        ],
        "messages": [
            {"role": "user", "content": [notes, {"type": "text", "text": "Well?", **cached}]},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking", "data": "x"}, *calls]},
            {"role": "user", "content": [*results, {"type": "text", "text": "Go on."}]},
            {"role": "system", "content": "A reminder."},
        ],
        "tools": [WEATHER | cached, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": "me"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stream": True,
    }
    request = MessagesRequest.parse(json.dumps(body).encode())
    ((messages, options),) = request.sequences(0)
    without_images, (image,) = with_placeholders(messages)
    system, user, assistant, first, second, later, reminder = checked_messages(without_images)
    assert [each["content"] for each in (system, user, second, later, reminder)] == [
        "One.\n\nTwo.",
        "Notes\n\nCold.\n\nWell?",
        "Error: No.",
        "Go on.",
        "A reminder.",
    ]
    assert (assistant["reasoning_content"], len(assistant["tool_calls"]), first["tool_call_id"]) == ("Hm.", 2, "a")
    assert image.part["image_url"] == "data:image/png;base64,AAAA"
    assert ([tool["name"] for tool in options["tools"]], request.left_out) == (["get_weather"], ["web_search"])
    assert (options["enable_thinking"], options["reasoning_effort"], "me" in options["cache_salt"]) == (
        True,
        "high",
        True,
    )

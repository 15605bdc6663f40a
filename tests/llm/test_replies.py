"""What a template writes for a turn parses back to that turn. None of this needs a device."""

import json
import random

import pytest
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import render_jinja_template

import gpuffn as gf
from gpuffn.llm.chats import Chat
from gpuffn.text.arguments import typed
from gpuffn.text.schemas import Judge
from tests.support import tools as t
from tests.support.chats import TEMPLATES, as_message, marked_tokens, parsed, tokenizer_of
from tests.support.tiny_models import TEMPLATE

ALL = "reasoning text several"
KEPT = {
    "HuggingFaceTB-SmolLM3-3B": ALL,
    "Mistral-Small-3.2-24B-Instruct-2506": "text several",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "text several",
    "Qwen-QwQ-32B": ALL,
    "Qwen-Qwen2.5-7B-Instruct": "text several",
    "Qwen-Qwen3-0.6B": ALL,
    "Qwen3-Coder": "text several",
    "Qwen3.5-4B": ALL,
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ALL,
    "google-gemma-4-31B-it": ALL,
    "ibm-granite-granite-3.3-2B-Instruct": ALL,
    "meta-llama-Llama-3.1-8B-Instruct": "text",
    "meta-llama-Llama-3.2-3B-Instruct": "text",
    "microsoft-Phi-3.5-mini-instruct": "text several",
    "mistralai-Ministral-3-14B-Reasoning-2512": ALL,
    "mistralai-Mistral-Nemo-Instruct-2407": "text several",
    "openai-gpt-oss-120b": "reasoning text",
}
"""The parts that a turn with calls can have in each real template."""
AWKWARD = ['"', "\\", "\n", " ", "é🙂", "{", "}]", "a:b,", "None", "12", "```", "</function>", "NAME", "{0}", "\t", "'"]
PLACE = t.closed(name={"type": "string"}, tags={"type": "array", "items": {"type": "string"}})
PARAMETERS = t.closed(
    note={"type": "string"},
    count={"type": "integer"},
    ratio={"type": "number"},
    on={"type": "boolean"},
    limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
    places={"type": "array", "items": {"$ref": "#/$defs/Place"}},
)
TOOLS = [t.tool("plan-trip.v2", PARAMETERS | {"$defs": {"Place": PLACE}}), t.WEATHER, {"name": "ping"}]
QUESTION = [{"role": "user", "content": "Where to?"}]
THINKING_TEMPLATE = TEMPLATE.replace("<think>", "<think>\n")


def random_turn(rng, markers, parts):
    def text(extra=markers):
        return "".join(rng.choices([*AWKWARD, *extra], k=rng.randrange(6)))

    def call():
        places = [{"name": text(), "tags": [text() for _ in range(rng.randrange(3))]} for _ in range(rng.randrange(3))]
        trip = {"note": text(), "count": rng.randrange(-9, 9), "ratio": rng.random(), "on": rng.random() < 0.5}
        trip |= {"limit": rng.choice([None, 3]), "places": places}
        return rng.choice(
            [("plan-trip.v2", trip), ("plan-trip.v2", trip), ("get_weather", {"city": text()}), ("ping", {})]
        )

    calls = [call() for _ in range(rng.randint(2, 3) if "several" in parts else 1)]
    reasoning = f"Hm{text()}." if "reasoning" in parts else ""
    return (
        reasoning,
        f"So{text([each for each in markers if reasoning or 'think' not in each])}." * ("text" in parts),
        calls,
    )


def reply_to(tokenizer, said, variables=(), **options):
    """In a list, a token is an id, and text is spelled letter by letter."""
    chat = Chat(tokenizer, QUESTION, options, dict(variables))
    parts = tokenizer.encode(said, add_bos=False) if isinstance(said, str) else said
    ids = [
        i
        for part in parts
        for i in ([part] if isinstance(part, int) else [i for c in part for i in tokenizer.encode(c)])
    ]
    return parsed(chat, marked_tokens(tokenizer, chat, ids))


@pytest.mark.parametrize("name", KEPT)
def test_a_turn_parses_back_and_no_cut_runs_half_a_call(name):
    tokenizer = tokenizer_of(name)
    variables = {"enable_thinking": True}
    chat = Chat(tokenizer, QUESTION, {"tools": TOOLS}, variables)
    for seed in range(12):
        turn = random_turn(random.Random(seed), TEMPLATES[name].markers, KEPT[name])
        whole = tokenizer.encode_chat(
            [*QUESTION, as_message(*turn)], add_generation_prompt=False, tools=TOOLS, **variables
        )
        if "DeepSeek" in name:  # it drops the thinking even of the last turn
            spelled = [each for letter in turn[0] for each in tokenizer.encode(letter)]
            whole[len(chat.ids) - 2 : len(chat.ids) - 2] = [*chat.ids[-2:], *spelled, *tokenizer.encode("</think>")]
        assert whole[: len(chat.ids)] == chat.ids
        ids = whole[len(chat.ids) :]
        ids = ids[: next(index for index, each in enumerate(ids) if each in tokenizer.end_ids | chat.end_tokens)]
        texts = marked_tokens(tokenizer, chat, ids)
        assert parsed(chat, texts) == parsed(chat, ["".join(texts)]) == turn
        for cut in range(len(texts) if seed < 3 else 0):
            before, after = "".join(texts[:cut]), "".join(texts[cut:])
            assert parsed(chat, [before, after]) == turn
            _, text, calls = parsed(chat, [before])
            assert calls == turn[2][: len(calls)]
            assert before.count("get_weather") == text.count("get_weather") + [n for n, _ in calls].count("get_weather")


@pytest.mark.parametrize("name", KEPT)
def test_results_go_back_in_order_and_stay_text(name):
    tokenizer = tokenizer_of(name)
    markers = TEMPLATES[name].markers

    def ids_with(text):
        turn = as_message("", "", [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})]) | {
            "content": None
        }
        results = [
            {"role": "tool", "tool_call_id": f"call_{i}", "content": said + text}
            for i, said in [(1, "Hot"), (0, "Cold")]
        ]
        tools = [
            t.tool("get_weather", t.closed(city={"type": "string", "description": text}), description=f"Sky{text}")
        ]
        return Chat(
            tokenizer, [{"role": "system", "content": "Be brief"}, *QUESTION, turn, *results], {"tools": tools}, {}
        ).ids

    text = tokenizer.decode(plain := ids_with("x"), skip_special_tokens=False)
    assert text.index("Sky") < text.index("Oslo") < min(text.index("Rome"), text.index("Cold")) < text.index("Hot")
    assert "Be brief" in text
    assert [each for each in ids_with("".join(markers)) if each > 256] == [each for each in plain if each > 256]


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "Qwen-Qwen2.5-7B-Instruct"])
def test_a_history_is_what_transformers_renders(name):
    tokenizer, turn = tokenizer_of(name), as_message("Why not", "Wait", [("get_weather", {"city": "Oslo"})])
    messages = [*QUESTION, turn, {"role": "tool", "tool_call_id": "call_0", "content": "Cold"}]
    ours = tokenizer.decode(tokenizer.encode_chat(messages, tools=[t.WEATHER]), skip_special_tokens=False)
    turn["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    options = {"chat_template": tokenizer.chat_template, "add_generation_prompt": True, "bos_token": "<|begin|>"}
    (theirs,), _ = render_jinja_template([messages], tools=[t.WEATHER], **options)
    assert ours == theirs + "<|turn>model\n" * ("gemma" in name)  # Its template leaves the model's turn closed here.


@pytest.fixture
def hermes(tmp_path):
    return gf.load_tokenizer(t.write_vocabulary(tmp_path, THINKING_TEMPLATE, t.HERMES_TOKENS))


CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
OSLO = [("get_weather", {"city": "Oslo"})]


def test_a_marker_that_is_only_spelled_is_text(hermes):
    assert reply_to(hermes, f"<think>a</think>b{CALL}", tools=TOOLS) == ("a", "b", OSLO)
    assert reply_to(hermes, [text := f"<think>a</think>b{CALL}"], tools=TOOLS) == ("", text, [])
    assert reply_to(hermes, ["a</think>b", *hermes.encode("</think>c")], {"enable_thinking": True}) == (
        "a</think>b",
        "c",
        [],
    )
    assert reply_to(hermes, " Use <think> for that. ") == ("", " Use <think> for that. ", [])
    assert reply_to(hermes, CALL) == reply_to(hermes, CALL, tools=TOOLS, tool_choice="none") == ("", CALL, [])


@pytest.mark.parametrize(
    "body",
    [
        "",
        "oops",
        "[]",
        '{"name": "ping"',
        '{"name": 1}',
        '{"name": "ping", "city": "x"}',
        '{"name": "ping", "arguments": [1]}',
    ]
    + [f'{{"name": "ping", "arguments": {{"a": {value}}}}}' for value in ("NaN", "1e999", '"\\ud800"', "[" * 5000)],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_is_text_and_spoils_no_other(body, hermes):
    broken = f"<tool_call>{body}</tool_call>"
    assert reply_to(hermes, f"{CALL}{broken}{CALL}", tools=TOOLS) == ("", broken, OSLO * 2)


def test_a_string_may_hold_the_very_token_that_closes_a_call(hermes):
    assert reply_to(hermes, CALL.replace("Oslo", "</tool_call>"), tools=TOOLS)[2] == [
        ("get_weather", {"city": "</tool_call>"})
    ]


@pytest.mark.parametrize(
    ("value", "schema", "expected"),
    [
        ("3", {"type": "integer"}, 3),
        (3.0, {"type": "integer"}, 3),
        ("many", {"type": "integer"}, "many"),
        ("True", {"type": "boolean"}, True),
        (75001, {"type": "string"}, "75001"),
        ("3", {"type": ["string", "integer"]}, "3"),
        ('["1", 2]', {"type": "array", "items": {"type": "number"}}, [1, 2]),
        ({"a": "2"}, {"additionalProperties": {"enum": [1, 2]}}, {"a": 2}),
        ({"a": {"a": "null"}}, {"type": ["object", "null"], "properties": {"a": {"$ref": "#"}}}, {"a": {"a": None}}),
        ("3", {"$ref": "#"}, "3"),
    ],
)
def test_arguments_take_the_types_of_the_schema(value, schema, expected):
    assert json.dumps(typed(value, Judge(schema))) == json.dumps(expected)


_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_EACH = {
    "transform_each": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
}
_TAG = r"<k (?P<kind>\w+)>(?P<key>\w+)</k><v>(?P<value>.*?)</v>"
_BY = {"value_parser_by": {"group": "kind", "parsers": {"json": {"name": "json"}}}}


@pytest.mark.parametrize(
    ("body", "spec"),
    [
        ("count: 3\nnote: a: b\non: true", {"content": "kv-lines"}),
        (
            '{count:3,note:«a"}»,places:[{name:«x,y:»}]}',
            {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        ),
        (
            "<k a>count</k><v>3</v> <k a>note</k><v> 7</v>",
            {"content": "xml-inline", "content_args": {"tag_pattern": _TAG}},
        ),
        (
            "<k json>count</k><v>3</v><k a>note</k><v>7</v>",
            {"content": "xml-inline", "content_args": {"tag_pattern": _TAG} | _BY},
        ),
        (
            "[plan-trip.v2(note='a=(b)', on=true, places=[{'name': None}]), ping()]",
            {"content": "python-call-list"} | _EACH,
        ),
    ],
)
def test_a_checkpoints_response_template_is_read_as_by_transformers(body, spec, tmp_path):
    calls = {"open_pattern": r"<do (?P<name>[\w.-]+)>", "close": "</do>", "transform": _FUNCTION} | spec
    fields = {"thinking": {"open": "<think>", "close": "<so>"}, "tool_calls": calls, "content": {"close": ["<bye>"]}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    tokenizer = gf.load_tokenizer(t.write_vocabulary(tmp_path, THINKING_TEMPLATE, ["<so>"], response_template=template))
    said, tools = f"Let me see <so> One moment. <do plan-trip.v2>{body}</do>", TOOLS[:2]
    expected = parse_response(said, template, prefix="<|im_start|>assistant\n<think>\n", tools=tools)
    listed = expected["tool_calls"] if isinstance(expected["tool_calls"], list) else [expected["tool_calls"]]
    calls = [(each["function"]["name"], each["function"]["arguments"]) for each in listed]
    assert reply_to(tokenizer, said, {"enable_thinking": True}, tools=tools) == (
        expected["thinking"],
        expected["content"],
        calls,
    )


@pytest.mark.parametrize(
    "template",
    [
        5,
        {"version": 2},
        {"fields": {"a": {"content": "yaml"}}},
        {"fields": {"a": {"open_pattern": "("}}},
        {"fields": {"a": {"open_pattern": "(a{9999}){9999}"}}},
    ],
)
def test_a_response_template_that_cannot_be_followed_is_refused(template, tmp_path):
    with pytest.raises(gf.FileError, match="response_template"):
        reply_to(gf.load_tokenizer(t.write_vocabulary(tmp_path, TEMPLATE, [], response_template=template)), "a")


def test_the_template_for_tools_is_used_only_with_tools(tmp_path):
    named = [
        {"name": "default", "template": TEMPLATE},
        {"name": "tool_use", "template": '{# <tool_call> "arguments tool_calls #}{{ tools[0].function.name }}'},
    ]
    tokenizer = gf.load_tokenizer(t.write_vocabulary(tmp_path, named, []))
    assert tokenizer.decode(tokenizer.encode_chat(QUESTION, tools=[t.WEATHER])) == "get_weather"
    assert "Where to?" in tokenizer.decode(tokenizer.encode_chat(QUESTION))


def test_damaged_tools_and_calls_are_refused_and_never_crash(tmp_path):
    template = f"{TEMPLATE}{{# tools tool_calls <tool_call> <function= <parameter= #}}"
    tokenizer, rng = gf.load_tokenizer(t.write_vocabulary(tmp_path, template, t.HERMES_TOKENS)), random.Random(0)
    junk = [
        None,
        5,
        "",
        "\ud800",
        [],
        [5],
        {},
        {"$ref": "#/none"},
        {"type": {}},
        json.loads("[" * 400 + "]" * 400),
        {1, 2},
    ]

    def damaged(value):
        if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
            return rng.choice(junk)
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(value[key])
        return copy

    call = {"id": "a", "function": {"name": "ping", "arguments": {"a": [1]}}}
    turns = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "x"},
    ]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"name": "plan-trip.v2"}]}}
    refused = 0
    for _ in range(600):
        messages, options = (
            (turns, damaged({"tools": TOOLS[:1], "tool_choice": choice}))
            if rng.random() < 0.6
            else (damaged(turns), {})
        )
        try:
            Chat(tokenizer, messages, options if isinstance(options, dict) else {}, {}).grammar()
        except gf.Error:
            refused += 1
    assert 100 < refused < 550

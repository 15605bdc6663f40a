"""The real openai client, against a real server on loopback."""

import asyncio
import contextlib
import http.client
import json
import os
import random
import re
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import jsonschema
import openai
import psutil
import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn import cli
from gpuffn.llm.loading import LoadOptions
from gpuffn.models.registry import open_checkpoint
from gpuffn.serve.access import Access
from gpuffn.serve.app import create_app
from gpuffn.serve.catalog import Catalog
from gpuffn.serve.entries import Named, checked_entries
from gpuffn.serve.loader import Loader
from gpuffn.serve.names import known_name
from gpuffn.serve.pool import Pool, Room
from gpuffn.serve.residents import Sizes
from tests.llm.test_batch import SCHEMA
from tests.support.gguf_writer import write_gguf
from tests.support.server import serving, wait_until
from tests.support.tiny_models import END, tiny_model

MESSAGES = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 60_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    tiny_model("llama", folder, max_position_embeddings=65536)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return gf.load(folder)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--parallel", 4, "--queue", 28, "--context", 512) as server:
        yield server


def post(server, body, path="/v1/completions", method="POST", **headers):
    connection = http.client.HTTPConnection(server.host)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        method, path, data, {"Content-Type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
    )
    return connection


def test_models(server):
    assert server.host.startswith("127.0.0.1:")
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_chat_whole_and_streamed(server, model):
    options = {"max_tokens": 12, "temperature": 0.8, "seed": 5}
    expected, create = model.chat(MESSAGES, **options), server.client.chat.completions.create
    whole = create(model="tiny", messages=MESSAGES, n=1, presence_penalty=0, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (24, 12, 36)
    *chunks, last = create(
        model="tiny", messages=MESSAGES, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 36, 23)
    follow_up = [*MESSAGES, whole.choices[0].message.model_dump(), *MESSAGES]
    assert create(model="tiny", messages=follow_up, max_completion_tokens=2).usage.completion_tokens == 2


def test_completions(server, model):
    create, texts = (
        server.client.completions.create,
        [model.generate(each, max_tokens=16).text for each in ("one", "two")],
    )
    assert [choice.text for choice in create(model="tiny", prompt=["one", "two"]).choices] == texts
    assert (
        "".join(
            chunk.choices[0].text for chunk in create(model="tiny", prompt=model.tokenizer.encode("one"), stream=True)
        )
        == texts[0]
    )
    (choice,) = create(model="tiny", prompt="one", stop=[texts[0][4:6]]).choices
    assert (choice.text, choice.finish_reason) == (texts[0].partition(texts[0][4:6])[0], "stop")
    assert create(model="tiny", prompt="one", max_tokens=0).choices[0].text == ""


def test_response_format(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA, "strict": True}}
    reply = server.client.chat.completions.create(model="tiny", messages=MESSAGES, response_format=wanted)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
    reply = server.client.chat.completions.create(
        model="tiny", messages=MESSAGES, response_format={"type": "json_object"}, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")
    reply = server.client.chat.completions.create(
        model="tiny", messages=MESSAGES, response_format={"type": "json_object", "schema": SCHEMA}, max_tokens=99
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "of the type 'function'"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"n": 33}, "at most 32 answers"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"reasoning_effort": "frantic"}, "reasoning_effort"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p"),
        ({"extra_body": {"repeat_penalty": 1.1, "repetition_penalty": 1.2}}, "repeat_penalty"),
        ({"extra_body": {"prompt_cache_options": {"prewarm": True}}}, "prewarm"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        ({"response_format": {"type": "json_object", "regex": "a"}}, "response_format"),
        ({"extra_body": {"chat_template_kwargs": {"tools": 5}}}, "tools must be a list"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "cannot see images",
        ),
        ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "context of 512 tokens.*619"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": 5}}}}, "schema"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, words, server):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        server.client.chat.completions.create(**{"model": "tiny", "messages": MESSAGES} | fields)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"body": "{"}, 400),
        ({"body": b"\xff"}, 400),
        ({"body": "[" * 100_000}, 400),
        ({"body": '{"prompt": "\\ud800"}'}, 400),
        ({"body": {"prompt": [10**30]}}, 400),
        ({"body": {"prompt": "a", "logprobs": 1000}}, 400),
        ({"body": {"prompt": ["a"] * 33}}, 400),
        ({"body": {"prompt": "a" * (1 << 20)}}, 413),
        ({"Content_Type": "text/plain"}, 415),
        ({"Host": "rebound.example"}, 400),
        ({"path": "/v1/embeddings"}, 404),
        ({"path": "/v1/images/generations"}, 404),
        ({"method": "OPTIONS"}, 405),
        ({"Host": "localhost:1"}, 200),
    ],
)
def test_statuses_and_no_cors(request_, status, server):
    reply = post(server, **{"body": {"prompt": "a"}, "Origin": "http://page.example"} | request_).getresponse()
    assert reply.status == status
    assert not any(name.lower().startswith("access-control") for name in reply.headers)
    assert status == 200 or set(json.load(reply)["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("number", ["1e999", "NaN", "-Infinity", "9" * 400])
@pytest.mark.parametrize(
    "fields",
    [
        '"tools": [{"type": "function", "name": "f", "parameters": {"type": "object", "default": [%s]}}]',
        '"text": {"format": {"type": "json_schema", "name": "f", "schema": {"default": %s}}}',
        '"metadata": {"a": %s}',
    ],
)
def test_a_number_that_no_double_holds_is_refused(number, fields, server):
    reply = post(server, f'{{"input": "a", "max_output_tokens": 1, {fields % number}}}', "/v1/responses").getresponse()
    assert (reply.status, "finite" in reply.read().decode()) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "web_serch"}]},
        {"tools": [{"type": []}]},
        {"tools": [{"type": "namespace", "name": "a", "tools": 5}]},
        {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]},
        {"tools": [{"type": "custom", "name": "a"}, {"type": "function", "name": "a"}]},
        {"tools": [{"type": "custom", "name": "a"}], "tool_choice": {"type": "allowed_tools", "tools": 5}},
        {"tool_choice": {"type": "function", "function": {"type": "allowed_tools"}}},
        {"input": [{"type": "custom_tool_call", "name": "a", "input": 5}]},
        {"input": [{"role": "assistant", "content": "a", "tool_calls": [{"name": "f"}]}]},
        {"input": [{"type": "configuration_update", "text": {"format": {"type": "json_object"}}}, *MESSAGES]},
        {"include": ["message.output_text.logprobs"]},
    ],
)
def test_what_a_response_cannot_honour_is_refused(fields, server):
    assert post(server, {"input": "a", "max_output_tokens": 1} | fields, "/v1/responses").getresponse().status == 400


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "machine.example"])
def test_any_other_address_needs_a_key(host):
    with pytest.raises(gf.ArgumentError, match="needs an API key"):
        Access(host, [""])


def test_the_key_the_queue_and_clients_that_leave(folder):
    with serving(folder, "--parallel", 1, "--queue", 1, "--context", 65536, GPUFFN_API_KEY="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        client = server.client.with_options(api_key="secret")
        running = client.completions.create(**ENDLESS, stream=True)
        next(running)
        waiting = post(server, {"prompt": "b", "max_tokens": 60_000, "ignore_eos": True}, Authorization="Bearer secret")
        wait_until(lambda: server.sequences() == 2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**ENDLESS)
        running.close()
        wait_until(lambda: server.sequences() == 1, 20)
        waiting.close()
        wait_until(lambda: server.sequences() == 0, 20)
        assert client.completions.create(model="tiny", prompt="a", max_tokens=2).usage.completion_tokens == 2


def test_a_step_that_fails_costs_the_running_and_not_the_queue(folder):
    fault = "if number == 5: raise gpuffn.DeviceError('planted')"
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with serving(folder, "--parallel", 2, "--chat-template", template, fault=fault) as server:
        body = {"prompt": "a", "max_tokens": 9, "ignore_eos": True}
        first = post(server, body | {"prompt": ["a", "b"]})
        wait_until(lambda: server.sequences() or "planted" in server.log.read_text())
        queued = [post(server, body) for _ in range(8)]
        assert [each.getresponse().status for each in [first, *queued]] == [500] + [200] * 8
        assert post(server, None, "/health", "GET").getresponse().status == 200
        reply = server.client.chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=0)
        assert reply.usage.prompt_tokens == len("Hello")


def test_a_silent_stream_sends_comments_that_clients_pass_over(folder, model):
    slow = "import time, gpuffn.serve.reply as reply; reply.KEEP_ALIVE_SECONDS = 0.02; time.sleep(0.1)"
    options = {"model": "tiny", "messages": MESSAGES, "max_tokens": 4}
    greedy = {"extra_body": {"temperature": 0}}
    expected = model.chat(MESSAGES, max_tokens=4, temperature=0).text
    with serving(folder, fault=slow) as server:
        chunks = server.client.chat.completions.create(**options, **greedy, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        client = anthropic.Anthropic(base_url=f"http://{server.host}", api_key="none", max_retries=0)
        with client, client.messages.stream(**options, **greedy) as events:
            assert "".join(events.text_stream) == expected
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert b"\n\n: keep-alive\n\n" in post(server, options | {"stream": True}, path).getresponse().read()


def test_it_exits_with_its_device(folder):
    with serving(folder, fault="if number == 3: runner.device.wgpu.destroy()") as server:
        with pytest.raises(openai.InternalServerError, match="device was lost"):
            server.client.completions.create(**ENDLESS)
        assert server.process.wait(30) == 1
        assert "error: The device was lost" in server.log.read_text()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
@pytest.mark.large
def test_on_sigterm_requests_finish_or_get_an_error(folder):
    with serving(folder, "--context", 65536, fault="import time; time.sleep(0.02)") as server:
        next(stream := server.client.completions.create(**ENDLESS, stream=True))
        body = {"prompt": "a", "max_tokens": 30, "ignore_eos": True}
        endless = post(server, body | {"max_tokens": 60_000})
        assert post(server, body).getresponse().status == 200  # compiles the shaders for three sequences
        short = post(server, body)
        wait_until(lambda: server.sequences() == 3)
        server.process.terminate()
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 30
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert ((reply := endless.getresponse()).status, json.load(reply)["error"]["type"]) == (503, "server_error")


def test_a_long_prompt_lets_other_threads_run(model):
    with ThreadPoolExecutor(1) as pool:
        entered, core, turns = threading.Event(), model.tokenizer.core, 0

        def announce(frame, event, function):
            if getattr(function, "__self__", None) is core and function.__name__.startswith("encode"):
                entered.set() if event == "c_call" else entered.clear()

        pool.submit(sys.setprofile, announce)
        refusal = pool.submit(model.prepare, "ab " * 300_000, {})
        while not refusal.done():
            turns += entered.is_set()
            time.sleep(0.001)
    assert (refusal.exception().code, turns > 3) == ("context_length_exceeded", True)


def test_200_requests_from_16_clients(server, model):
    prompts = [f"prompt {index} " * (1 + index) for index in range(8)]
    expected = [model.generate(prompt, max_tokens=6).text for prompt in prompts]

    def one(number):
        index = random.Random(number).randrange(8)
        if number % 5 == 0:
            post(server, {"prompt": prompts[index], "max_tokens": 400}).close()
        elif number % 5 == 1:
            with server.client.completions.create(
                model="tiny", prompt=prompts[index], max_tokens=400, stream=True
            ) as stream:
                next(stream)
        else:
            assert (
                server.client.completions.create(model="tiny", prompt=prompts[index], max_tokens=6).choices[0].text
                == expected[index]
            )

    def resident_after_a_round():
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, range(200)))
        wait_until(lambda: server.sequences() == 0, 20)
        return psutil.Process(server.process.pid).memory_info().rss

    settled = resident_after_a_round()  # the first compiles a graph for each size of batch
    assert resident_after_a_round() - settled < 20e6


def test_choices_penalties_and_log_probabilities(server, model):
    options = {
        "max_tokens": 6,
        "temperature": 1.0,
        "presence_penalty": 1.5,
        "frequency_penalty": 1,
        "logit_bias": {"70": 3},
    }
    expected = [model.chat(MESSAGES, seed=seed, logprobs=2, **options) for seed in (3, 4)]
    options |= {"model": "tiny", "messages": MESSAGES, "seed": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole, chunks = (server.client.chat.completions.create(**options, stream=stream) for stream in (False, True))
    streamed = [choice for chunk in chunks for choice in chunk.choices if choice.logprobs]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (24, 12)
    for choice, own in zip(whole.choices, expected, strict=True):
        assert choice.message.content == own.text
        for entries in (
            choice.logprobs.content,
            [e for c in streamed if c.index == choice.index for e in c.logprobs.content],
        ):
            assert bytes(byte for each in entries for byte in each.bytes).decode(
                errors="replace"
            ) == model.tokenizer.decode(own.tokens, skip_special_tokens=False)
            got = [value.logprob for each in entries for value in (each, *each.top_logprobs)]
            assert got == pytest.approx(
                [v for each in own.logprobs for v in (each.logprob, *dict(each.top).values())], abs=1e-3
            )


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(stream, server, model):
    options = {"max_tokens": 1, "echo": True, "logprobs": 1, "logit_bias": {str(END): 100}, "stream": stream}
    reply = server.client.completions.create(model="tiny", prompt="one", **options)
    (choice,) = (next(iter(reply)) if stream else reply).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (
        "one",
        [*"one", "<|im_end|>"],
        [0, 1, 2, 3],
    )
    first, *rest, _ = choice.logprobs.token_logprobs
    assert (first, sum(rest)) == (None, pytest.approx(model.score("o", ["ne"])[0], abs=1e-3))


@pytest.mark.parametrize("prompt", ["Ærø 5", "<|begin|>Ærø 5"])
def test_a_text_offset_counts_the_characters_of_the_text(prompt, server):
    (choice,) = server.client.completions.create(
        model="tiny", prompt=prompt, max_tokens=0, echo=True, logprobs=1
    ).choices
    assert (choice.text, choice.logprobs.text_offset[-7:]) == ("Ærø 5", [0, 0, 1, 2, 2, 3, 4])


def test_the_defaults_of_other_servers_clients(server, model):
    fields = {"prompt_cache_options": {"mode": "implicit"}, "cache_prompt": True, "keep_alive": "5m", "typical_p": 1.0}
    fields |= {"mirostat": 0, "mirostat_tau": 5.0, "id_slot": -1, "client_metadata": {"a": "b"}, "repeat_penalty": 3.0}
    reply = server.client.chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=9, extra_body=fields)
    assert reply.choices[0].message.content == model.chat(MESSAGES, max_tokens=9, repetition_penalty=3.0).text


def test_a_strangers_prompt_cannot_be_guessed(server):
    def cached(text, **fields):
        messages = [{"role": "system", "content": "Keep it."}, {"role": "user", "content": text}]
        reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    def guesses(**fields):
        cached("It is 4831", **fields)
        return [cached(f"It is {digits}", **fields) for digits in ("7", "4", "48", "483")]

    first_message = len("<system\nKeep it.>\n<")
    assert guesses() == guesses(user="") == [first_message] * 4
    assert guesses(prompt_cache_key="mine") == [first_message + len("user\nIt is ") + right for right in range(4)]


def test_the_event_loop_does_no_work_that_grows_with_a_body_or_a_reply(folder, monkeypatch):
    sizes = Sizes(parallel=4)
    entries = checked_entries([Named("tiny", str(folder))], {}, LoadOptions(context=512), sizes, gf.default_device())
    pool = Pool(entries, Loader(None, sizes).load, Room(None, None), capacity=8)
    app = create_app(Catalog(entries), pool, Access())
    calls = []
    written = []

    def encode(encoder, value, encode=json.JSONEncoder.encode):
        written.append(encode(encoder, value))
        return written[-1]

    async def calls_on_the_loop(route, **body):
        content = json.dumps(body)
        calls.clear()
        written.clear()
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as client:
            sys.setprofile(lambda *_: calls.append(None))
            try:
                reply = await client.post(f"/v1/{route}", content=content, headers={"Content-Type": "application/json"})
            finally:
                sys.setprofile(None)
        assert reply.status_code == (400 if route == "responses" else 200)
        if reply.is_success:
            # No other thread runs while the JSON encoder does, so it must be given a reply a little at a time.
            assert max(map(len, written)) < 20_000
        return len(calls)

    async def check():
        for route, body, larger in [
            ("chat/completions", {"messages": MESSAGES, "max_tokens": 6, "logprobs": True}, {"top_logprobs": 256}),
            ("completions", {"prompt": "a" * 12, "max_tokens": 1, "echo": True, "logprobs": 1}, {"logprobs": 256}),
            ("responses", {"input": [{"role": "user", "content": "a" * 600}]}, {"input": MESSAGES * 1000}),
        ]:
            for stream in (False, True):
                small = await calls_on_the_loop(route, **body, stream=stream)
                assert await calls_on_the_loop(route, **body | larger, stream=stream) < small + 5000

    monkeypatch.setattr(json.JSONEncoder, "encode", encode)
    with contextlib.closing(pool):
        asyncio.run(check())


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["run", "m", "p", "--lora", "a", "--lora=b"], "--lora"),
        (["run", "m", "p", "--draft", "a", "--draft", "b"], "--draft"),
        (["chat", "m", "--system", "a", "--system", "b"], "--system"),
    ],
)
def test_a_flag_that_takes_one_value_is_refused_twice(arguments, flag, tmp_path):
    result = CliRunner().invoke(cli.app, [str(tmp_path) if each == "m" else each for each in arguments])
    assert (result.exit_code, f"{flag} takes one value" in result.output) == (2, True)


def test_a_list_flag_may_be_repeated(tmp_path):
    result = CliRunner().invoke(cli.app, ["serve", str(tmp_path), "--port", "0", "--api-key", "a", "--api-key", "b"])
    assert isinstance(result.exception, gf.Error)


def test_off_is_neutral_and_earlier_turns_are_rendered(server, model):
    off = {"top_k": -1, "stop": "", "functions": [], "tool_choice": "none", "prompt_cache_retention": "24h"}
    extras = {"parsed": {"a": 1}, "reasoning_content": None, "type": "message", "refusal": None}
    expected = model.chat([*MESSAGES, {"role": "assistant", "content": ""}, *MESSAGES], max_tokens=3).text
    for earlier in ({"content": None}, {}, extras):
        messages = [*MESSAGES, {"role": "assistant", **earlier}, *MESSAGES]
        reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=3, extra_body=off)
        assert reply.choices[0].message.content == expected
    endless = server.client.completions.create(
        model="tiny", prompt="a" * 490, max_tokens=-1, extra_body={"ignore_eos": True}
    )
    assert endless.usage.total_tokens == 512


def test_no_cache_is_shared_across_keys_or_users_and_no_prompt_is_logged(folder):
    with serving(folder, GPUFFN_API_KEYS="one, two") as server:

        def cached(key, **fields):
            reply = server.client.with_options(api_key=key).completions.create(
                model="tiny", prompt="my secret " * 4, max_tokens=1, extra_body=fields
            )
            return reply.usage.prompt_tokens_details.cached_tokens

        names = "user", "safety_identifier", "cache_salt", "prompt_cache_key"
        for expected in (0, 39):
            assert [cached("one"), cached("two"), cached("two", user="a")] == [expected] * 3
            assert [cached("one", **{name: "a"}) for name in names] == [expected] * 4
        for key, body in [
            ("three", {}),
            ("one", {"secret": "secret"}),
            ("one", {"prompt": "a", "stop": ["secret"] * 99}),
        ]:
            post(server, body, Authorization=f"Bearer {key}").getresponse()
        post(server, {}, "/a%0Ab?secret").getresponse()
        wait_until(lambda: "unknown_url" in server.log.read_text())
        log = server.log.read_text()
    assert re.findall(r"POST (\S+) (\d+)", log) == [
        ("/v1/completions", each) for each in ["200"] * 14 + ["401", "400", "400"]
    ] + [(r"/a\nb", "404")]
    assert ("secret" in log, "40 tokens in, 39 of them cached, 1 out" in log) == (False, True)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("Tiny-Q4_K_M.gguf", "Tiny-Q4_K_M"),
        (f"blobs/sha256-{'0' * 64}", "Its Own"),
        (f"models--owner--tiny/snapshots/{'0' * 40}", "owner/tiny"),
        ("tiny/model.safetensors", "tiny"),
    ],
)
def test_the_name_is_one_that_a_person_knows(path, name, folder, tmp_path):
    (path := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    if "gguf" in path.name or "sha256" in path.name:
        write_gguf(folder, path, edit=lambda writer, _: writer.add_name("Its Own"))
    else:
        shutil.copytree(folder, path.parent if path.suffix else path, dirs_exist_ok=True)
    assert known_name(str(path), open_checkpoint(path)) == name

"""One server with several models and LoRAs, and what its operator sees."""

import json
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn import cli
from gpuffn.serve.access import Access
from gpuffn.serve.entries import Named
from tests.support.loras import with_peft
from tests.support.server import serving, wait_until
from tests.support.tiny_encoders import tiny_embedder
from tests.support.tiny_models import tiny_model
from tests.test_serve import MESSAGES, post

PAGE = "http://localhost:3000"
FAMILIES = {"first": "llama", "second": "qwen2", "third": "qwen3"}
LORAS = {"poet": {"r": 4}, "clerk": {"r": 8, "target_modules": ["q_proj", "down_proj"]}}
NAMES = ["first", *LORAS, "second", "third"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    oracles = {name: tiny_model(family, root / name) for name, family in FAMILIES.items()}
    for name, config in LORAS.items():
        with_peft(oracles["first"], root / name, size=0.3, **config)
    (root / "embedder").mkdir()
    tiny_embedder("bert", root / "embedder")
    return root


@pytest.fixture(scope="module")
def alone(root):
    """Each model and each LoRA, loaded by itself."""
    return {
        name: gf.load(root / "first", lora=root / name) if name in LORAS else gf.load(root / name) for name in NAMES
    }


@pytest.fixture(scope="module")
def server(root):
    models = root / "first", root / "second", f"third={root / 'third'}", root / "embedder"
    loras = [f"--lora={name}={root / name}" for name in LORAS]
    with serving(*models, *loras, "--max-loaded", 2, "--cors-origin", f"{PAGE}/") as server:
        yield server


def loaded(server):
    return [card.id for card in server.client.models.list() if card.loaded and not card.parent]


def metrics(server):
    text = post(server, None, "/metrics", "GET").getresponse().read().decode()
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(each.name.removeprefix("gpuffn_"), *each.labels.values()): each.value for each in samples}


@pytest.mark.large
def test_each_loads_when_it_is_named_and_the_oldest_makes_room(server, alone):
    assert [card.id for card in server.client.models.list()] == [*NAMES, "embedder"]
    assert loaded(server) == ["first"]
    texts = set()
    for name, then_loaded in [
        ("second", ["first", "second"]),
        ("poet", ["first", "second"]),
        ("third", ["first", "third"]),
        ("clerk", ["first", "third"]),
        ("first", ["first", "third"]),
    ]:
        reply = server.client.chat.completions.create(model=name, messages=MESSAGES, max_tokens=12)
        assert (reply.model, loaded(server)) == (name, then_loaded)
        assert reply.choices[0].message.content == alone[name].chat(MESSAGES, max_tokens=12).text
        texts.add(reply.choices[0].message.content)
    assert len(texts) == 5
    assert server.client.embeddings.create(model="any name", input="the cat").model == "embedder"
    assert loaded(server) == ["first", "embedder"]


def test_a_request_can_name_only_what_the_server_was_started_with(server, root):
    for name in ("gpt-4", str(root / "second"), "embedder", "../second"):
        with pytest.raises(
            openai.NotFoundError, match="must be one of 'first', 'poet', 'clerk', 'second', 'third', got"
        ):
            server.client.completions.create(model=name, prompt="a")
    assert json.load(post(server, {"prompt": "a"}).getresponse())["model"] == "first"


def test_an_error_shows_no_path(server, root):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="first cannot see images") as caught:
        server.client.chat.completions.create(model="poet", messages=[{"role": "user", "content": [image]}])
    assert str(root) not in str(caught.value)


def test_an_echo_is_scored_with_the_lora(server, alone):
    reply = server.client.completions.create(model="poet", prompt="one", max_tokens=0, echo=True, logprobs=0)
    assert sum(reply.choices[0].logprobs.token_logprobs[1:]) == pytest.approx(
        alone["poet"].score("o", ["ne"])[0], abs=1e-3
    )


def text_from(server, api, name, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    body = (
        {"input": messages, "max_output_tokens": 6} if api == "responses" else {"messages": messages, "max_tokens": 6}
    )
    reply = post(server, body | {"model": name, "stream": stream}, f"/v1/{api}").getresponse()
    lines = reply.read().decode().split("\n")
    assert reply.status == 200, lines
    bodies = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith(("data: {", "{"))]
    if api == "chat/completions":
        return "".join(each["choices"][0]["delta" if stream else "message"]["content"] for each in bodies)
    if api == "responses":
        return "".join(item["content"][0]["text"] for item in bodies[-1].get("response", bodies[-1])["output"])
    blocks = (
        [each["delta"] for each in bodies if each["type"] == "content_block_delta"] if stream else bodies[0]["content"]
    )
    return "".join(block["text"] for block in blocks)


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.large)])
def test_mixed_requests_each_give_what_they_give_alone(count, server, alone):
    prompts = [f"prompt {index} " * (1 + index) for index in range(5)]
    expected = {
        (name, prompt): alone[name].chat([{"role": "user", "content": prompt}], max_tokens=6).text
        for name in NAMES
        for prompt in prompts
    }

    def one(number):
        rng = random.Random(number)
        name = rng.choice(NAMES)
        prompt = rng.choice(prompts)
        if rng.random() < 0.2:
            connection = post(server, {"model": name, "prompt": prompt, "max_tokens": 150, "stream": True})
            if rng.random() < 0.5:
                connection.getresponse().read(1)
            connection.close()
        else:
            api = rng.choice(["chat/completions", "responses", "messages"])
            assert text_from(server, api, name, prompt, rng.random() < 0.5) == expected[name, prompt], number

    def resident_after(numbers):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(one, numbers))
        wait_until(lambda: server.sequences() == 0, 20)
        return psutil.Process(server.process.pid).memory_info().rss

    settled = resident_after(
        range(count * 3 // 5)
    )  # Each device compiles each model's shaders, for each size of batch.
    loads = sum(value for key, value in metrics(server).items() if key[0] == "model_loads_total")
    grown = resident_after(range(count * 3 // 5, count)) - settled
    assert sum(value for key, value in metrics(server).items() if key[0] == "model_loads_total") > loads
    assert len(loaded(server)) == 2
    if count == 1000:
        assert grown < 30e6


def test_metrics_count_the_work_and_have_no_users_text(server):
    server.client.completions.create(model="clerk", prompt="a", max_tokens=1)
    before = metrics(server)
    for _ in range(2):
        server.client.completions.create(model="clerk", prompt="my secret!", max_tokens=3, user="secret")
    post(server, {"model": "secret", "prompt": "a"}).getresponse()
    post(server, {}, "/secret").getresponse()
    wait_until(lambda: ("requests_total", "other", "404") in metrics(server))
    after = metrics(server)

    def added(*key):
        return after[key] - before.get(key, 0)

    assert [added(f"{kind}_tokens_total", "clerk") for kind in ("prompt", "cached", "generated")] == [20, 9, 6]
    assert added("time_to_first_token_seconds_count", "clerk") == 2
    assert added("requests_total", "/v1/completions", "404") == 1
    assert after["cache_bytes", "first", "generate"] > 0
    wait_until(lambda: metrics(server)["cache_usage_ratio", "first", "generate"] == 0)
    assert "secret" not in str(after)


def test_a_model_whose_files_were_replaced_or_removed(root, alone, tmp_path):
    other = shutil.copytree(root / "second", tmp_path / "other")
    with serving(root / "first", other, "--max-loaded", 1) as server:
        shutil.rmtree(other)
        with pytest.raises(openai.InternalServerError, match="other could not be loaded"):
            server.client.completions.create(model="other", prompt="a")
        shutil.copytree(root / "third", other)
        for name, expected in [("other", "third"), ("first", "first")]:
            reply = server.client.completions.create(model=name, prompt="a", max_tokens=9)
            assert reply.choices[0].text == alone[expected].generate("a", max_tokens=9).text


@pytest.mark.large
def test_ctrl_c_does_not_wait_for_a_load(root):
    never_load = "import gpuffn.serve.loader as loader, time; loader.load_for = lambda *_: time.sleep(600)"
    with serving(root / "first", root / "second", fault=never_load) as server:
        server.client.completions.create(model="first", prompt="a", max_tokens=1)
        waiting = post(server, {"model": "second", "prompt": "a"})
        wait_until(server.sequences)
        server.process.send_signal(signal.SIGINT)
        assert waiting.getresponse().status == 503
        assert server.process.wait(60) == -signal.SIGINT


def test_metrics_show_the_queue(root):
    with serving(root / "first", "--parallel", 1, "--context", 60_000, GPUFFN_API_KEY="key") as server:
        assert post(server, None, "/metrics", "GET").getresponse().status == 401
        body = {"prompt": "a", "max_tokens": 50_000, "ignore_eos": True}
        connections = [post(server, body, x_api_key="key") for _ in range(3)]

        def queue():
            text = post(server, None, "/metrics", "GET", x_api_key="key").getresponse().read().decode()
            values = {each.name: each.samples[0].value for each in text_string_to_metric_families(text) if each.samples}
            return (
                values["gpuffn_sequences_running"],
                values["gpuffn_sequences_waiting"],
                values["gpuffn_cache_usage_ratio"] > 0,
            )

        wait_until(lambda: queue() == (1, 2, True))
        for connection in connections:
            connection.close()
        wait_until(lambda: queue() == (0, 0, False))


def test_tokenize_and_detokenize(server, alone):
    def ask(path, **body):
        return json.load(post(server, body, path).getresponse())

    text = "é<|im_end|>"
    tokens = alone["first"].tokenizer.encode(text)
    assert ask("/tokenize", content=text) == {"tokens": tokens}
    assert len(ask("/tokenize", content=text, parse_special=False)["tokens"]) == len(text.encode())
    assert [each["piece"] for each in ask("/tokenize", content=text, with_pieces=True)["tokens"]] == [
        [0xC3],
        [0xA9],
        "<|im_end|>",
    ]
    assert ask("/detokenize", tokens=tokens) == {"content": text}
    assert "token ids from 0" in ask("/detokenize", tokens=[10**6])["error"]["message"]
    plain, framed = (
        ask("/tokenize", model="embedder", content="the cat", add_special=each)["tokens"] for each in (False, True)
    )
    assert framed[1:-1] == plain


@pytest.mark.parametrize("origin", [PAGE, "http://localhost:3001", "null"])
def test_only_the_named_origins_get_cors(origin, server):
    asking = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "content-type,x-api-key"}
    replies = [
        post(server, None, method="OPTIONS", Origin=origin, **asking),
        post(server, {"prompt": 5}, Origin=origin),
    ]
    allowed = [each.getresponse().headers.get("access-control-allow-origin") for each in replies]
    assert allowed == [PAGE if origin == PAGE else None] * 2


@pytest.mark.parametrize("origin", ["*", "null", "localhost:3000", "https://*.example", "http://a.example/page"])
def test_an_origin_must_be_one_pages(origin):
    with pytest.raises(gf.ArgumentError, match="one page's origin"):
        Access(origins=[origin])


def test_a_name_is_told_from_a_path(tmp_path):
    (path := tmp_path / "lr=3").mkdir()
    assert Named.parse(str(path)) == (None, str(path))
    assert Named.parse(f"team/mine={path}") == ("team/mine", str(path))
    assert Named.parse("hf.co/a/b/resolve/main/c.gguf?download=true").name is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{}/first", "{}/missing"], "is not a file or a folder"),
        (["{}/first", "{}/damaged"], "config.json"),
        (["{}/first", "first={}/second"], "Two models are named 'first'"),
        (["{}/first", "--lora", "first={}/poet"], "Two models are named 'first'"),
        (["{}/third", "--lora", "poet={}/poet"], "does not fit"),
        (["{}/first", "--lora", "{}/poet", "--lora", "{}/clerk"], "a name of its own"),
    ],
)
def test_every_model_is_checked_before_any_is_loaded(arguments, words, root, monkeypatch):
    shutil.copytree(root / "second", root / "damaged", dirs_exist_ok=True)
    (root / "damaged" / "config.json").write_text("{")
    monkeypatch.setattr("gpuffn.serve.loader.Loader.load", None)
    result = CliRunner().invoke(cli.app, ["serve", *(each.format(root) for each in arguments), "--port", "0"])
    assert isinstance(result.exception, gf.Error)
    assert words in str(result.exception)


def test_a_cache_budget_must_suit_every_model(root, tmp_path, monkeypatch):
    tiny_model("llama", long := tmp_path / "long", max_position_embeddings=4096)
    monkeypatch.setattr("gpuffn.serve.loader.Loader.load", None)
    result = CliRunner().invoke(cli.app, ["serve", str(root / "first"), str(long), "--cache-budget=300KB", "--port=0"])
    assert "cache_budget must hold a sequence of 4096 tokens" in str(result.exception)

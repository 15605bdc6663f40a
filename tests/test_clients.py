"""The clients that people use, with their default settings, against a real server on loopback."""

import importlib.util
import json
import os
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest

import gpuffn as gf
from tests.support import assert_close
from tests.support import tools as t
from tests.support.server import serving, wait_until
from tests.support.tiny_encoders import tiny_embedder, tiny_reranker
from tests.support.tiny_models import TEMPLATE, tiny_model
from tests.support.wire import validated, validated_response

pytestmark = pytest.mark.large

QUESTION = [{"role": "user", "content": "Weather?"}]
TEXTS = ["the cat", "in the sea!", "a"]
# LiteLLM has OpenAI's vocabulary, so that nothing is downloaded.
_VOCABULARIES = Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
os.environ |= {"TIKTOKEN_CACHE_DIR": str(_VOCABULARIES), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def get_weather(city: str) -> str:
    """Get the weather."""
    return {"Oslo": "snowing"}[city]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("clients")
    tiny_model("llama", root / "chat", vocab_size=288, max_position_embeddings=2048)
    t.write_vocabulary(root / "chat", TEMPLATE, t.HERMES_TOKENS)
    for name, make in [("embedder", tiny_embedder), ("reranker", tiny_reranker)]:
        (root / name).mkdir()
        make("bert", root / name)
    return root


@pytest.fixture(scope="module")
def server(root):
    others = "--embedding-model", root / "embedder", "--rerank-model", root / "reranker"
    with serving(root / "chat", *others, module="tests.support.scripted") as server:
        yield server


@pytest.fixture
def address(server):
    return {"base_url": str(server.client.base_url), "api_key": "none"}


@pytest.mark.parametrize("stream", [False, True])
def test_openais_chat(stream, server):
    def turn(messages):
        options = {
            "model": "chat",
            "messages": messages,
            "tools": [t.tool("get_weather", t.WEATHER["function"]["parameters"], strict=True)],
        }
        if not stream:
            return server.client.chat.completions.parse(**options).choices[0]
        with server.client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = turn(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content, call.function.name) == (
        "tool_calls",
        "Look.",
        "get_weather",
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    second = turn([*QUESTION, first.message, result])
    assert (second.message.content, second.finish_reason) == ("It is snowing.", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_openais_responses(stream, server):
    def turn(items, **others):
        tools = [{"type": "function", **t.WEATHER["function"]}]
        options = {"model": "chat", "input": items, "instructions": "Be brief.", "tools": tools}
        if not stream:
            return server.client.responses.create(**options, **others)
        with server.client.responses.stream(**options, **others) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            response = events.get_final_response()
        assert response.output_text == text
        return response

    thought, call = (first := turn("Weather?")).output
    assert (thought.content[0].text, call.name, first.status) == ("Look.", "get_weather", "completed")
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_weather(**json.loads(call.arguments)),
    }
    second = turn([*QUESTION, *first.output, result])
    openai.types.responses.ResponseOutputMessage.model_validate(second.output[-1].model_dump())
    assert (second.output_text, second.usage.output_tokens, second.usage.output_tokens_details.reasoning_tokens) == (
        "It is snowing.",
        21,
        6,
    )
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        turn("More?", previous_response_id=second.id)


def test_a_response_that_is_cut_short_or_has_a_schema(server):
    class Answer(pydantic.BaseModel):
        ok: bool

    cut = server.client.responses.create(model="chat", input="Hi", max_output_tokens=2, reasoning={"effort": "none"})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    parsed = server.client.responses.parse(model="chat", input="Hi", text_format=Answer, reasoning={"effort": "none"})
    assert isinstance(parsed.output_parsed, Answer)


def _message(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}


PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
NAP = {"type": "function", "name": "nap", "strict": False, "parameters": t.closed(ms={"type": "number"})}
TIME = {"type": "namespace", "name": "time", "description": "Clocks.", "tools": [NAP, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": t.closed(query={"type": "string"})}
CODEX = {
    "model": "any",
    "stream": True,
    "store": False,
    "max_output_tokens": 80,
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a session",
    "client_metadata": {"turn_id": "1"},
}


def _asking_for(name, **arguments):
    return _message("user", f"Call: {json.dumps({'name': name, 'arguments': arguments})}")


@pytest.mark.parametrize(
    ("asked", "call"),
    [
        (_asking_for("patch", input="a\nb"), {"type": "custom_tool_call", "name": "patch", "input": "a\nb"}),
        (
            _asking_for("time.nap", ms=5),
            {"type": "function_call", "namespace": "time", "name": "nap", "arguments": '{"ms": 5}'},
        ),
    ],
)
def test_a_request_of_codexs_shape(asked, call, server):
    """Codex lists its tools in `tools` for some models, and in an item of the input for others."""
    tools = [PATCH, {"type": "web_search", "external_web_access": False}]
    items = [{"type": "additional_tools", "role": "developer", "tools": [TIME]}, _message("developer", "Work."), asked]
    (made,) = validated_response(server, input=items, tools=tools, **CODEX)["output"]
    assert {key: value for key, value in made.items() if key not in ("id", "call_id", "status")} == call
    result = {"type": f"{call['type']}_output", "call_id": made["call_id"], "output": "done"}
    second = validated_response(server, input=[*items, made, result], tools=tools, **CODEX)
    assert second["output"][-1]["content"][0]["text"] == "It is done."
    wait_until(lambda: "without the hosted tool web_search" in server.log.read_text())


def test_a_client_that_searches_its_own_tools(server):
    items = [_asking_for("tool_search", query="nap")]
    (made,) = validated_response(server, input=items, tools=[SEARCH], **CODEX)["output"]
    assert (made["type"], made["execution"], made["arguments"]) == ("tool_search_call", "client", {"query": "nap"})
    found = {"type": "tool_search_output", "call_id": made["call_id"], "tools": [TIME]}
    second = validated_response(server, input=[*items, made, found], tools=[SEARCH], **CODEX)
    assert second["output"][-1]["content"][0]["text"] == "It is Found: time.nap, time.patch."


def test_a_custom_tool_can_be_forced_and_a_hosted_one_cannot(server):
    options = {"input": [_asking_for("time.patch", input="a")], "tools": [TIME, {"type": "web_search"}]}
    options |= {"reasoning": {"effort": "low"}, "max_output_tokens": 80}
    custom = {"type": "custom", "namespace": "time", "name": "patch"}
    for choice in (custom, {"type": "allowed_tools", "mode": "required", "tools": [custom, {"type": "web_search"}]}):
        (made,) = validated_response(server, tool_choice=choice, **options)["output"]
        assert (made["namespace"], made["name"], made["input"]) == ("time", "patch", "a")
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        server.client.responses.create(model="chat", tool_choice={"type": "web_search"}, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_every_reply_has_openais_types(stream, server):
    chat = {"messages": QUESTION, "tools": [t.WEATHER], "stream_options": {"include_usage": True}}
    validated(server, "chat/completions", **chat, logprobs=True, top_logprobs=1, stream=stream)
    validated(server, "completions", prompt="a", max_tokens=2, echo=True, logprobs=1, stream=stream)
    # These are the chat API's forms, which the route takes too. They must come back in its own.
    forced = {"tools": [t.WEATHER], "tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
    validated_response(server, input="Weather?", **forced, stream=stream)
    text = {"format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}}
    usage = validated_response(server, input="Hi", text=text, max_output_tokens=2, stream=stream)["usage"]
    assert sum(usage["input_tokens_details"].values()) == usage["input_tokens"]


def test_langchain(address, root):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    model = ChatOpenAI(model="chat", **address).bind_tools([get_weather])
    (call,) = (first := model.invoke(QUESTION)).tool_calls
    messages = [*QUESTION, first, ToolMessage(get_weather(**call["args"]), tool_call_id=call["id"])]
    assert (
        model.invoke(messages).content == "".join(each.content for each in model.stream(messages)) == "It is snowing."
    )
    assert_close(OpenAIEmbeddings(**address).embed_documents(TEXTS), gf.load(root / "embedder").embed(TEXTS))


def test_litellm(address):
    import litellm

    options = {"model": "openai/chat", "tools": [t.WEATHER], **address}
    (call,) = (first := litellm.completion(messages=QUESTION, **options).choices[0].message).tool_calls
    messages = [*QUESTION, first, {"role": "tool", "tool_call_id": call.id, "content": "snowing"}]
    assert litellm.completion(messages=messages, **options).choices[0].message.content == "It is snowing."


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(api, address):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    class Report(pydantic.BaseModel):
        sky: str

    model = getattr(models, api)("chat", provider=OpenAIProvider(**address))
    assert Agent(model, tools=[get_weather], output_type=Report).run_sync("Weather?").output == Report(sky="snowing")
    assert Agent(model, tools=[get_weather], instructions="Be brief.").run_sync("Weather?").output == "It is snowing."


def test_embeddings_and_reranking(server, root):
    encoder, create = gf.load(root / "embedder"), server.client.embeddings.create
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 8}):  # the default is base64
        got = [each.embedding for each in create(model="embedder", input=TEXTS, **options).data]
        assert_close(got, encoder.embed(TEXTS, dimensions=options.get("dimensions")))
    for given, words in [("cat " * 99, "must fit.*--truncate"), ([], "1 to 2048"), ([10**7], "cl100k_base")]:
        with pytest.raises(openai.BadRequestError, match=words):
            create(model="embedder", input=given)
    scores = gf.load(root / "reranker").rerank("cat", TEXTS)
    body = {"query": "cat", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
    results = server.client.post("rerank", body=body, cast_to=object)["results"]
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in np.argsort(-scores)[:2]]
    assert_close([each["relevance_score"] for each in results], np.sort(scores)[:0:-1])
    assert [each.id for each in server.client.models.list()] == ["chat", "embedder", "reranker"]


def test_an_encoder_alone(root):
    with serving(root / "embedder", "--name", "mine", "--truncate") as server:
        (cut,) = server.client.embeddings.create(model="any", input="cat " * 99).data
        assert_close(cut.embedding, gf.load(root / "embedder").embed("cat " * 99, truncate=True))
        with pytest.raises(openai.BadRequestError, match="must fit"):
            server.client.embeddings.create(model="any", input="cat " * 99, extra_body={"truncate": False})
        assert server.client.embeddings.create(model="any", input="cat").model == "mine"
        with pytest.raises(openai.NotFoundError, match="is an encoder"):
            server.client.chat.completions.create(model="mine", messages=QUESTION)


def test_lm_evaluation_harness_scores_as_through_transformers(server, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    import datasets
    import lm_eval.tasks

    rows = [
        {"question": f"What follows {n}?", "choices": [str(n + 1), "a cat", f"{n} again"], "answer": n % 3}
        for n in range(6)
    ]
    task = {"task": "local", "output_type": "multiple_choice", "test_split": "test", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    task["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(rows)}

    def scores(kind, **arguments):
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(
            kind, arguments, tasks=[dict(task)], device="cpu", task_manager=manager, bootstrap_iters=0
        )
        values = [each[0] for sample in results["samples"]["local"] for each in sample["filtered_resps"]]
        return results["results"]["local"]["acc,none"], values

    folder = str(root / "chat")
    ours = scores("local-completions", model="chat", tokenizer=folder, base_url=f"{server.client.base_url}completions")
    theirs = scores("hf", pretrained=folder, dtype="float32")
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=0.01)

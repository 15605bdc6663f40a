"""Tool calls and reasoning through a model: forced by a hook, or held to a grammar on random weights."""

import json
import shutil
from unittest.mock import Mock

import jsonschema
import llguidance
import pydantic
import pytest

import gpuffn as gf
from gpuffn.text.forms import CALLS, GENERIC, XML
from tests.support import forcing, run_cli, run_python
from tests.support import tools as t
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import END, TEMPLATE, edit_json, tiny_model

QUESTION = [{"role": "user", "content": "Hi"}]
MARKERS = [t.HARMONY_TOKENS, t.GEMMA_TOKENS, t.HERMES_TOKENS, *[t.MISTRAL_TOKENS] * 3, t.GRANITE_TOKENS]
MARKERS += [t.DEEPSEEK_TOKENS, t.HERMES_TOKENS, t.LLAMA_TOKENS, []]
SMALL = t.closed(
    unit={"enum": ["c", "f"]},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    note={"type": "string"},
    flags={"$ref": "#/$defs/Flags"},
    extra={"type": "boolean"},
) | {"required": ["days", "code", "note", "flags"], "$defs": {"Flags": t.closed(on={"type": "boolean"})}}
TOOLS = [t.tool("small", SMALL, strict=True), {"name": "ping"}]


class Answer(pydantic.BaseModel, extra="forbid"):
    ok: bool


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """With room for more tokens."""
    tiny_model("llama", folder := tmp_path_factory.mktemp("roomy"), vocab_size=288, max_position_embeddings=2048)
    return folder


@pytest.fixture
def load(roomy, tmp_path):
    def make(template, markers, as_gguf=False):
        folder = t.write_vocabulary(shutil.copytree(roomy, tmp_path / "model"), template, markers)
        edit_json(folder / "generation_config.json", eos_token_id=END)
        return gf.load(write_gguf(folder, tmp_path / "model.gguf") if as_gguf else folder)

    return make


def trying(model, text, then):
    """A hook under which it says `text` where the grammar lets it, and afterwards soon says `then` and ends."""
    said, steps = model.tokenizer.encode(text, add_bos=False), iter(range(10**6))
    closers = [END, *model.tokenizer.reply_markers.values(), *model.tokenizer.encode('"]', add_bos=False)]

    def hook(ids, logits):
        logits[closers] += 30
        logits[END] += 30
        for ending in then:
            spelled = model.tokenizer.encode(ending, add_bos=False)
            logits[spelled[max(n for n in range(len(spelled)) if ids[len(ids) - n :] == spelled[:n])]] += 40
        if (step := next(steps)) < len(said):
            logits[said[step]] += 400

    return hook


@pytest.mark.parametrize(("form", "markers"), list(zip([*CALLS, GENERIC], MARKERS, strict=True)))
@pytest.mark.large
def test_every_form_is_enforced(form, markers, load):
    model = load(TEMPLATE.replace("<think>", "") + f"{{# tools tool_calls {' '.join(form.signs)} #}}", markers)
    assert model.tokenizer.template.calls is form
    then = ["\n</parameter>\n"] * (form.arguments is XML)
    options = {"tools": TOOLS, "max_tokens": 300, "enable_thinking": False, "temperature": 1.0, "seed": 1}
    named = model.chat(
        QUESTION,
        tool_choice={"type": "function", "function": {"name": "small"}},
        logits_hook=trying(model, "", then),
        **options,
    )
    assert named.tool_calls, named.text
    (call,) = named.tool_calls
    jsonschema.validate(call.arguments, SMALL)
    assert (call.name, named.text, named.finish_reason) == ("small", "", "tool_calls")

    required = model.chat(
        QUESTION, tool_choice="required", logits_hook=trying(model, "", then), parallel_tool_calls=False, **options
    )
    begun = model.chat(QUESTION, logits_hook=trying(model, form.openers[-1], then), **options)
    for reply in (required, begun):
        assert reply.tool_calls, reply.text
        for each in reply.tool_calls:
            jsonschema.validate(each.arguments, {"small": SMALL, "ping": t.closed()}[each.name])
    header = "<|channel|>final<|message|>" * ("<|call|>" in markers)
    free = model.chat(QUESTION, logits_hook=trying(model, f"{header}No need", []), **options)
    assert (free.text, free.tool_calls, free.finish_reason) == ("No need", [], "stop")


@pytest.mark.parametrize("as_gguf", [False, True])
def test_thinking_does_not_run_into_the_answer(as_gguf, load):
    model = load(TEMPLATE, t.GEMMA_TOKENS, as_gguf)
    said = [*model.tokenizer.encode("<|channel>thought\nMaybe 5<channel|>4", add_bos=False), END]
    reply = model.chat(QUESTION, logits_hook=forcing(said))
    assert reply.message == {"role": "assistant", "content": "4", "reasoning_content": "Maybe 5"}
    assert "".join(model.stream(QUESTION, logits_hook=forcing(said))) == "4"
    assert model.generate("Hi", logits_hook=forcing(said)).text == "thought\nMaybe 54"


@pytest.mark.parametrize("markers", [t.HERMES_TOKENS, []])
def test_a_schema_starts_after_the_thinking(markers, load):
    model = load(TEMPLATE, markers)
    reply = model.chat(
        QUESTION, enable_thinking=True, schema=Answer, logits_hook=trying(model, "Free text</think>", [])
    )
    assert reply.reasoning == "Free text"
    Answer.model_validate_json(reply.text, strict=True)
    Answer.model_validate_json(model.chat(QUESTION, reasoning_effort="none", schema=Answer).text, strict=True)


def test_a_call_that_is_cut_off_is_text(load):
    model = load(TEMPLATE, t.HERMES_TOKENS)
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    said = [*model.tokenizer.encode(call * 2, add_bos=False), END]
    whole, cut = (
        model.chat(QUESTION, tools=[t.WEATHER], max_tokens=len(said) - n, logits_hook=forcing(said)) for n in (0, 4)
    )
    assert (whole.finish_reason, len({each.id for each in whole.tool_calls})) == ("tool_calls", 2)
    assert json.loads(whole.message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
    assert (cut.finish_reason, cut.tool_calls, cut.text) == (
        "length",
        whole.tool_calls[:1],
        call.removesuffix("}}</tool_call>"),
    )
    stream = model.stream(QUESTION, tools=[t.WEATHER], logits_hook=forcing(said))
    assert [(kind, each.id) for kind, each in stream.pieces()] == [
        ("call", each.id) for each in stream.completion.tool_calls
    ]


def test_a_salt_keeps_prompts_apart(model):
    def cached(*salts):
        replies = model.generate_batch(
            ["A secret of some length. "] * len(salts), each=[{"cache_salt": each} for each in salts], max_tokens=1
        )
        return [reply.stats.cached_tokens for reply in replies]

    assert (cached("a", "b", None, "a"), cached("b", "", None)) == ([0, 0, 0, 24], [24, 0, 24])


def test_a_salt_keeps_compiled_schemas_apart(model, monkeypatch):
    monkeypatch.setattr(llguidance, "LLMatcher", compiled := Mock(wraps=llguidance.LLMatcher))
    for salt in "aab":
        model.generate("A word:", schema={"enum": ["secret"]}, cache_salt=salt, max_tokens=1)
    assert compiled.call_count == 2


def test_the_command_line_dims_reasoning_and_keeps_it_out_of_a_pipe(folder, model):
    thought = model.chat(QUESTION, enable_thinking=True, max_tokens=4).reasoning
    program = "import sys, gpuffn.cli; sys.stderr.isatty = lambda: True; gpuffn.cli.main()"
    done = run_python("-c", program, "chat", folder, "--thinking", "--max-tokens", 4, input="Hi\n")
    assert (done.stdout.strip(), "\x1b[2m" in done.stderr, bool(thought)) == ("", True, True)
    assert run_cli("run", folder, "Hi", "--thinking", "--max-tokens", 4, input="").stdout.strip() == ""


def test_a_stop_string_does_not_cut_a_call(load):
    model = load(TEMPLATE, t.HERMES_TOKENS)
    said = model.tokenizer.encode('Let me look.\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>')
    reply = model.chat(QUESTION, tools=TOOLS[1:], stop="\n", logits_hook=forcing([*said, END]))
    assert [call.name for call in reply.tool_calls] == ["ping"]

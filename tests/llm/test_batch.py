import gc
import json

import jsonschema
import llguidance
import pytest

import gpuffn as gf
from gpuffn.engine import runner
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import tiny_model

PROMPTS = [
    "a",
    "A longer prompt than the others, past any window.",
    [1, 2, 3],
    [{"role": "user", "content": "Hi"}],
    "a",
    "bb",
    "ccc",
]
EACH = [{"max_tokens": 3 + 4 * index, "seed": index, "temperature": index % 3 * 0.6} for index in range(len(PROMPTS))]
EACH[2] |= {"repetition_penalty": 1.5, "top_k": 5}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [1, 22]}, "ok": {"type": "boolean"}},
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", ["llama", "phi3 long", "gemma4 edge", "qwen3.5"])
def test_a_sequence_does_not_depend_on_its_neighbours(name, tiny):
    model = gf.load(tiny(name)[0])
    alone = [model.generate(prompt, **options) for prompt, options in zip(PROMPTS, EACH, strict=True)]
    assert model.generate_batch(PROMPTS, each=EACH, max_batch=2) == alone


def test_sequences_join_and_leave_within_the_budget(model, monkeypatch, schedules):
    alone = [model.generate(prompt, **options) for prompt, options in zip(PROMPTS, EACH, strict=True)]
    steps, run = [], runner.Runner.run
    monkeypatch.setattr(
        runner.Runner,
        "run",
        lambda self, chunks, *rest: steps.append((self.cache.nbytes, len(chunks))) or run(self, chunks, *rest),
    )
    budget = 2 * model.plan.estimate(60).kv_cache
    assert model.generate_batch(PROMPTS, each=EACH, cache_budget=budget, max_batch=3) == alone
    assert max(size for size, _ in steps) <= budget
    assert max(count for _, count in steps) == 3
    assert len(steps) < sum(len(each.tokens) for each in alone) * 0.6


@pytest.mark.large
def test_a_sequence_ends_where_it_would_outgrow_the_budget(tmp_path):
    tiny_model("llama", tmp_path, max_position_embeddings=8192)
    model = gf.load(tmp_path)
    (completion,) = model.generate_batch([[1] * 4090], cache_budget=model.plan.estimate(4096).kv_cache, ignore_eos=True)
    assert (len(completion.tokens), completion.finish_reason) == (6, "length")


def test_a_long_prompt_starts_in_its_turn(tmp_path):
    tiny_model("llama", tmp_path, max_position_embeddings=1024)
    prompts, started = [[index, 1] for index in range(30)], {}
    prompts[4] = [4] * 600
    gf.load(tmp_path).generate_batch(
        prompts, max_batch=3, max_tokens=3, logits_hook=lambda ids, _: started.update({ids[0]: 1})
    )
    assert list(started) == list(range(30))


def test_a_failure_is_raised_at_once(model):
    seen = set()

    def hook(ids, logits):
        seen.add(ids[0])
        logits[0] /= 1 / (ids[0] != 3)

    with pytest.raises(ZeroDivisionError):
        model.generate_batch([[index] for index in range(200)], logits_hook=hook, max_batch=4)
    assert len(seen) <= 4


def test_a_returned_error_holds_no_device_memory(tiny, device):
    gc.collect()
    before, model = device.allocated_bytes, gf.load(tiny("llama")[0])
    errors = model.generate_batch(["a", None], logits_hook=lambda *_: 1 / 0, return_errors=True)
    del model
    assert (device.allocated_bytes, "1 / 0" in errors[0].__notes__[0]) == (before, True)


def test_a_schema_is_compiled_once_and_no_logits_visit_the_host(model, monkeypatch):
    model.generate("a", schema=SCHEMA)
    monkeypatch.setattr(llguidance, "LLMatcher", None)
    monkeypatch.setattr(gf.Tensor, "numpy", None)
    completions = model.generate_batch(["a", "b"], each=[{"schema": SCHEMA}, {"max_tokens": 3}])
    jsonschema.validate(json.loads(completions[0].text), SCHEMA)


def test_one_bad_sequence(model):
    assert model.generate_batch([]) == []
    with pytest.raises(ValueError, match=r"prompts\[1\]: prompt must fit"):
        model.generate_batch(["a", "b" * 999])
    each = [{}, {}, {"logits_hook": lambda ids, logits: 1 / 0}, {}]
    good, long, failed, missing = model.generate_batch(
        ["a", "b" * 999, "c", None], each=each, max_tokens=4, return_errors=True
    )
    assert good == model.generate("a", max_tokens=4)
    assert [type(each) for each in (long, failed, missing)] == [
        gf.ArgumentError,
        ZeroDivisionError,
        gf.ArgumentTypeError,
    ]
    for options, words in [
        ({"cache_budget": 10}, "must hold a sequence"),
        ({"each": [{}] * 2}, "each must"),
        ({"top_p": 2}, "top_p"),
    ]:
        with pytest.raises(gf.Error, match=words):
            model.generate_batch(["a"], **options)
    with pytest.raises(TypeError, match="list of prompts"):
        model.generate_batch("abc")


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_random_model_follows_a_schema(kind, folder, tmp_path):
    model = gf.load(folder if kind == "folder" else write_gguf(folder, tmp_path / "tiny.gguf"))
    each = [{"seed": seed, "schema": SCHEMA} for seed in range(3)] + [{"seed": 0, "max_tokens": 9}]
    *followed, free = model.generate_batch(["JSON:"] * 4, each=each, temperature=1.0)
    for completion in followed:
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), SCHEMA)
    assert free == model.generate("JSON:", seed=0, max_tokens=9, temperature=1.0)


@pytest.mark.parametrize("schema", [{"type": "nonsense"}, {"type": "array", "uniqueItems": True}, "text", {"a": {1}}])
def test_a_schema_that_cannot_be_followed(schema, model):
    with pytest.raises(gf.Error, match="schema must"):
        model.generate("a", schema=schema)

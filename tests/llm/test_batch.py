import gc
import json

import jsonschema
import pytest

import gpuffn as gf
from gpuffn.engine import runner
from tests.support.gguf_writer import write_gguf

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


def test_sequences_join_and_leave_within_the_budget(model, device, monkeypatch, schedules):
    alone = [model.generate(prompt, **options) for prompt, options in zip(PROMPTS, EACH, strict=True)]
    gc.collect()  # what earlier tests left in tracebacks
    steps, decode, before = [], runner.Runner.decode, device.allocated_bytes
    monkeypatch.setattr(
        runner.Runner,
        "decode",
        lambda self, rows, *rest: steps.append((self.cache.nbytes, rows)) or decode(self, rows, *rest),
    )
    budget = 3 * model.plan.estimate(60).kv_cache
    assert model.generate_batch(PROMPTS, each=EACH, cache_budget=budget) == alone
    assert max(size for size, _ in steps) <= budget
    assert max(len(rows) for _, rows in steps) == 3
    assert len(steps) < sum(len(each.tokens) for each in alone) * 0.6
    assert device.allocated_bytes == before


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

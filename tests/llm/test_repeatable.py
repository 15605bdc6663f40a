"""One seed gives one text on a GPU's schedules, whatever the cache holds and whatever else is in the step."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.kernels import attention_schedules, problem
from tests.support import MINILM, assert_close, relative_error, set_family, use_matrix_units
from tests.support.loras import with_peft
from tests.support.tiny_models import oracle_logits

IDS = np.random.default_rng(3).integers(0, 256, 150).tolist()
SAMPLING = {"max_tokens": 24, "temperature": 1.0, "seed": 5, "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def integers(device, monkeypatch):
    """As on a GPU with 8-bit dot products, where every product is large and a context has several segments."""
    set_family(monkeypatch, device, "amd", packed_dot=True, prefers_matrices=False)
    monkeypatch.setattr(problem, "_LARGE", 0)
    monkeypatch.setattr(attention_schedules, "PROMPT_SEGMENT", 64)


@pytest.fixture(params=["integers", "matrix units"])
def gpu(request, device, monkeypatch):
    if request.param == "integers":
        request.getfixturevalue("integers")
    else:
        use_matrix_units(monkeypatch, device)


def next_logits(model, ids, **options):
    seen = []
    done = model.generate(ids, max_tokens=1, logits_hook=lambda _, logits: seen.append(logits.copy()), **options)
    return seen[0], done.stats.cached_tokens


def assert_same(completions):
    first, *others = completions
    for other in others:
        assert other.tokens == first.tokens
        assert [each.logprob for each in other.logprobs] == pytest.approx([x.logprob for x in first.logprobs], abs=5e-3)


@pytest.mark.parametrize("name", ["llama", "gemma4 edge", "qwen3.5", "gpt-oss", "llama with a LoRA"])
def test_a_prompt_rounded_to_bytes_gets_the_same_bits_in_steps_of_any_size(name, integers, tiny, tmp_path):
    folder, oracle = tiny(name.removesuffix(" with a LoRA"))
    if lora := tmp_path if "LoRA" in name else None:
        with_peft(oracle, lora)
    model = gf.load(folder, "q8_0", lora=lora)
    whole, _ = next_logits(model, IDS, cache_salt="whole")
    assert (
        1e-4 < relative_error(whole, next_logits(gf.load(folder, "q8_0", lora=lora, precision="exact"), IDS)[0]) < 0.1
    )
    for length in (3, 4, 21, 140):
        next_logits(model, IDS[:length])
    in_pieces, cached = next_logits(model, IDS)
    assert cached > 100
    assert np.array_equal(in_pieces, whole)
    assert np.array_equal(next_logits(model, IDS)[0], whole)


def test_cached_or_not_and_alone_or_in_a_batch(gpu, tiny):
    model = gf.load(tiny("llama")[0], "q8_0")
    prompts = [IDS[start : 60 + 3 * start] for start in range(9)]
    alone = [model.generate(prompt, cache_salt="alone", **SAMPLING) for prompt in prompts[:2]]
    batches = [model.generate_batch(prompts, max_batch=9, progress=False, **SAMPLING) for _ in range(2)]
    assert [batch[0].stats.cached_tokens for batch in batches] == [0, 59]
    for index, completion in enumerate(alone):
        assert_same([completion, *(batch[index] for batch in batches)])


def test_a_turn_that_follows_an_answer(gpu, tiny):
    model = gf.load(tiny("llama")[0], "q8_0")
    prompt = IDS[:40] + model.generate(IDS[:40], **SAMPLING).tokens + IDS[40:70]
    after_the_answer, afresh = model.generate(prompt, **SAMPLING), model.generate(prompt, cache_salt="new", **SAMPLING)
    assert after_the_answer.stats.cached_tokens >= 39
    assert_same([afresh, after_the_answer])


def test_a_texts_vector_does_not_depend_on_its_batch(integers):
    encoder = gf.load(MINILM, "q8_0")
    assert_close(encoder.embed(["the sea", "a boat " * 9])[:1], encoder.embed(["the sea"]), 1e-3)


def test_with_drafts_or_without(gpu, tiny):
    folder = tiny("llama")[0]
    options = SAMPLING | {"max_tokens": 48}
    plain = gf.load(folder, "q8_0").generate(IDS[:40], **options)
    drafting = gf.load(folder, "q8_0", draft=gf.load(folder, "q8_0"))
    drafting.engine._drafter.draft_cost = 0  # as if it were small, so that drafts pay
    drafted = drafting.generate(IDS[:40], **options)
    assert drafted.stats.accepted_tokens > 30
    assert_same([plain, drafted])


@pytest.mark.parametrize("name", ["llama3", "gemma4 edge", "gpt-oss"])
def test_matrix_units_give_transformers_logits(name, tiny, device, monkeypatch):
    use_matrix_units(monkeypatch, device)
    folder, oracle = tiny(name)
    model = gf.load(folder)
    on_matrices = {shader.label for shader in model.shaders(45) if shader.kernel == "matrix"}
    assert {"qkv", "attention"} <= on_matrices
    assert_close(model.logits(IDS[:45]), oracle_logits(oracle, IDS[:45]), 1e-2)

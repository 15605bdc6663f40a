"""The paged cache on real models: sharing, a cache that is too small, failures, and a model's end."""

import asyncio
import gc
import random

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.runner import Runner
from gpuffn.kernels.pages import Pages
from tests.support import assert_close
from tests.support.tiny_models import oracle_logits, tiny_model

KINDS = ["llama", "gemma3", "qwen3.5"]
OPTIONS = {"max_tokens": 8, "ignore_eos": True}


def assert_no_block_is_held(engine):
    engine.step()
    engine.settle()
    assert [pool.unused for pool in engine.scheduler.pools] == [pool.size for pool in engine.scheduler.pools]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.large
def test_random_arrivals_cancellations_and_a_cache_far_too_small(name, tiny):
    rng, model = random.Random(name), gf.load(tiny(name)[0])
    engine, stems, started = model.engine, [rng.choices(range(250), k=50) for _ in range(2)], []
    engine.set_limits(engine.limits._replace(blocks=dict.fromkeys(engine.limits.blocks, 7), step_tokens=16))
    for _ in range(120):
        if rng.random() < 0.2:
            prompt = rng.choice(stems)[: rng.randint(0, 50)] + rng.choices(range(250), k=rng.randint(1, 5))
            options = {"max_tokens": rng.randint(1, 30), "temperature": 1.0, "seed": len(started), "ignore_eos": True}
            started.append((model.prepare(prompt, options), prompt, options))
            engine.submit(started[-1][0])
        if started and rng.random() < 0.05:
            rng.choice(started)[0].cancel()
        assert not engine.step()
    while not all(generation.finish_reason for generation, _, _ in started):
        assert not engine.step()
    assert_no_block_is_held(engine)
    assert {pool.size for pool in engine.scheduler.pools} <= {4, 7}
    assert any(generation.stats.cached_tokens for generation, _, _ in started)
    solo = gf.load(tiny(name)[0])
    for generation, prompt, options in started:
        solo.engine.set_limits(solo.engine.limits, budget=0)
        expected = solo.generate(prompt, **options).tokens
        assert generation.tokens == (
            expected if generation.finish_reason == "length" else expected[: len(generation.tokens)]
        )


@pytest.mark.parametrize("name", KINDS)
def test_32_prompts_that_share_1000_tokens(name, tmp_path, rng):
    oracle, shared = tiny_model(name, tmp_path, max_position_embeddings=2048), rng.integers(250, size=1000).tolist()
    model, prompts = gf.load(tmp_path), [[*shared, index, 1, 2, 3] for index in range(32)]
    completions = model.generate_batch(prompts, max_tokens=1, logprobs=0, ignore_eos=True)
    assert sum(each.stats.prompt_tokens - each.stats.cached_tokens for each in completions) == 1000 + 32 * 4
    logits = oracle_logits(oracle, prompts[-1])[-1]
    assert completions[-1].logprobs[0].logprob == pytest.approx(-np.log(np.exp(logits - logits.max()).sum()), abs=0.01)
    assert model.generate([*shared, 99], max_tokens=1).stats.cached_tokens == 1000


@pytest.mark.parametrize("name", KINDS)
def test_a_second_conversation_leaves_the_first(name, tiny):
    model, prompts = gf.load(tiny(name)[0]), [[3] * 40, [4] * 41]
    for prompt in prompts:
        prompt += model.generate(prompt, **OPTIONS).tokens
    assert model.generate([*prompts[0], 1], **OPTIONS).stats.cached_tokens == len(prompts[0]) - 1


def test_a_decode_step_does_not_visit_the_unused_cache(tmp_path, small_device):
    oracle, ids = tiny_model("llama", tmp_path, max_position_embeddings=2048), np.arange(1200) % 251
    model = gf.load(tmp_path, device=small_device)
    assert model.generate(ids, max_tokens=1).tokens == [oracle_logits(oracle, ids)[-1].argmax()]
    assert model.engine.runner.cache.nbytes > 2 * 3 * small_device.span_bytes
    parts, shape = [], model.engine.runner.shape
    model.engine.runner.shape = lambda *given: parts.extend(dict(shape(*given).parts).values()) or shape(*given)
    model.generate([7, 7], **OPTIONS)
    assert {len(each) for each in parts} == {1}


@pytest.mark.parametrize("name", ["llama", "gemma4 edge"])
def test_the_8_bit_cache(name, tiny):
    ids = np.arange(40)
    assert_close(gf.load(tiny(name)[0], cache_dtype="q8_0").logits(ids), oracle_logits(tiny(name)[1], ids), 5e-2)


def test_a_cache_that_cannot_grow_makes_sequences_wait(tmp_path, monkeypatch):
    tiny_model("llama", tmp_path, max_position_embeddings=4096)
    prompts = [[index] * 400 for index in range(4)]
    expected, model, grow = gf.load(tmp_path).generate_batch(prompts, **OPTIONS), gf.load(tmp_path), Pages.grow

    def up_to_1024_tokens(pages, count):
        if count > 64:
            raise gf.OutOfMemoryError("no more")
        grow(pages, count)

    monkeypatch.setattr(Pages, "grow", up_to_1024_tokens)
    assert model.generate_batch(prompts, **OPTIONS) == expected
    with pytest.raises(gf.OutOfMemoryError, match="no more"):
        model.generate([1] * 1100)
    assert model.generate(prompts[0], **OPTIONS) == expected[0]


def test_a_step_that_fails_costs_only_those_in_it(model, monkeypatch):
    prompts, run, calls = [[index] for index in range(10)], Runner.run, []
    expected = model.generate_batch(prompts, **OPTIONS)
    monkeypatch.setattr(Runner, "run", lambda *given: calls.append(1) or (1 / (len(calls) != 3) and run(*given)))
    results = model.generate_batch(prompts, max_batch=2, return_errors=True, **OPTIONS)
    assert ([type(each) for each in results[:2]], results[2:]) == ([ZeroDivisionError] * 2, expected[2:])
    assert_no_block_is_held(model.engine)


def test_ctrl_c_while_waiting_keeps_the_cache(model, monkeypatch):
    model.generate([1] * 50, **OPTIONS)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gf.Device, "wait", interrupt)
        model.generate([1] * 60, **OPTIONS)
    assert model.generate([1] * 70, **OPTIONS).stats.cached_tokens >= 50


def test_streams_in_with_and_async_for(model):
    expected = [model.generate(prompt, **OPTIONS).text for prompt in "ab"]
    with model.stream("c", ignore_eos=True) as stream:
        next(stream)
    assert stream.completion.finish_reason == "cancelled"

    async def read(prompt):
        async with model.stream(prompt, **OPTIONS) as stream:
            return "".join([text async for text in stream])

    async def main():
        task = asyncio.ensure_future(anext(endless := model.stream("d", ignore_eos=True)))
        await asyncio.sleep(0)
        task.cancel()
        texts = await asyncio.gather(*map(read, "ab"))
        return texts, endless.completion.finish_reason

    assert asyncio.run(main()) == (expected, "cancelled")


def test_closing_frees_the_memory_at_once(tiny, device):
    gc.collect()
    before = device.allocated_bytes
    with gf.load(tiny("llama")[0], draft=tiny("llama")[0]) as model:
        next(stream := model.stream("a", ignore_eos=True))
    assert device.allocated_bytes == before
    model.close()
    for call in (lambda: list(stream), lambda: model.generate("a"), lambda: model.logits([1])):
        with pytest.raises(gf.StateError, match="closed"):
            call()

import threading
import types

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.engine import generation, runner
from gpuffn.runtime.readback import Readback
from tests.support import assert_close, decode_labels, forcing
from tests.support.tiny_models import END, START, edit_json, oracle_logits, tiny_model

PROMPT = [5, 6, 7, 8]


@pytest.mark.parametrize(("name", "penalty"), [("llama", 1.0), ("llama", 1.5), ("qwen3.5", 1.0)])
def test_greedy_tokens_are_transformers(name, penalty, tiny):
    folder, oracle = tiny(name)
    expected = oracle.generate(
        torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, repetition_penalty=penalty, eos_token_id=None
    )
    completion = gf.load(folder).generate(PROMPT, max_tokens=20, repetition_penalty=penalty, ignore_eos=True)
    assert (completion.tokens, completion.finish_reason) == (expected[0, 4:].tolist(), "length")
    assert completion.stats.prefill_seconds > 0 < completion.stats.decode_seconds


def test_a_decode_step_is_one_small_graph_that_creates_nothing(model, device, monkeypatch):
    model.generate(PROMPT, max_tokens=2)
    labels = decode_labels(model)
    assert labels.pop("embedding") == labels.pop("head") == labels.pop("sample") == 1
    assert labels["fused_ffn"] == 2
    assert sum(labels.values()) == 5 * 2

    stream, replays, reads = model.stream(PROMPT[:1], ignore_eos=True, max_tokens=12), [], []
    next(stream)
    for name in ("create_buffer", "_create_buffer", "create_bind_group", "create_compute_pipeline"):
        monkeypatch.setattr(device.wgpu, name, None, raising=False)
    submit, start = gf.Graph.submit, Readback.start
    monkeypatch.setattr(gf.Graph, "submit", lambda graph, *given: replays.append(graph) or submit(graph, *given))
    monkeypatch.setattr(Readback, "start", lambda *given: reads.append(given[3]) or start(*given))
    list(stream)
    assert len(set(replays)) == 1
    assert reads == [4] * len(replays)


def test_the_next_token_is_queued_before_this_one_is_read(model, monkeypatch):
    events, decode = [], runner.Runner.run

    def logged(*arguments):
        events.append("queue")
        result = decode(*arguments)
        return lambda: events.append("read") or result()

    monkeypatch.setattr(runner.Runner, "run", logged)
    model.generate(PROMPT, max_tokens=4, ignore_eos=True)
    assert events == ["queue", "read", "queue", "queue", "read", "queue", "read", "read"]


@pytest.mark.parametrize("count", [2, 3, 9])
def test_the_decode_rate_is_that_of_whole_steps(count, model, monkeypatch):
    """On a clock that advances a second as each step is queued."""
    steps, decode = [], runner.Runner.run
    monkeypatch.setattr(runner.Runner, "run", lambda *given: steps.append(1) or decode(*given))
    monkeypatch.setattr(generation, "time", types.SimpleNamespace(perf_counter=steps.__len__))
    stats = model.generate(PROMPT, max_tokens=count, ignore_eos=True).stats
    assert (stats.prefill_seconds, stats.decode_seconds, stats.decode_steps) == (1, count - 1, count - 1)


@pytest.mark.parametrize("call", ["logits", "generate"])
def test_a_hook_cannot_use_its_own_model(call, model):
    expected = model.generate(PROMPT, max_tokens=5)

    def hook(ids, logits):
        with pytest.raises(gf.StateError, match="logits_hook"):
            getattr(model, call)([1, 2, 3])

    assert model.generate(PROMPT, max_tokens=5, logits_hook=hook) == expected


@pytest.mark.parametrize("name", ["llama", "gemma4 edge", "qwen3.5"])
@pytest.mark.large
def test_chunks_small_bindings_and_small_submits_keep_the_logits(name, tiny, small_device, monkeypatch):
    ids, submits = np.arange(250) % 199, []
    expected, submit = oracle_logits(tiny(name)[1], ids), small_device.wgpu.queue.submit
    model = gf.load(tiny(name)[0], device=small_device)
    assert model.engine.runner.step_tokens < 100
    monkeypatch.setattr(small_device, "work_budget", 3 << 20)
    monkeypatch.setattr(small_device.wgpu.queue, "submit", lambda buffers: submits.append(1) or submit(buffers))
    assert_close(model.logits(ids), expected, 3e-3)
    assert len(submits) > 25
    assert model.generate(ids, max_tokens=1).tokens == [expected[-1].argmax()]


def test_one_seed_gives_one_text(model, tiny):
    options = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 20, "ignore_eos": True}
    first = model.generate("Hello", seed=1, **options)
    assert first == gf.load(tiny("llama")[0]).generate("Hello", seed=1, **options)
    assert first.text == "".join(model.stream("Hello", seed=1, **options))
    others = [model.generate("Hello", seed=seed, **options).tokens for seed in (1 + 2**32, None, None)]
    assert len({tuple(each) for each in [first.tokens, *others]}) == 4


def test_defaults_come_from_the_checkpoint(folder, model):
    edit_json(
        folder / "generation_config.json", do_sample=True, temperature=2.0, top_k=9, top_p=0.8, repetition_penalty=1.3
    )
    options, sampled = {"seed": 3, "max_tokens": 12}, gf.load(folder)
    assert sampled.generate(PROMPT, **options) == model.generate(
        PROMPT, temperature=2, top_k=9, top_p=0.8, repetition_penalty=1.3, **options
    )
    assert sampled.generate(PROMPT, temperature=0, repetition_penalty=1, **options) == model.generate(PROMPT, **options)


def test_every_named_end_token_stops(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 106])
    edit_json(folder / "config.json", eos_token_id=9)
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|im_start|>"})
    model = gf.load(folder)
    for end in (1, 106, 9, START):
        completion = model.generate(PROMPT, logits_hook=forcing([40, end]), max_tokens=5)
        assert (completion.tokens, completion.finish_reason) == ([40], "stop")
    assert model.generate(PROMPT, logits_hook=forcing([1, 9]), max_tokens=2, ignore_eos=True).tokens == [1, 9]


@pytest.mark.parametrize(
    ("said", "stop", "expected", "reason"),
    [
        ("one two three", "o t", "one tw", "stop"),
        ("aaab", ["aab", "x"], "a", "stop"),
        ("nearly sto", "stop", "nearly sto", "length"),
        ("é😀日本", "本", "é😀日", "stop"),
        ("é😀\ufffd日本", None, "é😀\ufffd日本", "length"),
    ],
)
def test_stop_strings_and_whole_characters(said, stop, expected, reason, model):
    tokens = model.tokenizer.encode(said)
    stream = model.stream(PROMPT, stop=stop, max_tokens=len(tokens), logits_hook=forcing(tokens))
    assert "".join(stream) == stream.completion.text == expected
    assert stream.completion.finish_reason == reason


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("thinking", [False, True], ids=["as it was said", "respelled"])
def test_a_new_turn_prefills_only_what_is_new(name, thinking, tiny):
    model, messages = gf.load(tiny(name)[0]), [{"role": "user", "content": "A first question, longer than the window."}]
    answer = [*model.tokenizer.encode("Yes."), END]
    first = model.chat(messages, logits_hook=forcing(answer), enable_thinking=thinking)
    unchanged = (
        len(model.tokenizer.encode_chat(messages, add_generation_prompt=False))
        if thinking
        else first.stats.prompt_tokens + 4
    )
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And?"}]
    for at_least in (unchanged, first.stats.prompt_tokens):  # the second is a retry
        seen = []
        second = model.chat(messages, max_tokens=3, logits_hook=lambda _, logits, seen=seen: seen.append(logits.copy()))
        assert at_least <= second.stats.cached_tokens < second.stats.prompt_tokens
        assert_close(seen[0], oracle_logits(tiny(name)[1], model.tokenizer.encode_chat(messages))[-1], 3e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_streams_interleave_with_other_calls(name, tiny):
    model, options = gf.load(tiny(name)[0]), {"max_tokens": 50, "ignore_eos": True, "temperature": 1.0, "seed": 1}
    expected = [model.generate(prompt, **options) for prompt in ("one", "two")]
    streams, abandoned = [model.stream(prompt, **options) for prompt in ("one", "two")], model.stream("three")
    next(abandoned)
    for index, _ in enumerate(zip(*streams, strict=False)):
        if index == 3:
            model.logits(PROMPT)
    for stream in streams:
        list(stream)
    assert [stream.completion for stream in streams] == expected
    assert len(abandoned.completion.tokens) < 40


def test_threads_share_a_model(model):
    prompts, results = [f"prompt {index}" for index in range(6)], {}
    threads = [
        threading.Thread(target=lambda p=p: results.update({p: model.generate(p, max_tokens=25)})) for p in prompts
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {prompt: model.generate(prompt, max_tokens=25) for prompt in prompts}


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize("method", ["run", "copy"])
def test_ctrl_c_after_work_was_queued(name, method, tiny, monkeypatch):
    model, original = gf.load(tiny(name)[0]), getattr(runner.Runner, method)
    expected = gf.load(tiny(name)[0]).generate(PROMPT * 2, max_tokens=8)
    model.generate([*PROMPT, 1, 2] if name == "llama" else PROMPT, max_tokens=1)

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.Runner, method, interrupted)
        model.generate(PROMPT * 2, max_tokens=8)
    assert model.generate(PROMPT * 2, max_tokens=8) == expected


def test_token_ids_need_no_tokenizer(folder, model):
    (folder / "tokenizer.json").unlink()
    bare = gf.load(folder)
    assert bare.generate(np.array(PROMPT), max_tokens=4).tokens == model.generate(PROMPT, max_tokens=4).tokens
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        bare.generate("text")


def test_the_context(tmp_path, tiny):
    tiny_model("llama", tmp_path, max_position_embeddings=131072)
    assert gf.load(tiny("llama")[0]).context == 256
    assert gf.load(tmp_path).context == 32768
    model = gf.load(tmp_path, context=10)
    assert (len(model.generate(PROMPT, ignore_eos=True).tokens), model.generate(PROMPT, max_tokens=0).tokens) == (6, [])
    for call in (model.generate, model.logits, model.stream):
        with pytest.raises(ValueError, match=r"context of 10 tokens.*got 12 tokens"):
            call(PROMPT * 3)
    with pytest.warns(UserWarning, match="trained on 256 tokens"):
        gf.load(tiny("llama")[0], context=300)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "at least one token"),
        ([1, 999], {}, "from 0 to 259, got 1 to 999"),
        ([-1], {}, "from 0 to 259"),
        ([1.5], {}, "token ids"),
        ("\ud800", {}, "valid Unicode"),
        (PROMPT, {"temperature": -1}, "temperature"),
        (PROMPT, {"top_p": 1.5}, "top_p"),
        (PROMPT, {"top_k": 0.5}, "top_k"),
        (PROMPT, {"max_tokens": -1}, "max_tokens"),
        (PROMPT, {"stop": [""]}, "stop"),
        (PROMPT, {"beams": 2}, "beams"),
        (PROMPT, {"logprobs": -1}, "logprobs"),
        (PROMPT, {"presence_penalty": 3}, "presence_penalty"),
        (PROMPT, {"logit_bias": {260: 1}}, "each token in logit_bias"),
        (PROMPT, {"logit_bias": {1: 101}}, "logit_bias"),
        (PROMPT, {"stop_token_ids": [999]}, "stop_token_ids"),
        (PROMPT, {"enable_thinking": True}, "needs messages"),
        (PROMPT, {"logits_hook": lambda ids, logits: logits[:3]}, "logits_hook"),
        (PROMPT, {"logits_hook": lambda ids, logits: logits * np.nan}, "finite"),
        ([{"role": "user"}], {}, "role and content"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "cannot see images"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "only parts of text or images"),
    ],
)
def test_errors_leave_the_model_usable(prompt, options, words, model):
    with pytest.raises(gf.Error, match=words):
        model.generate(prompt, **options)
    assert len(model.generate(PROMPT, max_tokens=2).tokens) == 2

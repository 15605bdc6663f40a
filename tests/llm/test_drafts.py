"""Speculative decoding changes the speed alone."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from gpuffn.engine import drafts
from tests.support.tiny_models import oracle_logits, tiny_model

PROMPT = [5, 6, 7, 8] * 3
SAMPLED = {"temperature": 0.7, "top_k": 4, "seed": 3, "frequency_penalty": 0.1, "repetition_penalty": 1.05}


@pytest.fixture
def near(folder):
    """A model that often agrees with the tiny Llama."""
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    weights["lm_head.weight"] += rng.normal(0, 0.03, weights["lm_head.weight"].shape).astype(np.float32)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def never_backing_off(monkeypatch):
    monkeypatch.setattr(drafts, "_ALLOWANCE", 100)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma3", marks=pytest.mark.large), "phi3 long"])
@pytest.mark.parametrize("options", [{}, SAMPLED, {"logit_bias": {5: 5, 6: 5}}], ids=["greedy", "sampled", "looping"])
def test_the_same_tokens(name, options, tiny, near, never_backing_off):
    options = options | {"max_tokens": 50, "ignore_eos": True, "logprobs": 1}
    expected = gf.load(tiny(name)[0]).generate(PROMPT, **options)
    for draft in ("prompt", near, tiny(name)[0]):
        got = gf.load(tiny(name)[0], draft=draft).generate(PROMPT, **options)
        assert got == expected
        assert [each.logprob for each in got.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=2e-3
        )
        assert got.stats.accepted_tokens <= got.stats.drafted_tokens
        assert got.stats.accepted_tokens > 0 or draft == near or (draft == "prompt" and "logit_bias" not in options)


def test_the_same_distribution(tiny, near, never_backing_off):
    """Of the first two tokens. The second is drafted."""
    model, count = gf.load(tiny("llama")[0], draft=gf.load(near)), 600
    options = {"temperature": 1.0, "top_k": 5, "max_tokens": 3}
    each = [{"seed": seed} for seed in range(count)]
    completions = model.generate_batch([PROMPT] * count, each=each, max_batch=4, ignore_eos=True, **options)
    drafted, accepted = (
        sum(getattr(each.stats, name) for each in completions) for name in ("drafted_tokens", "accepted_tokens")
    )
    assert 0.3 * count < accepted < drafted == count

    def chances(ids):
        logits = oracle_logits(tiny("llama")[1], ids)[-1].astype(float)
        top = np.argsort(-logits)[:5]
        return dict(zip(top.tolist(), scipy.special.softmax(logits[top]), strict=True))

    pairs = {(a, b): p * q for a, p in chances(PROMPT).items() for b, q in chances([*PROMPT, a]).items()}
    drawn = [tuple(each.tokens[:2]) for each in completions]
    assert (
        scipy.stats.chisquare([drawn.count(pair) for pair in pairs], count * np.array([*pairs.values()])).pvalue > 0.001
    )


def test_an_end_token_or_a_stop_string_among_the_drafts(tiny, model, never_backing_off):
    drafting, tokens = gf.load(tiny("llama")[0], draft=model), model.generate(PROMPT, max_tokens=12).tokens
    for options in [*({"stop_token_ids": [token]} for token in tokens[2:7]), {"max_tokens": 7}]:
        assert drafting.generate(PROMPT, **options) == model.generate(PROMPT, **options)


def test_it_backs_off_where_drafts_do_not_pay(tiny):
    options = {"max_tokens": 200, "ignore_eos": True}
    wrong = gf.load(tiny("llama")[0], draft=tiny("qwen2")[0]).generate(PROMPT, **options).stats
    assert 0 < wrong.drafted_tokens <= 6
    looping = gf.load(tiny("llama")[0], draft="prompt").generate(PROMPT, logit_bias={5: 100}, **options).stats
    assert looping.accepted_tokens > 170


def test_what_cannot_draft_is_refused(tiny, tmp_path):
    for source, draft in [("qwen3.5", "prompt"), ("qwen3.5", tiny("llama")[0]), ("llama", tiny("qwen3.5")[0])]:
        with pytest.raises(gf.UnsupportedError, match="wound back"):
            gf.load(tiny(source)[0], draft=draft)
    tiny_model("llama", tmp_path, vocab_size=300)
    assert gf.load(tiny("llama")[0], draft=tmp_path).generate(PROMPT, max_tokens=9).stats.drafted_tokens  # only padded
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(gf.ArgumentError, match="must have the vocabulary"):
        gf.load(tiny("llama")[0], draft=tmp_path)

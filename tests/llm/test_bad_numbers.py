"""NaN, and values that the cache cannot hold, never read as an answer."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpuffn as gf

PROMPT = [5, 6, 7, 8]


def edited(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return gf.load(folder)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj", "up_proj", "lm_head"])
def test_one_bad_weight(name, value, folder, schedules):
    def edit(weights):
        weights[next(key for key in weights if name in key)][3, 5] = value

    model = edited(folder, edit)
    if np.isnan(value):
        assert np.isnan(model.logits(PROMPT)[-1]).any()
    if np.isnan(value) or name != "lm_head":  # there, minus infinity only bans a token
        for options in ({}, {"temperature": 1.0, "top_k": 5}, {"logits_hook": lambda _, logits: np.nan_to_num(logits)}):
            with pytest.raises(gf.NumericalError):
                model.generate(PROMPT, max_tokens=3, **options)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5"])
def test_a_nan_fails_its_own_sequence_alone(name, tiny, tmp_path):
    def edit(weights):
        embedding = next(key for key in weights if "embed_tokens" in key)
        weights["lm_head.weight"] = weights.get("lm_head.weight", weights[embedding]).copy()
        weights[embedding][99, 0] = np.nan

    model = edited(shutil.copytree(tiny(name)[0], tmp_path / "model"), edit)
    prompts = [PROMPT, [*PROMPT, 99, 1], PROMPT[:2], [99], PROMPT]
    expected = [gf.load(tiny(name)[0]).generate(prompt, max_tokens=4) for prompt in prompts[::2]]
    results = model.generate_batch(prompts, max_tokens=4, max_batch=2, return_errors=True)
    assert results[::2] == expected
    assert [type(each) for each in results[1::2]] == [gf.NumericalError] * 2
    with pytest.raises(gf.NumericalError, match="NaN"):
        model.generate(prompts[1])
    assert model.generate(PROMPT, max_tokens=4) == expected[0]


@pytest.mark.parametrize(("up", "down"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_an_overflow_of_the_cache_is_named(up, down, folder, schedules):
    def edit(weights):
        for key, values in weights.items():
            values *= 1e5 if up in key else 1e-5 if down in key else 1

    model = edited(folder, edit)
    for call in (model.logits, model.generate):
        with pytest.raises(gf.NumericalError, match="overflows the f16 cache"):
            call(PROMPT)

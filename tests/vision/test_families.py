"""Each family's images, against transformers' processor and model."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from tests.support import assert_close, set_family
from tests.support.towers.common import answered, picture, user
from tests.vision.conftest import FAMILY_OF

pytestmark = pytest.mark.parametrize("variant", FAMILY_OF)
CHAT = [
    user(picture(53, 37), "What is this? "),
    {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
    user("And these: ", picture(19, 71), picture(90, 88), " which is larger?"),
]


def test_several_images_give_transformers_logits(variant, seeing):
    folder, oracle = seeing(variant)
    logits, completion = answered(gf.load(folder), CHAT)
    assert completion.stats.prompt_tokens == oracle.inputs(CHAT)["input_ids"].shape[1]
    assert_close(logits, oracle.logits(CHAT), 3e-3)


@pytest.mark.large
def test_a_gpus_schedules_and_steps_that_cut_the_images(variant, seeing, device, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    folder, oracle = seeing(variant)
    model = gf.load(folder, precision="exact")
    spans = model.prepare(CHAT, {}).images.spans
    step_tokens = max(span.tile.tokens for span in spans) + 3 if model.decoder.sees_images_whole else 13
    model.engine.set_limits(model.engine.limits._replace(step_tokens=step_tokens))
    assert_close(answered(model, CHAT)[0], oracle.logits(CHAT), 3e-3)


@pytest.mark.large
def test_a_gguf_with_its_mmproj(variant, seeing, tmp_path):
    folder, oracle = seeing(variant)
    write_gguf(folder, tmp_path / "tiny-f32.gguf", "f32")
    FAMILY_OF[variant].write_mmproj(folder, tmp_path / "mmproj-tiny-f32.gguf")
    assert_close(answered(gf.load(tmp_path / "tiny-f32.gguf"), CHAT)[0], oracle.logits(CHAT), 3e-3)


def test_images_of_any_size_get_the_processors_tokens(variant, seeing):
    folder, oracle = seeing(variant)
    model = gf.load(folder)
    sizes = [(1, 1), (2, 150), (150, 2), *np.random.default_rng(0).integers(4, 300, (25, 2)).tolist()]
    for size in sizes:
        messages = [user("a", picture(*size), "b")]
        generation = model.prepare(messages, {})
        expected = oracle.inputs(messages)["input_ids"][0].tolist()
        for span in generation.images.spans:
            expected[span.start : span.stop] = generation.history[span.start : span.stop]
        assert generation.history == expected, size

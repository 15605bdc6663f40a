"""What Gemma 4's towers need beyond the tests of every family."""

import json
import shutil

import numpy as np
import pytest
import transformers

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from tests.support.towers.common import picture, user
from tests.support.towers.gemma4 import PATCHES, write_mmproj


def changed(source, folder, file, section, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    values = json.loads((folder / file).read_bytes())
    values[section] |= settings
    (folder / file).write_text(json.dumps(values), encoding="utf-8")
    return folder


def spans_of(model, image):
    return model.prepare([user(image)], {}).images.spans


def test_pixels_are_the_processors(seeing):
    model = gf.load(seeing("gemma4")[0])
    processor = transformers.Gemma4ImageProcessorPil(**PATCHES)
    translucent = picture(40, 31)
    translucent.putalpha(picture(40, 31, seed=1).convert("L"))
    # The two strips are too thin for one token across, at their own shape.
    for image in (picture(53, 37), picture(301, 407), picture(900, 2), picture(3, 1000), translucent):
        (span,) = spans_of(model, image)
        theirs = processor(image, return_tensors="np")
        side = PATCHES["patch_size"]
        grid = span.read_pixels().reshape(span.tile.height // side, side, -1, side, 3)
        places = theirs["image_position_ids"][0]
        is_real = places[:, 0] >= 0
        columns, rows = places[is_real].T
        assert span.tile.tokens == theirs["num_soft_tokens_per_image"][0]
        ours = grid[rows, :, columns].reshape(len(rows), -1)
        np.testing.assert_allclose(ours, theirs["pixel_values"][0][is_real], atol=0.01)


@pytest.mark.parametrize(
    ("variant", "file", "section", "key", "value"),
    [
        ("gemma4-unified", "processor_config.json", "image_processor", "max_soft_tokens", 1120),
        ("gemma4", "processor_config.json", "image_processor", "pooling_kernel_size", 3),
        ("gemma4", "config.json", "vision_config", "hidden_activation", "silu"),
        ("gemma4", "config.json", "vision_config", "rope_parameters", {"rope_type": "yarn"}),
        ("gemma4-edge", "config.json", "text_config", "pad_token_id", 5),
    ],
)
def test_settings_that_are_refused(variant, file, section, key, value, seeing, tmp_path):
    model = gf.load(changed(seeing(variant)[0], tmp_path, file, section, **{key: value}))
    with pytest.raises(gf.Error, match="positions are too few" if key == "max_soft_tokens" else key):
        spans_of(model, picture(8, 8))


def test_the_processor_sets_the_number_of_tokens(seeing, tmp_path):
    folder = changed(seeing("gemma4")[0], tmp_path, "processor_config.json", "image_processor", max_soft_tokens=70)
    assert spans_of(gf.load(folder), picture(100, 70))[0].tile.tokens == 70


@pytest.mark.parametrize(("variant", "attention"), [("gemma4", None), ("gemma4-edge", "vision")])
def test_a_gguf_keeps_attention_that_its_sizes_do_not_imply(variant, attention, seeing, tmp_path):
    source = seeing(variant)[0]
    folder = changed(source, tmp_path / "hf", "config.json", "text_config", use_bidirectional_attention=attention)
    write_gguf(folder, tmp_path / "first.gguf", "f32")
    write_gguf(tmp_path / "first.gguf", tmp_path / "second.gguf", "f32")
    write_mmproj(source, tmp_path / "mmproj.gguf")
    model = gf.load(tmp_path / "second.gguf")
    assert model.sees_images
    assert model.decoder.sees_images_whole == bool(attention)


def test_an_image_that_is_seen_whole_must_fit_a_step(seeing, monkeypatch):
    monkeypatch.setattr("gpuffn.engine.runner.STEP_TOKENS", 256)
    assert gf.load(seeing("gemma4-edge")[0]).sees_images
    with pytest.raises(gf.ArgumentError, match="an image must take at most 256 tokens"):
        gf.load(seeing("gemma4")[0]).chat([user(picture(20, 20))])

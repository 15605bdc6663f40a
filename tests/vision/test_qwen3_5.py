"""What is Qwen3.5's own: its resizing, its grid of positions, its recurrent state, and the settings that it refuses."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from gpuffn.export.writer import write_gguf
from gpuffn.llm.tower_plan import TowerPlan
from gpuffn.models import qwen3_5
from gpuffn.models.registry import open_checkpoint
from gpuffn.models.towers import find_tower
from tests.support import assert_close, tools
from tests.support.tiny_models import edit_json
from tests.support.towers.common import answered, picture, user
from tests.support.towers.qwen3_5 import ROPE, build, write_mmproj

CAT = picture(53, 37)
DOG = picture(19, 71)
CHAT = [user(CAT, "What is this?")]


@pytest.fixture(scope="module")
def model(seeing):
    return gf.load(seeing("qwen3.5")[0])


@pytest.fixture
def folder(seeing, tmp_path):
    """A copy, which a test may change."""
    return shutil.copytree(seeing("qwen3.5")[0], tmp_path / "copy")


def edit_section(folder, section, **changes):
    path = folder / "config.json"
    edit_json(path, **{section: json.loads(path.read_bytes())[section] | changes})


def only_span(model, image):
    (span,) = model.prepare([user(image)], {}).images.spans
    return span


def test_experts_and_a_tower_that_works_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(qwen3_5, "_PATCHES_AT_ONCE", 50)
    oracle = build("qwen3.5 moe", tmp_path)
    assert_close(answered(gf.load(tmp_path), CHAT)[0], oracle.logits(CHAT), 3e-3)


@pytest.mark.parametrize("size", [(3, 5), (52, 44), (400, 2), (301, 211)])
def test_pixels_are_the_processors(size, seeing, model):
    image = picture(*size)
    image.putalpha(picture(*size, seed=1).convert("L"))
    processor = seeing("qwen3.5")[1].processor.image_processor
    ours, rows, columns = processor.patchify(only_span(model, image).read_pixels().transpose(2, 0, 1), 4, 2, 2)
    expected = processor(image)
    assert [1, rows, columns] == expected["image_grid_thw"][0].tolist()
    assert_close(ours, expected["pixel_values"], 1e-2)


def test_an_extreme_aspect_ratio_is_refused(model):
    with pytest.raises(gf.ArgumentError, match="at most 200 times its shorter one, got 2 × 401 pixels"):
        model.chat([user(picture(2, 401))])


def test_other_sections_would_fail_these_tests(seeing, monkeypatch):
    oracle = seeing("qwen3.5")[1]
    expected = oracle.logits(CHAT)
    start, rows, columns = ROPE["mrope_section"]
    for wrong in [11, 11, 10], [start, columns, rows]:
        monkeypatch.setattr(oracle.model.model.language_model.rotary_emb, "mrope_section", wrong)
        with pytest.raises(AssertionError):
            assert_close(oracle.logits(CHAT), expected, 2 * 3e-3)


def test_a_second_turn_resumes_from_the_state_after_the_image(seeing, model):
    _, first = answered(model, CHAT)
    messages = [*CHAT, {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}, user(DOG, "And this?")]
    logits, second = answered(model, messages)
    assert model.prepare(CHAT, {}).images.spans[0].stop <= second.stats.cached_tokens <= first.stats.prompt_tokens
    assert_close(logits, seeing("qwen3.5")[1].logits(messages), 3e-3)


def test_the_real_template_with_images_from_a_user_and_a_tool(seeing):
    path = tools.TEMPLATES / "Qwen3.5-4B.jinja"
    if not path.exists():
        pytest.skip("the real templates are not beside the checkout")
    folder, oracle = seeing("qwen3.5")
    call = {"id": "call_0", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        user(CAT, " Which is larger? "),
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}], "tool_calls": [call]},
        user("Here: ", DOG) | {"role": "tool", "tool_call_id": "call_0"},
    ]
    template = path.read_text(encoding="utf-8")
    expected = oracle.processor.apply_chat_template(messages, template, add_generation_prompt=True, tokenize=True)
    assert gf.load(folder, chat_template=template).prepare(messages, {}).history == expected[0]


def test_a_checkpoint_as_it_is_released(folder):
    save_file(
        load_file(folder / "model.safetensors") | {"mtp.fc.weight": np.zeros((4, 4), np.float32)},
        folder / "model.safetensors",
    )
    edit_section(folder, "vision_config", deepstack_visual_indexes=[], rope_parameters=None)
    (folder / "processor_config.json").unlink()
    limits = {"size": {"shortest_edge": 64, "longest_edge": 640}, "min_pixels": 1280, "max_pixels": 6400}
    edit_json(folder / "preprocessor_config.json", patch_size=4, merge_size=2, **limits)
    model = gf.load(folder)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    for size in (5, 9), (300, 200):
        assert 4 * only_span(model, picture(*size)).tile.tokens == processor(picture(*size))["image_grid_thw"].prod()


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("vision_config", "deepstack_visual_indexes", [1]),
        ("vision_config", "hidden_act", "silu"),
        ("text_config", "rope_parameters", ROPE | {"mrope_interleaved": False}),
    ],
)
def test_a_tower_with_other_maths_is_refused(section, key, value, folder):
    edit_section(folder, section, **{key: value})
    with pytest.raises(gf.Error, match=r" = .* is not implemented"):
        gf.load(folder).chat(CHAT)


def test_an_mmproj_as_the_converter_writes_it(seeing, tmp_path):
    folder, _ = seeing("qwen3.5")
    write_gguf(folder, path := tmp_path / "tiny.gguf", "f32")
    write_mmproj(folder, tmp_path / "mmproj.gguf", limits=False)
    assert only_span(gf.load(path), picture(9, 9)).tile[:2] == (256, 256)
    write_mmproj(folder, tmp_path / "mmproj.gguf", deepstack=True)
    with pytest.raises(gf.Error, match="deepstack"):
        gf.load(path).chat(CHAT)


def test_memory_is_linear_in_the_patches(folder, model):
    (folder / "processor_config.json").unlink()
    edit_json(folder / "preprocessor_config.json", max_pixels=1 << 24)
    plan = TowerPlan(find_tower(open_checkpoint(folder), model.decoder, 512), None)
    assert 2 < sum(plan.scratch_buffers(16384)) / sum(plan.scratch_buffers(4096)) <= 4

"""Vision towers of real widths, and the steps that read their images."""

import pytest
import torch
import transformers

import gpuffn as gf
from gpuffn.kernels.kv_cache import Heads
from gpuffn.verify import steps
from tests.drivers.compiler import GPU
from tests.drivers.test_models import assert_within_bounds
from tests.support.towers import common, gemma3, gemma4, qwen3_5

pytestmark = pytest.mark.drivers

# Each has one layer. SmolVLM's tower is Gemma 3's SigLIP with a narrower head.
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 1, "num_attention_heads": 16}
TOWERS = {
    "gemma3": (gemma3, SIGLIP | {"image_size": 896, "patch_size": 14}, {"size": {"height": 896, "width": 896}}),
    "gemma4": (
        gemma4,
        {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 1, "head_dim": 72, "patch_size": 16}
        | {"num_attention_heads": 16, "num_key_value_heads": 16},
        {"patch_size": 16},
    ),
    "qwen3.5": (
        qwen3_5,
        {"hidden_size": 1152, "intermediate_size": 4304, "depth": 1, "num_heads": 16, "patch_size": 16},
        {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
    ),
}


@pytest.mark.parametrize("variant", TOWERS)
def test_a_tower_and_its_images_steps(variant, device, compiled, tmp_path):
    family, sizes, processing = TOWERS[variant]
    tiny, processor = family.build(variant, tmp_path)
    tiny.config.vision_config.update(sizes)
    vars(processor.image_processor).update(processing)
    transformers.AutoModelForImageTextToText.from_config(tiny.config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    before = len(compiled)
    model = gf.load(tmp_path, device=device, progress=False)
    model.chat([common.user(common.picture(900, 700), "What is this?")], max_tokens=2, ignore_eos=True)
    assert_within_bounds(compiled[before:], "matmul/")


@pytest.mark.parametrize(
    ("size", "group", "images"),
    [(128, 2, {"looks_ahead": True}), (256, 2, {"looks_ahead": True}), (256, 4, {"sections": (11, 11, 10)})],
)
def test_attention_over_images(size, group, images, device, compiled):
    before = len(compiled)
    for precision in ("exact", "fast") if GPU == "navi31" else ("exact",):
        for length, tokens in [(70, 40), (300, 40)]:
            with pytest.raises(gf.DeviceError, match="wrong result"):  # Nothing is computed here.
                steps.attention(
                    device, Heads(2 * group, 2, size, 1.0), length, tokens, normed=True, precision=precision, **images
                )
    assert_within_bounds(compiled[before:], "attention/")

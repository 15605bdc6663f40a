import gc
import json

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.limits import CacheSizing
from gpuffn.nn.cache import Group
from tests.support import SMOLLM2, decode_labels, llama_cpp, run_cli
from tests.support.tiny_models import MODELS, tiny_model


@pytest.mark.parametrize(
    ("name", "quantize", "context"), [*((name, None, 40) for name in MODELS), ("llama", "q8_0", 600)]
)
@pytest.mark.filterwarnings("ignore:.*was trained on")
@pytest.mark.large
def test_the_estimate_is_within_5_percent_after_a_full_context(name, quantize, context, tiny, device):
    folder, estimate = tiny(name)[0], gf.estimate_memory(tiny(name)[0], quantize=quantize, context=context)
    gc.collect()  # what earlier tests left in tracebacks
    before = device.allocated_bytes
    model = gf.load(folder, quantize, context)
    assert len(model.generate([1, 2, 3], ignore_eos=True).tokens) == context - 3
    assert device.allocated_bytes - before == pytest.approx(estimate.total, rel=0.05)
    assert estimate.total == estimate.weights + estimate.kv_cache + estimate.scratch
    del model
    assert device.allocated_bytes == before


def test_the_parts_of_a_real_model():
    estimate = gf.estimate_memory(llama_cpp.smollm2_folder(), context=1008)
    assert estimate.weights == pytest.approx(134_515_008 * 2, rel=1e-3)
    assert estimate.kv_cache == 30 * 2 * 3 * 64 * 1008 * 2
    several = gf.estimate_memory(llama_cpp.smollm2_folder(), context=1000, cache_dtype="q8_0", sequences=3)
    assert several.kv_cache == 3 * estimate.kv_cache * 17 // 32


def test_windowed_layers_keep_only_their_windows():
    """In Gemma 3 4B's shape."""
    groups = {Group("full"): 5, Group("windowed", 1024): 29}
    sizing = CacheSizing({group: layers * 16 * 2 * 4 * 256 * 2 for group, layers in groups.items()}, 512)
    assert sizing.nbytes(sizing.blocks(1, 32768)) < 34 * 32768 * 2 * 4 * 256 * 2 / 3


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_the_cache_follows_use(name, tmp_path, device):
    tiny_model(name, tmp_path, max_position_embeddings=32768)
    model = gf.load(tmp_path)
    model.generate([1, 2], max_tokens=2)
    labels, cache, planned = decode_labels(model), model.engine.runner.cache, model.plan.estimate(3000).kv_cache
    assert cache.nbytes <= model.plan.estimate(1024).kv_cache
    model.generate(np.arange(3000) % 251, max_tokens=2)
    assert planned <= cache.nbytes <= model.plan.estimate(4096).kv_cache
    assert model.plan.estimate().kv_cache < 32768 / 16 * model.plan.estimate(16).kv_cache / 3
    assert decode_labels(model) == labels


def test_a_hub_id_needs_no_weights_and_no_adapter(tmp_path):
    arguments = "plan", SMOLLM2, "--quantize", "q8_0", "--budget", "200MB", "--json"
    done = run_cli(*arguments, HF_HUB_CACHE=str(tmp_path), GPUFFN_ADAPTER="no such adapter")
    report, folder = json.loads(done.stdout), llama_cpp.smollm2_folder()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1e6
    assert report["total"] == gf.estimate_memory(folder, quantize="q8_0").total
    longest = report["longest_context"]
    fits, over = (gf.estimate_memory(folder, quantize="q8_0", context=each).total for each in (longest, longest + 1))
    assert fits <= 200e6 < over


def test_the_report_as_text(tiny):
    folder = tiny("llama")[0]
    assert "256 tokens, which is the model's own limit" in run_cli("plan", folder, "--budget", "8GB").stdout
    done = run_cli("plan", folder, "--budget", "1 KiB")
    assert ("does not fit" in done.stdout, done.returncode) == (True, 1)
    assert "--budget must be a size" in run_cli("plan", folder, "--budget", "lots").stderr

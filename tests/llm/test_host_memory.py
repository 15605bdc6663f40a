"""Weights in the host's memory. A software adapter has no other, but it runs the same copies and dispatches."""

import collections
import contextlib
import dataclasses
import gc
import json

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.cli import app
from gpuffn.formats.table import FORMATS
from gpuffn.llm import dry_run
from gpuffn.llm.loading import make_plan
from gpuffn.runtime.commands import Copy
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.weight import WeightBuffer
from tests.support import assert_close, decode_labels, set_family
from tests.support.qwen3_30b import CHOSEN, EXPERTS, write_qwen3_30b
from tests.support.tiny_encoders import tiny_embedder
from tests.support.tiny_models import oracle_logits

IDS = np.arange(40) * 7 % 251
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(autouse=True)
def needs_host_buffers(device):
    if not device.has_host_buffers:
        pytest.skip("the device cannot put a buffer in host memory")


def limits(folder, context=None):
    """Ever lower values of `gpu_memory`, each of which moves more weights, until no more can move."""
    plan = make_plan(folder, like=gf.default_device())
    total = plan.estimate(context).total
    found = []
    with contextlib.suppress(gf.OutOfMemoryError):
        while True:
            total = plan.estimate(plan.keep_within(total - 1, context)).total
            found.append(total)
    return found


def moved_names(model):
    return [weight.name for weight in model.plan.moved]


@pytest.mark.parametrize(("name", "step"), [("qwen3 moe", 2), ("llama3", 2), ("gpt-oss", 99)])
def test_any_share_gives_the_same_logits(name, step, tiny, device):
    folder, oracle = tiny(name)
    whole = gf.load(folder, context=48)
    logits = whole.logits(IDS)
    tokens = whole.generate(IDS, max_tokens=3, **GREEDY).tokens
    assert_close(logits, oracle_logits(oracle, IDS), 3e-3)
    for limit in limits(folder, context=48)[::-step]:
        gc.collect()
        before = device.host_bytes
        with gf.load(folder, context=48, gpu_memory=limit) as model:
            assert device.host_bytes - before == model.plan.estimate(48).host > 0
            np.testing.assert_array_equal(model.logits(IDS), logits)
            assert model.generate(IDS, max_tokens=3, **GREEDY).tokens == tokens
            assert decode_labels(model) == decode_labels(whole)
        assert device.host_bytes == before


def test_the_schedules_of_a_gpu_on_quantized_experts(tiny, device, monkeypatch):
    set_family(monkeypatch, device, "hardware", packed_dot=True)
    folder = tiny("qwen3 moe")[0]
    options = {"quantize": "q8_0", "context": 48}
    whole = gf.load(folder, **options)
    model = gf.load(folder, gpu_memory=whole.plan.estimate(48).total - whole.plan.weights // 3, **options)
    got, expected = (each.generate(IDS, max_tokens=1, logprobs=5, **GREEDY) for each in (model, whole))
    assert got.logprobs == expected.logprobs


@pytest.mark.parametrize("dtype", ["q4_k", "iq3_s"])
def test_a_product_in_pieces_that_cross_its_parts(dtype, rng):
    device = gf.Device(limits={"max-storage-buffer-binding-size": 32 << 10})
    format = FORMATS[dtype]
    blocks = rng.integers(0, 60, (500, format.row_bytes(256)), np.uint8)  # Such bytes make finite scales.
    staging = (Memory(device, device.allocate(16 << 10), 16 << 10),)
    weight = WeightBuffer(device, format, (500, 256), staging)
    collections.deque(weight.fill(lambda start, stop: blocks[start:stop], 500))
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype.upper()]).astype(np.float64)
    for _ in range(3):  # The last one replays a trace.
        x = rng.standard_normal((20, 256), np.float32)
        assert_close(gf.linear(gf.tensor(x, device=device), weight).numpy(), x @ values.T)


def test_the_order_and_what_stays(tiny, device, capsys):
    folder = tiny("gemma4 moe")[0]
    gc.collect()
    before = device.host_bytes
    model = gf.load(folder, context=48, gpu_memory=limits(folder, context=48)[-1], progress=False)
    kinds = ["experts" if ".experts." in name else name.split(".")[0] for name in moved_names(model)]
    assert list(dict.fromkeys(kinds)) == ["experts", "layers", "embed_tokens"]  # Its table is also its head.
    assert not [name for name in moved_names(model) if "self_attn" in name or "router" in name]
    assert f"{device.host_bytes - before:,} bytes of its" in capsys.readouterr().err
    folder = tiny("llama")[0]
    model = gf.load(folder, context=48, gpu_memory=limits(folder, context=48)[-1])
    assert [name.split(".")[0] for name in moved_names(model)] == ["embed_tokens", *["layers"] * 6, "lm_head"]


def host_traffic(model, tokens):
    """The bytes that a step copies from the host's memory, and the labels of the dispatches that read it in place."""
    runner = model.engine.runner
    runner.grow(dict.fromkeys(runner.cache.sizes, 1))
    with runner.graphs.recorder() as recorder:
        runner.record(runner.shape(tokens, 1, 1, tokens), draws=True)
        commands = recorder.commands
        recorder.abort()
    copies = [each.source for each in commands if isinstance(each, Copy)]
    dispatches = [each for each in commands if not isinstance(each, Copy)]
    labels = {each.label for each in dispatches if any(bound.storage.on_host for bound in each.ranges)}
    return sum(source.size for source in copies if source.storage.on_host), labels


@pytest.mark.parametrize(
    ("name", "products", "weights"),
    [("qwen3 moe", {"experts_ffn", "experts_down"}, 6 * 32), ("llama", {"fused_ffn", "ffn_down"}, 96)],
)
def test_a_prompt_reads_each_weight_once_and_a_token_copies_none(name, products, weights, tiny):
    folder = tiny(name)[0]
    model = gf.load(folder, gpu_memory=limits(folder)[-1])
    assert host_traffic(model, 200) == (2 * 3 * 64 * weights * 4, {"embedding", "head"})
    assert host_traffic(model, 1) == (0, {"embedding", "head"} | products)


def test_a_model_that_fits_is_left_alone(tiny, capsys):
    folder = tiny("llama")[0]
    estimate = gf.estimate_memory(folder)
    capsys.readouterr()
    assert gf.estimate_memory(folder, gpu_memory=estimate.total) == estimate
    assert gf.load(folder, gpu_memory="1GB", progress=False).plan.estimate() == estimate
    assert (estimate.host, capsys.readouterr().err) == (0, "")


def test_the_limit_bounds_a_batch_and_a_draft(tiny, device):
    folder = tiny("llama")[0]
    prompts = [[index] * 40 for index in range(6)]
    expected = [each.tokens for each in gf.load(folder, context=48).generate_batch(prompts, max_tokens=3, **GREEDY)]
    limit = gf.estimate_memory(folder, context=48).total - 50_000
    gc.collect()
    before = device.allocated_bytes
    with gf.load(folder, context=48, gpu_memory=limit) as model:
        answers = model.generate_batch(prompts, max_tokens=3, cache_budget=1 << 30, **GREEDY)
        assert [each.tokens for each in answers] == expected
        assert device.allocated_bytes - before <= limit
    drafting = gf.load(folder, context=48, gpu_memory=2 * limit + 50_000, draft=folder)
    assert moved_names(drafting) == moved_names(model)
    assert not moved_names(drafting.draft)


def test_an_encoder(tmp_path):
    tiny_embedder("bert", tmp_path)
    model = gf.load(tmp_path, gpu_memory=gf.estimate_memory(tmp_path).total - 1)
    assert moved_names(model) == ["word_embeddings.weight"]
    np.testing.assert_array_equal(model.embed(["a b", "c"]), gf.load(tmp_path).embed(["a b", "c"]))


def test_refusals(tiny, device, monkeypatch):
    folder = tiny("llama")[0]
    total = gf.estimate_memory(folder).total
    examples = [{"text": "abc"}]
    with pytest.raises(gf.OutOfMemoryError, match="even with every weight that can move"):
        gf.load(folder, gpu_memory="1kB")
    for wrong in ("lots", 0, True, float("nan")):
        with pytest.raises(gf.Error, match="gpu_memory must be"):
            gf.load(folder, gpu_memory=wrong)
    with pytest.raises(gf.UnsupportedError, match="fine-tuning needs them all on the GPU"):
        gf.finetune(gf.load(folder, gpu_memory=total - 1), examples, steps=1)
    with pytest.raises(gf.OutOfMemoryError, match="does not fit"):
        gf.finetune(gf.load(folder, gpu_memory=total), examples, steps=1)
    with monkeypatch.context() as patch, pytest.raises(gf.OutOfMemoryError, match="The host has room for"):
        patch.setattr(dry_run, "free_host_bytes", lambda promised: 100)
        gf.load(folder, gpu_memory=total - 1)
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind="integrated"))
    with pytest.raises(gf.OutOfMemoryError, match="shares the host's memory"):
        gf.load(folder, gpu_memory=total - 1)


def test_the_plan_for_qwen3_30b_fits_6_gb(tmp_path):
    path = tmp_path / "qwen3.gguf"
    sizes = write_qwen3_30b(path)
    done = CliRunner().invoke(app, ["plan", str(path), "--budget", "6GB", "--json"])
    report = json.loads(done.stdout)
    split = report["split"]
    assert (done.exit_code, report["longest_context"]) == (0, 0)
    assert 5e9 < split["total"] <= 6e9
    assert split["context"] >= 4096
    assert split["weights"] + split["host"] == report["weights"] == pytest.approx(sum(sizes.values()), rel=0.01)
    assert split["bus_per_token"] == split["host"] * CHOSEN // EXPERTS


def test_the_split_as_text(tiny):
    folder = tiny("qwen3 moe")[0]
    limit = str(gf.estimate_memory(folder).total - 1)
    for flag in ("--budget", "--gpu-memory"):
        assert "over the bus for each token" in CliRunner().invoke(app, ["plan", str(folder), flag, limit]).stdout

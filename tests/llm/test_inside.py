"""Seeing inside a model, and keeping its work apart from the caller's."""

import gc
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.cli import app
from gpuffn.nn.cache import cache_specs
from gpuffn.runtime import declaration
from tests.support import assert_close, run_cli
from tests.support.tiny_models import edit_json

IDS = list(range(3, 12))
LAYER = {"qkv", "attention", "attention_output", "fused_ffn", "ffn_down"}


def test_the_callers_recorder_and_tape_are_left_alone(tiny, model):
    expected, x = model.generate(IDS, max_tokens=3), gf.tensor([1.0, 2.0])

    def loss():
        other = gf.load(tiny("llama")[0])
        assert other.generate(IDS, max_tokens=3) == expected
        assert model.generate_batch([IDS], max_tokens=3, progress=False) == [expected]
        assert recorder.get_stats().op_count == 0
        return (x * x).sum()

    with gf.CommandRecorder() as recorder:
        _, grads = gf.value_and_grad(loss, [x, *model._decoder.parameters()])
    assert grads[0].numpy().tolist() == [2, 4]
    assert not any(grad.numpy().any() for grad in grads[1:])


def test_a_hooks_tensor_ops_run_at_once(model):
    expected = model.generate(IDS, max_tokens=3, logits_hook=lambda _, logits: -logits)
    with gf.CommandRecorder() as recorder:
        assert model.generate(IDS, max_tokens=3, logits_hook=lambda _, logits: -gf.tensor(logits)) == expected
        assert recorder.get_stats().op_count == 0


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gemma4 edge", ["full", "table", "table", "windowed"]),  # its last two layers read the first two's caches
        ("qwen3.5", ["full", "recurrent", "recurrent", "recurrent", "table"]),
    ],
)
def test_a_model_is_a_tree_with_no_cycles(name, kinds, tiny, device):
    folder, oracle = tiny(name)
    gc.collect()
    before = device.allocated_bytes
    gc.disable()
    try:
        model = gf.load(folder)
        model.generate(IDS, max_tokens=2)
        assert sorted(spec.group.kind for spec in cache_specs(model._decoder)) == kinds
        key = "layers.1.mlp.down_proj.weight"
        assert np.array_equal(model._decoder.state_dict()[key], oracle.state_dict()[f"model.{key}"])
        del model
        assert device.allocated_bytes == before
    finally:
        gc.enable()


def test_a_config_cannot_claim_a_ggufs_layout(folder, model):
    edit_json(folder / "config.json", rope_interleaved=True)
    assert np.array_equal(gf.load(folder).logits(IDS), model.logits(IDS))


def test_a_profile_has_each_kernel_of_prefill_and_of_decode(model):
    with model.profile() as profile:
        completion = model.generate(IDS, max_tokens=3, ignore_eos=True)
        with pytest.raises(gf.StateError, match="already"), model.profile():
            pass
    assert completion == model.generate(IDS, max_tokens=3, ignore_eos=True)
    assert (profile.prefill_tokens, profile.decode_steps) == (len(IDS), 2)
    assert profile.prefill.keys() - {"rmsnorm_stats"} == LAYER | {"embedding", "rope", "gather", "head", "sample"}
    assert profile.decode.keys() == LAYER | {"embedding", "head", "sample"}
    assert min(sum(profile.prefill.values()), sum(profile.decode.values())) > 0
    with model.profile() as profile:
        model.generate_batch([[1], [2]], max_tokens=2, ignore_eos=True, logits_hook=lambda *_: None, progress=False)
    assert (profile.prefill, profile.decode_steps) == ({}, 2)
    assert {"head", "sample"} < profile.decode.keys()


def test_a_profile_needs_timestamps(tiny, small_device):
    with (
        pytest.raises(gf.DeviceError, match="timestamp-query"),
        gf.load(tiny("llama")[0], device=small_device).profile(),
    ):
        pass


@pytest.fixture
def compiled(monkeypatch):
    """The text of each pipeline that is made."""
    texts, compile = [], declaration.compile_pipeline
    monkeypatch.setattr(declaration, "compile_pipeline", lambda *given: texts.append(given[3]) or compile(*given))
    return texts


def test_a_kernel_prints_what_it_compiles(compiled):
    source = """@compute @workgroup_size(1) fn main() { y[0] = {{ factor }} * x_load(0u) + params.shift; }"""
    scale = gf.Kernel(source, bindings={"x": gf.Read("float"), "y": gf.Write()}, params={"shift": "f32"})
    x, y = gf.tensor([3.0], "f16"), gf.zeros(1)
    text = scale.wgsl(x=x, y=y, template={"factor": 2.0})
    assert ("2.0 * x_load" in text, "fn x_load" in text, compiled, y.memory.version) == (True, True, [], 0)
    with gf.CommandRecorder() as recorder:
        scale.record(recorder, 1, x=x, y=y, shift=1.0, template={"factor": 2.0}, label="twice")
        assert [(each.label, each.wgsl) for each in gf.Kernel.used_in(recorder)] == [("twice", text)]
    assert (compiled, y.item()) == ([text], 7)
    with pytest.raises(gf.ArgumentTypeError, match="needs the binding y"):
        scale.wgsl(x=x)


def test_a_models_shaders_are_those_that_it_runs(tiny, model, compiled):
    other = gf.load(tiny("llama")[0], device=gf.Device())
    logits = other.logits(IDS)
    other.generate_batch([IDS[:1], IDS[::-1]], max_tokens=1, max_batch=1)
    ran = set(compiled)
    for tokens in (1, len(IDS)):
        shaders = other.shaders(tokens)
        assert {each.label for each in shaders} > LAYER
        assert {each.wgsl for each in shaders} <= ran
    assert_close(other.logits(IDS), logits, 0)
    with pytest.raises(gf.ArgumentError, match="tokens must be from 1 to 256"):
        model.shaders(257)


def test_the_commands(tiny):
    def wgsl(*arguments):
        return CliRunner().invoke(app, ["wgsl", str(tiny("llama")[0]), *arguments])

    done = run_cli("run", tiny("llama")[0], "Hello", "--raw", "--max-tokens", "2", "--profile")
    assert re.search(r"Prefill, \d+ tokens\n.*fused_ffn .*Decode, 1 steps\n.*head .*total ", done.stderr, re.DOTALL)
    assert "GPU ms" not in done.stdout
    assert {line.split()[0] for line in wgsl().stdout.splitlines()} > LAYER
    assert re.search(r"@compute.*// fused_ffn: the kernel", wgsl("fused_ffn").stdout, re.DOTALL)
    assert "LABEL must be one of 'embedding'" in str(wgsl("ffn").exception)

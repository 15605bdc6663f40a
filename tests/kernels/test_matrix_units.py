"""The schedules for matrix units. They need Dawn and an adapter that has such units, as in `make test-mesa26`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels import matrix_choice
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.runtime.weight import Strided
from tests.kernels import test_attention, test_experts
from tests.kernels.test_gpu_matmul import assert_input_gradient, product
from tests.support import assert_close, oracles, use_matrix_units
from tests.support.oracles import random_weight

HALVES = 1.5e-3
"""Weights and activations each keep 11 bits."""
DTYPES = [*FORMATS, "q4_k"]


@pytest.fixture(autouse=True)
def matrix_units(device, monkeypatch):
    use_matrix_units(monkeypatch, device)


def as_halves(values):
    return values.astype(np.float16).astype(float)


@pytest.mark.parametrize("dtypes", list(zip(DTYPES[::2], DTYPES[1::2], strict=True)), ids="+".join)
def test_every_dtype_in_a_fused_ffn_with_its_norm(dtypes, rng):
    (gate, gate_values), (up, up_values) = (random_weight(rng, dtype, 67, 295) for dtype in dtypes)
    x, weight = rng.normal(size=(19, 295)), rng.normal(size=295) / 16
    options = {"norm": Norm(gf.tensor(weight), 1e-6), "epilogue": Epilogue(activation="silu", gated=True)}
    got, labels = product(x, [gate, up], 67, precision="fast", **options)
    assert labels == ["product_quantize", "product"]
    assert_close(got, oracles.ffn(x * oracles.inv_rms(x) * weight, gate_values, up_values), HALVES)


@settings(max_examples=12)
@given(batch=st.integers(17, 270), columns=st.integers(1, 700), rows=st.integers(1, 270), seed=st.integers(0, 99))
def test_values_that_f16_holds_are_summed_in_f32(batch, columns, rows, seed):
    rng = np.random.default_rng(seed)
    x, values = as_halves(rng.normal(size=(batch, columns))), as_halves(rng.normal(size=(rows, columns)))
    assert_close(gf.linear(x, gf.weight(values, "f16"), precision="fast"), x @ values.T, 1e-5)


def test_a_split_sum_of_two_weights_ends_in_the_whole_epilogue(rng):
    weights, values = zip(*(random_weight(rng, *each, 1291) for each in [("q4_k", 133), ("bf16", 5)]), strict=True)
    x, bias = rng.normal(size=(37, 1291)) / 36, rng.normal(size=138)
    multiplier, residual = rng.normal(size=(2, 37, 138))
    epilogue = Epilogue(
        gf.tensor(bias), "gelu", multiplier=Strided.of(gf.tensor(multiplier)), residual=gf.tensor(residual)
    )
    got, labels = product(x, weights, 138, epilogue=epilogue, precision="fast")
    assert labels == ["product_quantize", "product", "product_reduce"]
    assert_close(got, oracles.gelu(x @ np.concatenate(values).T + bias) * multiplier + residual, HALVES)


def test_activations_far_outside_f16s_range_neither_overflow_nor_vanish(rng):
    weight, values = random_weight(rng, "q8_0", 9, 96)
    x = rng.normal(size=(20, 96)) * 10.0 ** np.linspace(-30, 30, 20)[:, None]
    x[3] = 0
    got = gf.linear(x, weight, precision="fast").numpy()
    for own, expected in zip(got, x @ values.T, strict=True):
        assert_close(own, expected, HALVES)


def test_an_outlier_leaves_the_others_their_bits(rng):
    values, x = rng.normal(size=(9, 96)), rng.normal(size=(20, 96))
    values[:, 5], x[:, 5] = 0, 8e5
    assert_close(gf.linear(x, gf.weight(values, "f32"), precision="fast"), x @ values.T, HALVES)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(bad, rng):
    (weight, values), x = random_weight(rng, "q8_0", 9, 96), rng.normal(size=(20, 96))
    x[7, 40] = bad
    got = gf.linear(x, weight, precision="fast").numpy()
    assert not np.isfinite(got[7]).any()
    assert_close(np.delete(got, 7, 0), np.delete(x, 7, 0) @ values.T, HALVES)


def test_only_a_fast_product_or_the_variant_takes_them(rng):
    x, values = rng.normal(size=(20, 96)), rng.normal(size=(9, 96))
    assert_close(gf.linear(x, gf.tensor(values)), x @ values.T, 1e-6)
    with gf.CommandRecorder() as recorder:
        got = gf.record_linear(recorder, x[:3], gf.tensor(values), variant="matrix")
        assert "matrix" in [shader.kernel for shader in gf.Kernel.used_in(recorder)]
    assert_close(got, x[:3] @ values.T, HALVES)
    with pytest.raises(gf.ArgumentError, match="must be empty"):
        gf.run_linear(x, values, variant="matrix", pipeline_constants={"WORKGROUP_SIZE": 64})


@pytest.mark.parametrize(("dtype", "tokens", "size"), [("q4_k", 19, 1e-12), ("bf16", 131, 1.0)])
def test_the_gradient_for_the_input(dtype, tokens, size, device, rng):
    assert "matrix" in assert_input_gradient(rng, device, dtype, tokens, "fast", HALVES, size)


@pytest.mark.parametrize(("tokens", "tile"), [(19, 16), (75, 64)])
def test_a_mixture_of_experts(tokens, tile, device, rng):
    options = {"favourite": 5, "precision": "fast", "tolerance": HALVES}
    _, layout = test_experts.assert_mixture(rng, device, tokens, 7, 3, 67, 77, ("q4_0", "q4_0", "f16"), **options)
    assert (layout.gate_up.shader, layout.down.shader, layout.tile_size) == ("matrix", "matrix", tile)


def test_the_gradients_of_a_mixture_of_experts(device, rng):
    case = test_experts.GradientCase(rng, device, 75, 7, 67, 77, ("q4_0", "q4_0", "f16"), precision="fast", chosen=3)
    with gf.CommandRecorder(device) as recorder:
        grads = case.gradients()
        shaders = [each.wgsl for each in gf.Kernel.used_in(recorder) if each.label == "experts_grad_input"]
    assert shaders
    assert all("subgroupMatrixLoad" in wgsl for wgsl in shaders)
    case.assert_right(grads, HALVES)


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(6, 2, 64, 0.125), "f16"),
        (Heads(7, 1, 10, 0.5, window=19), "f16"),
        (Heads(2, 1, 200, 0.07), "f16"),
        (Heads(3, 1, 74, 0.1, window=40), "q8_0"),
    ],
    ids=["grouped", "narrow window", "large", "8-bit cache"],
)
def test_attention_over_ragged_prompts(heads, dtype, device, rng):
    options = {"lengths": (181, 37, 5), "dtype": dtype, "precision": "fast"}
    test_attention.check(device, rng, heads, 4, False, False, **options)


def test_attention_over_images(device, rng):
    test_attention.check_images(device, rng, Heads(4, 2, 16, 0.25, window=25), precision="fast")


def test_attention_over_a_cache_in_parts(rng, monkeypatch):
    device = gf.Device(limits={"max-storage-buffer-binding-size": 64 << 10})
    use_matrix_units(monkeypatch, device)
    monkeypatch.setattr(device, "work_budget", 2_000_000)
    heads = Heads(4, 2, 64, 0.125, window=250)
    test_attention.check(device, rng, heads, 32, False, False, lengths=(281,), chunk=20, precision="fast")


@pytest.mark.parametrize(("with_units", "are_used"), [(0.001, True), (0.0101, True), (0.02, False)])
def test_one_timing_decides_and_is_remembered(with_units, are_used, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUFFN_MATRIX_UNITS")
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    seconds = iter([with_units, 0.01] * matrix_choice._SAMPLES)
    monkeypatch.setattr(matrix_choice, "_seconds", lambda graph: next(seconds))
    for device in (gf.Device(), gf.Device()):
        with gf.CommandRecorder(device) as recorder:
            gf.linear(gf.zeros((20, 32), device=device), np.ones((3, 32)), precision="fast")
            assert ("matrix" in [shader.kernel for shader in gf.Kernel.used_in(recorder)]) == are_used
            recorder.abort()
    monkeypatch.setenv("GPUFFN_MATRIX_UNITS", str(int(not are_used)))
    matrix_choice.decide_on_matrix_units(device := gf.Device())
    assert device.capabilities.prefers_matrices != are_used

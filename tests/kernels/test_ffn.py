import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.runtime.probes import subgroup_size
from tests.support import assert_close, oracles, run_python, set_family
from tests.support.oracles import random_weight

VARIANTS = ["software_vector", "software_tiled", "vector", "vector_subgroup", "tiled"]
DTYPES = list(FORMATS)
PAIRS = list(zip(DTYPES[::2], [*DTYPES[1::2], "q4_k"], strict=False))


@pytest.fixture(params=VARIANTS)
def variant(request, device):
    if request.param == "vector_subgroup" and "subgroup" not in device.features:
        pytest.skip("this device has no subgroups")
    return request.param


def check(rng, dtypes, batch, hidden, intermediate, device=None, **options):
    (gate, gate_values), (up, up_values) = (random_weight(rng, dtype, intermediate, hidden, device) for dtype in dtypes)
    x = (rng.normal(size=(batch, hidden)) / hidden**0.5).astype(np.float32)
    assert_close(gf.run_fused_ffn(x, gate, up, **options), oracles.ffn(x, gate_values, up_values))


@pytest.mark.parametrize("dtypes", PAIRS, ids="+".join)
def test_every_dtype_and_schedule(dtypes, variant, rng):
    """Gate and up differ, so that a pair tests two decoders. Each schedule meets partial tiles on every axis."""
    for batch, hidden, intermediate in [(1, 545, 67), (1, 801, 1), (2, 573, 131)]:
        check(rng, dtypes, batch, hidden, intermediate, variant=variant)


@pytest.mark.parametrize("batch", [1, 3, 8, 21, 70, 131])
def test_batches(batch, variant, rng):
    check(rng, ("q4_k", "q4_k"), batch, 576, 75, variant=variant)


@pytest.mark.parametrize("features", [None, ()], ids=["shuffles", "loads"])
@pytest.mark.parametrize(
    ("batch", "hidden", "intermediate"), [(1, 576, 1003), (4, 576, 75), (19, 545, 131), (9, 1 << 17, 17)]
)
def test_the_software_schedules_with_and_without_subgroups(
    batch, hidden, intermediate, features, device, rng, monkeypatch
):
    set_family(monkeypatch, device, "software", subgroups=features is None and device.capabilities.subgroups)
    check(rng, ("q4_k", "q6_k"), batch, hidden, intermediate)


@given(
    batch=st.integers(5, 40), hidden=st.integers(513, 700), intermediate=st.integers(1, 200), seed=st.integers(0, 99)
)
def test_random_shapes(batch, hidden, intermediate, seed):
    check(np.random.default_rng(seed), ("q4_k", "q6_k"), batch, hidden, intermediate)


@pytest.mark.parametrize("hidden", [1, 31, 32, 4128])
def test_short_and_long_rows(hidden, variant, rng):
    check(rng, ("q6_k", "q4_k"), 1, hidden, 9, variant=variant)


@pytest.mark.parametrize(("batch", "hidden", "offset"), [(1, 96, False), (2, 45, True)])
def test_stats_form(batch, hidden, offset, variant, rng):
    (gate, gate_values), (up, up_values) = (random_weight(rng, "q4_k", 37, hidden) for _ in range(2))
    x, residual, weight = *rng.normal(size=(2, batch, hidden)), rng.normal(size=hidden) / 8
    total, inv_rms = gf.run_rmsnorm_stats(x, residual)
    with gf.CommandRecorder() as recorder:
        got = gf.record_fused_ffn_from_rmsnorm_stats(
            recorder, total, inv_rms, weight, gate, up, rmsnorm_weight_offset=offset, variant=variant
        )
    normed = (x + residual) * oracles.inv_rms(x + residual) * (weight + offset)
    assert_close(got, oracles.ffn(normed, gate_values, up_values))
    assert len(recorder.get_stats().dispatches) == 1


def test_options(rng):
    x, gate, up = rng.normal(size=(2, 3, 40)), *rng.normal(size=(2, 17, 40))
    plain = oracles.ffn(x, gate, up)
    assert_close(gf.run_fused_ffn(x, gate, up, 40, 17, batch_size=6), plain)
    assert_close(
        gf.run_fused_ffn(x, gate, up, activation="gelu", alpha=-2), -2 * oracles.ffn(x, gate, up, oracles.gelu)
    )
    assert_close(gf.run_fused_ffn(x, gate, up, alpha=3.0, swiglu_limit=7.0), np.clip(3 * plain, -7, 7))
    assert_close(gf.run_fused_ffn(x[0, 0], gf.tensor(gate), gf.tensor(up)), plain[0, 0])
    output = gf.zeros((2, 3, 17))
    assert gf.run_fused_ffn(x, gate, up, output_buffer=output) is output
    assert_close(output, plain)
    assert gf.run_fused_ffn(np.zeros((0, 40)), gate, up).numpy().shape == (0, 17)


@pytest.mark.parametrize(
    ("name", "constants"),
    [
        ("software_vector", {"WORKGROUP_SIZE": 24}),
        ("vector", {"WORKGROUP_SIZE": 64, "LANES": 64}),
        ("vector", {"LANES": 4}),
    ],
)
def test_pipeline_constants(name, constants, rng):
    check(rng, ("q4_k", "q4_k"), 1, 2304, 107, variant=name, pipeline_constants=constants)


def test_f16_in_gives_f16_out_rounded_to_nearest(variant, rng):
    x, gate, up = (rng.normal(size=shape).astype(np.float16) for shape in [(2, 33), (7, 33), (7, 33)])
    got = gf.run_fused_ffn(x, gate, up, variant=variant)
    assert got.dtype == "f16"
    expected = oracles.ffn(x, gate.astype(float), up.astype(float))
    np.testing.assert_allclose(got.numpy(), expected, rtol=2**-11 + 1e-5, atol=1e-5)


def test_f16_with_other_weights_gives_f32(rng):
    x, gate, up = (rng.normal(size=shape).astype(np.float16) for shape in [(1, 64), (7, 64), (7, 64)])
    got = gf.run_fused_ffn(x, gate, up.astype(np.float32))
    assert got.dtype == "f32"
    assert_close(got, oracles.ffn(x, gate.astype(float), up.astype(float)))


@pytest.mark.parametrize(
    ("activation", "values", "expected"),
    [("gelu", [11, 21, -14, 1e4], [11, 21, 0, 1e4]), ("silu", [100, -100], [100, 0])],
)
def test_activations_do_not_overflow(activation, values, expected):
    gate = np.array(values)[:, None]
    got = gf.run_fused_ffn([1.0], gate, np.ones_like(gate), activation=activation)
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-6, atol=1e-30)


def test_a_nan_stays_in_its_own_row(variant, rng):
    (gate, gate_values), x = random_weight(rng, "q4_k", 5, 45), rng.normal(size=(2, 45))
    x[1, 0] = np.nan
    got = gf.run_fused_ffn(x, gate, gate, swiglu_limit=1e9, variant=variant).numpy()
    assert_close(got[0], oracles.ffn(x[0], gate_values, gate_values))
    assert np.isnan(got[1]).all()


def test_simd16(device, rng):
    if (subgroup_size(device) or 1) % 16:
        with pytest.raises(gf.ArgumentError, match="subgroup size that is a multiple of 16"):
            check(rng, ("q4_k", "q4_k"), 1, 256, 8, variant="q4k_metal_simd16")
        return
    for hidden, intermediate in [(256, 1), (576, 67), (1291, 33)]:
        check(rng, ("q4_k", "q4_k"), 1, hidden, intermediate, variant="q4k_metal_simd16")


def test_simd16_at_subgroup_size_16(device):
    if not (device.info.name.startswith("llvmpipe") and subgroup_size(device) == 8):
        pytest.skip("only lavapipe's subgroup size can be set")
    arguments = "-m", "pytest", "-q", "--subgroup-size=16", f"{__file__}::test_simd16"
    done = run_python(*arguments, LP_NATIVE_VECTOR_WIDTH="512", MESA_SHADER_CACHE_DISABLE="true")
    assert "1 passed" in done.stdout, done.stdout


def test_gate_and_up_split_at_different_rows(small_device, rng):
    check(rng, ("q4_k", "f32"), 70, 256, 1000, small_device)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": np.ones((1, 9))}, r"w_gate must have shape \[out, 9\]"),
        ({"input": 1.0}, "input must have a last axis"),
        ({"input": "text"}, "input must be an array"),
        ({"w_up": np.ones((5, 8))}, r"w_up must have shape \(4, 8\), got \(5, 8\)"),
        ({"w_up": np.ones(8)}, "w_up must be a matrix"),
        ({"hidden_size": 16}, "hidden_size must be 8"),
        ({"intermediate_size": 5}, "intermediate_size must be 4"),
        ({"batch_size": 3}, "batch_size must be 2"),
        ({"activation": "relu"}, "activation must be one of 'silu', 'gelu', got 'relu'"),
        ({"activation": "gelu", "swiglu_limit": 1.0}, "swiglu_limit needs"),
        ({"swiglu_limit": 0}, "swiglu_limit must be above 0"),
        ({"alpha": float("nan")}, "alpha must be finite"),
        ({"output_buffer": np.zeros((2, 4))}, "output_buffer must be a Tensor"),
        ({"variant": "fast"}, "variant must be one of"),
        ({"variant": "q4k_metal_simd16"}, "batch of 1 and q4_k"),
        ({"pipeline_constants": {"TILE": 1}}, "WORKGROUP_SIZE"),
        ({"pipeline_constants": {"WORKGROUP_SIZE": 0}}, "at least 1"),
        ({"pipeline_constants": {"WORKGROUP_SIZE": 1 << 20}}, "WORKGROUP_SIZE"),
        ({"variant": "vector", "pipeline_constants": {"LANES": 24}}, "power of two"),
        ({"variant": "tiled", "pipeline_constants": {"WORKGROUP_SIZE": 64}}, "256"),
        ({"bias": 1}, "unexpected keyword argument 'bias'"),
    ],
)
def test_errors_leave_the_device_usable(options, words):
    operands = {"input": np.ones((2, 8)), "w_gate": np.ones((4, 8)), "w_up": np.ones((4, 8))}
    with pytest.raises(gf.Error, match=words) as caught:
        gf.run_fused_ffn(**operands | options)
    assert isinstance(caught.value, ValueError | TypeError)
    assert_close(gf.run_fused_ffn(**operands), np.full((2, 4), oracles.silu(8.0) * 8))


def test_errors_of_tensors():
    x, weight = gf.tensor(np.ones((2, 4))), np.ones((4, 4))
    for options, words in [
        ({"output_buffer": x}, "share memory"),
        ({"output_buffer": gf.zeros((2, 5))}, r"shape \(2, 4\)"),
        ({"output_buffer": gf.zeros((2, 4), "f16")}, "f32"),
    ]:
        with pytest.raises(gf.Error, match=words):
            gf.run_fused_ffn(x, weight, weight, **options)
    with pytest.raises(TypeError, match="input must be a tensor of f32 or f16, got one of i32"):
        gf.run_fused_ffn(gf.tensor([[1, 2, 3, 4]]), weight, weight)
    with pytest.raises(ValueError, match="inv_rms must have one value"):
        gf.run_fused_ffn_from_rmsnorm_stats(x, [1.0], np.ones(4), weight, weight)

"""What the matrix product does on GPUs alone: each family's choices, split sums, rounded activations, and gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.families import FAMILIES
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.kernels.stages import Stage, in_stage
from gpuffn.runtime.weight import Strided
from tests.kernels.test_ffn import check
from tests.support import assert_close, oracles, set_family
from tests.support.oracles import random_weight

QUANTIZED = [name for name, format in FORMATS.items() if not format.is_float]
PAIRS = list(zip(QUANTIZED[::2], QUANTIZED[1::2], strict=True))
INT8 = [name for name in QUANTIZED if name != "q2_k"]
GPUS = [name for name, family in FAMILIES.items() if family.cooperative]


def product(x, weights, width, **options):
    """The result, and the labels of its dispatches."""
    with gf.CommandRecorder(weights[0].device) as recorder:
        x = gf.tensor(x, device=recorder.device)
        got = record_matmul(recorder, x, weights, recorder.empty((x.shape[0], width)), label="product", **options)
    return got.numpy(), [dispatch.label for dispatch in recorder.get_stats().dispatches]


@pytest.mark.parametrize("dtypes", PAIRS, ids="+".join)
@pytest.mark.parametrize("unpacking", ["convert", "half"])
def test_each_way_of_unpacking_bytes(unpacking, dtypes, device, rng, monkeypatch):
    monkeypatch.setitem(FAMILIES, "generic", FAMILIES["generic"]._replace(byte_unpacking=unpacking))
    set_family(monkeypatch, device, "generic")
    check(rng, dtypes, 1, 800, 37)


@pytest.mark.parametrize("batch", [1, 2, 7, 13, 29, 131, 250])
@pytest.mark.parametrize("family", GPUS)
def test_each_family_on_rows_longer_than_workgroup_memory_holds(family, batch, device, rng, monkeypatch):
    set_family(monkeypatch, device, family)
    (gate, gate_values), (up, up_values) = (random_weight(rng, dtype, 75, 4640) for dtype in ("q4_k", "q6_k"))
    x, weight = rng.normal(size=(batch, 4640)), rng.normal(size=4640) / 64
    options = {"norm": Norm(gf.tensor(weight), 1e-6), "epilogue": Epilogue(activation="silu", gated=True)}
    got, _ = product(x, [gate, up], 75, **options)
    assert_close(got, oracles.ffn(x * oracles.inv_rms(x) * weight, gate_values, up_values))


def test_a_split_sum_ends_in_the_whole_epilogue_and_gives_the_same_bits_twice(device, rng, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    weights, values = zip(*(random_weight(rng, *each, 1291) for each in [("q4_k", 133), ("f16", 5)]), strict=True)
    x, bias, (multiplier, residual) = (
        rng.normal(size=(37, 1291)) / 36,
        rng.normal(size=138),
        rng.normal(size=(2, 37, 138)),
    )
    tensors = {
        "bias": gf.tensor(bias),
        "multiplier": Strided.of(gf.tensor(multiplier)),
        "residual": gf.tensor(residual),
    }
    got, labels = product(x, weights, 138, epilogue=Epilogue(activation="gelu", alpha=2.0, limit=3.0, **tensors))
    assert labels == ["product", "product_reduce"]
    assert_close(got, np.clip(2 * oracles.gelu(x @ np.concatenate(values).T + bias) * multiplier, -3, 3) + residual)
    again, _ = product(x, weights, 138, epilogue=Epilogue(activation="gelu", alpha=2.0, limit=3.0, **tensors))
    assert np.array_equal(got, again)


@given(batch=st.integers(1, 150), runs=st.integers(17, 150), rows=st.integers(1, 150), seed=st.integers(0, 99))
def test_random_shapes(batch, runs, rows, seed, device):
    rng = np.random.default_rng(seed)
    (weight, values), x = random_weight(rng, "q5_0", rows, 32 * runs), rng.normal(size=(batch, 32 * runs))
    with pytest.MonkeyPatch.context() as patch:
        set_family(patch, device, "hardware")
        assert_close(gf.run_linear(x, weight), x @ values.T)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_partial_sums_and_rounded_activations_fit_small_bindings(precision, small_device, rng, monkeypatch):
    set_family(monkeypatch, small_device, "hardware", packed_dot=True)
    (weight, values), x = random_weight(rng, "q4_0", 300, 1024, small_device), whole_steps(rng, 70, 1024)
    got, _ = product(x, [weight], 300, precision=precision)
    assert_close(got, x @ values.T)


def test_without_wgpus_checks(rng, monkeypatch):
    monkeypatch.delenv("GPUFFN_CHECKED_SHADERS")
    set_family(monkeypatch, device := gf.Device(), "hardware")
    assert not device.checks_every_shader
    for batch in (1, 3, 70):
        check(rng, ("q4_k", "q6_k"), batch, 4141, 67, device)


@pytest.fixture
def packed_dot(device, monkeypatch):
    if device.capabilities.workgroup_bytes < 32 << 10:
        pytest.skip("the 8-bit schedule needs 32 KiB of workgroup memory")
    set_family(monkeypatch, device, "hardware", packed_dot=True)


def whole_steps(rng, batch, columns, noise=0.0):
    """Activations that rounding leaves as they are: each run of 32 spans 254 steps, from anywhere below 0.

    With `noise`, also a copy in which all but the ends of each span are moved by up to that much of a step.
    """
    shape = batch, -(-columns // 32)
    steps, moves = rng.integers(1, 254, (*shape, 32)), rng.uniform(-noise, noise, (*shape, 32))
    steps[..., :2], moves[..., :2] = (0, 254), 0
    steps, size = steps - rng.integers(0, 255, (*shape, 1)), rng.uniform(0.1, 2, (*shape, 1)) / 127 / columns**0.5
    exact, moved = ((each * size).reshape(batch, -1)[:, :columns] for each in (steps, steps + moves))
    return (exact, moved) if noise else exact


@pytest.mark.parametrize("dtypes", list(zip(INT8[::2], [*INT8[1::2], "q4_k"], strict=True)), ids="+".join)
def test_8_bit_activations_lose_only_what_rounding_does(dtypes, packed_dot, rng):
    (gate, gate_values), (up, up_values) = (random_weight(rng, dtype, 131, 807) for dtype in dtypes)
    x = whole_steps(rng, 70, 807)
    got, labels = product(x, [gate, up], 131, epilogue=Epilogue(activation="silu", gated=True), precision="fast")
    assert labels[0] == "product_quantize"
    assert_close(got, oracles.ffn(x, gate_values, up_values))


@pytest.mark.parametrize(("batch", "columns"), [(17, 96), (200, 2080)])
def test_activations_are_rounded_to_the_nearest_step_after_the_norms_weight(batch, columns, packed_dot, rng):
    weights, values = zip(*(random_weight(rng, *each, columns) for each in [("q4_k", 133), ("q6_k", 70)]), strict=True)
    weight = rng.uniform(0.5, 2, columns)
    normed, moved = whole_steps(rng, batch, columns, noise=0.45)
    normed[3] = moved[3] = 0
    x = moved / weight
    got, _ = product(x, weights, 203, norm=Norm(gf.tensor(weight), 1e-6), precision="fast")
    assert_close(got, (normed * oracles.inv_rms(x)) @ np.concatenate(values).T)
    assert not got[3].any()


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_a_nan_survives_rounding_in_its_own_row(nan, packed_dot, rng):
    (weight, values), x = random_weight(rng, "q4_0", 5, 96), whole_steps(rng, 20, 96)
    x[7, 40] = nan
    got, _ = product(x, [weight], 5, precision="fast")
    assert np.isnan(got[7]).all()
    assert_close(np.delete(got, 7, 0), np.delete(x, 7, 0) @ values.T)


@pytest.mark.parametrize(
    ("dtype", "batch", "has_instruction"),
    [("f16", 20, True), ("q2_k", 20, True), ("q4_0", 1, True), ("q4_0", 20, False)],
)
def test_fast_is_exact_where_rounding_would_not_pay(dtype, batch, has_instruction, device, rng, monkeypatch):
    set_family(monkeypatch, device, "hardware", packed_dot=has_instruction)
    (weight, values), x = random_weight(rng, dtype, 5, 96), rng.normal(size=(batch, 96))
    assert_close(product(x, [weight], 5, precision="fast")[0], x @ values.T)


@pytest.fixture
def every_product_is_large(monkeypatch):
    monkeypatch.setattr("gpuffn.kernels.problem._LARGE", 0)


def in_16_bits(x, weights, width, **options):
    got, labels = in_stage(Stage.ANSWER, lambda: product(x, weights, width, precision="fast", **options))
    assert labels == ["product_quantize", "product"]
    return got


@pytest.mark.parametrize(
    "dtypes", [("q4_k", "q6_k"), ("q8_0", "q5_1"), ("iq2_xs", "q4_0"), ("iq1_m", "mxfp4")], ids="+".join
)
def test_an_answers_activations_keep_16_bits(dtypes, packed_dot, every_product_is_large, rng):
    (gate, gate_values), (up, up_values) = (random_weight(rng, dtype, 67, 1319) for dtype in dtypes)
    x, weight = rng.normal(size=(13, 1319)), rng.normal(size=1319) / 36
    options = {"norm": Norm(gf.tensor(weight), 1e-6), "epilogue": Epilogue(activation="silu", gated=True)}
    got = in_16_bits(x, [gate, up], 67, **options)
    assert_close(got, oracles.ffn(x * oracles.inv_rms(x) * weight, gate_values, up_values))


def test_16_bits_at_every_batch_size_and_at_the_ends_of_their_range(packed_dot, every_product_is_large, rng):
    weights, values = zip(*(random_weight(rng, *each, 256) for each in [("q8_0", 133), ("q3_k", 7)]), strict=True)
    for batch in range(5, 34):
        x = rng.normal(size=(batch, 256))
        x[0], x[1], x[2], x[3, 9] = 1, -1, 0, np.nan
        got = in_16_bits(x, weights, 140)
        assert np.isnan(got[3]).all()
        assert_close(np.delete(got, 3, 0), np.delete(x, 3, 0) @ np.concatenate(values).T)


@pytest.mark.parametrize("dtype", ["q6_k", "f16"])
def test_a_prompts_token_gets_the_same_bits_from_every_tile(dtype, packed_dot, rng, monkeypatch):
    monkeypatch.setitem(FAMILIES, "generic", FAMILIES["generic"]._replace(busy_workgroups=6))
    (weight, values), x = random_weight(rng, dtype, 150, 1056), rng.normal(size=(190, 1056))
    options = {"norm": Norm(gf.ones(1056), 1e-6), "precision": "fast"}
    whole, *starts = (
        in_stage(Stage.PROMPT, lambda count=count: product(x[:count], [weight], 150, **options))[0]
        for count in (190, 1, 30, 64, 120)
    )
    assert_close(whole, x * oracles.inv_rms(x) @ values.T, 1e-2)
    for start in starts:
        assert np.array_equal(start, whole[: len(start)])


def assert_input_gradient(rng, device, dtype, tokens, precision="exact", tolerance=1e-4, size=1.0):
    """Through two weights with ragged sizes. Returns the kernels that were used."""
    weights, values = zip(*(random_weight(rng, dtype, rows, 167, device) for rows in (1291, 38)), strict=True)
    x, slopes = gf.zeros((tokens, 167), device=device), size * rng.normal(size=(tokens, 1329))
    with gf.CommandRecorder(device) as recorder:
        _, (grad,) = gf.value_and_grad(lambda: (gf.linear(x, weights, precision=precision) * slopes).sum(), [x])
        kernels = {shader.kernel for shader in gf.Kernel.used_in(recorder) if shader.label == "grad_input"}
    assert_close(grad, slopes @ np.concatenate(values), tolerance)
    return kernels


@pytest.mark.parametrize(("dtype", "tokens"), [("q4_k", 3), ("q6_k", 70), ("bf16", 131)])
def test_the_gradient_reads_packed_weights_transposed(dtype, tokens, device, rng, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    assert assert_input_gradient(rng, device, dtype, tokens) == {"tiled"}


def test_the_gradient_through_a_weight_over_the_binding_limit(small_device, rng, monkeypatch):
    set_family(monkeypatch, small_device, "hardware")
    assert_input_gradient(rng, small_device, "q8_0", 19)

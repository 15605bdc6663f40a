import numpy as np
import pytest

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.embedding import record_embedding
from gpuffn.kernels.lora import Factors, record_lora
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.verify import lora
from tests.kernels.test_ffn import variant  # noqa: F401 (a fixture)
from tests.support import assert_close, oracles
from tests.support.oracles import random_weight


def looked_up(weight, ids):
    with gf.CommandRecorder(weight.device) as recorder:
        rows = record_embedding(recorder, weight, gf.tensor(ids, "u32", device=weight.device))
    return rows.numpy()


@pytest.mark.parametrize("dtype", FORMATS)
def test_embedding_decodes_as_the_gguf_package_does(dtype, rng):
    weight, values = random_weight(rng, dtype, 19, 771)
    ids = rng.integers(0, 19, 30)
    np.testing.assert_allclose(looked_up(weight, ids), values[ids], rtol=0, atol=5e-7)


@pytest.mark.parametrize("batch", [1, 37])
def test_bias(batch, variant, rng):  # noqa: F811
    (weight, values), x, bias = random_weight(rng, "q5_0", 203, 75), rng.normal(size=(batch, 75)), rng.normal(size=203)
    assert_close(gf.run_linear(x, weight, bias, variant=variant), x @ values.T + bias)


@pytest.mark.parametrize("batch", [1, 2])
def test_stacked_weights_with_a_norm_and_a_residual(batch, variant, rng):  # noqa: F811
    weights, values = zip(
        *(random_weight(rng, *each, 64) for each in [("q4_k", 133), ("q8_0", 5), ("q4_k", 70)]), strict=True
    )
    x, norm, residual = rng.normal(size=(batch, 64)), rng.normal(size=64), rng.normal(size=(batch, 208))
    with gf.CommandRecorder() as recorder:
        got = record_matmul(
            recorder,
            gf.tensor(x),
            weights,
            recorder.empty((batch, 208)),
            label="qkv",
            norm=Norm(gf.tensor(norm), 1e-6),
            epilogue=Epilogue(residual=gf.tensor(residual)),
            variant=variant,
        )
    assert_close(got, (x * oracles.inv_rms(x) * norm) @ np.concatenate(values).T + residual)
    assert recorder.get_stats().op_label_counts["qkv"] == 1


def both_decoders(data, dtype, columns):
    weight = gf.weight_from_blocks(data, dtype, (1, columns))
    return gf.dequantize(data, dtype, (1, columns))[0], gf.run_linear(np.eye(columns), weight).numpy()[:, 0]


def test_a_subnormal_scale_is_kept():
    for values in both_decoders(b"\x01\x00" * 2 + b"\xff" * 140, "q4_k", 256):
        np.testing.assert_allclose(values, 5.2571297e-5, rtol=1e-6)


def test_packed_scales():
    block = bytes.fromhex("003c003c 4182C304 014283C4 15263748") + b"\x21" * 128
    for values in both_decoders(block, "q4_k", 256):
        assert values.tolist() == np.repeat([0, 2, 0, 4, 20, 58, 20, -36], 32).tolist()


def test_blocks_that_straddle_words():
    cases = [(1, 1, 0xFF), (1, -2, 0xFF), (0.5, 3, 0)]
    data = b"".join(bytes([q] * 192) + np.int8(s).tobytes() * 16 + np.float16(d).tobytes() for d, s, q in cases)
    for values in both_decoders(data, "q6_k", 768):
        assert values.tolist() == np.repeat([31, -62, -48], 256).tolist()


def test_a_large_vocabulary(schedules, rng):
    values, x = rng.normal(size=(151_936, 8)), rng.normal(size=8)
    assert_close(gf.run_linear(x, values), values @ x)


def test_a_folded_grid(rng):
    values, x = rng.normal(size=(70_001, 8)), rng.normal(size=(16, 8))
    recorder = gf.CommandRecorder()
    got = gf.record_linear(recorder, x, values, variant="software_vector", pipeline_constants={"WORKGROUP_SIZE": 1})
    recorder.submit()
    assert recorder.get_stats().dispatches[0].workgroups[1] > 1
    assert_close(got, x @ values.T)


def test_the_longest_row(variant, rng):  # noqa: F811
    (weight, values), x = random_weight(rng, "q8_0", 3, 1 << 17), rng.normal(size=(1, 1 << 17))
    assert_close(gf.run_linear(x, weight, variant=variant), x @ values.T)
    with pytest.raises(gf.ArgumentError, match="1 to 131072"):
        gf.run_linear(np.ones((1 << 17) + 1), weight)


def test_splitting_changes_no_bit(small_device, rng):
    table, x, bias = rng.normal(size=(1000, 256)), rng.normal(size=(101, 256)), rng.normal(size=1000)
    split = gf.weight(table, device=small_device)
    assert len(split.boundaries) > 1
    whole = gf.run_linear(x, table, bias, variant="software_tiled").numpy()
    assert np.array_equal(gf.run_linear(x, split, bias, variant="software_tiled").numpy(), whole)
    assert_close(whole, x @ table.T + bias)
    assert_close(gf.run_linear(x, gf.tensor(table, device=small_device), bias), whole)
    assert np.array_equal(looked_up(split, [999, 0, 63, 500]), table.astype("f4")[[999, 0, 63, 500]])


def test_an_output_row_over_the_binding_limit(small_device, rng):
    table, x = rng.normal(size=(20_001, 3)), rng.normal(size=(2, 3))
    assert_close(gf.run_linear(x, table, device=small_device), x @ table.T)


def several_weights(rng, device, dtype, heights, columns):
    weights, values = zip(*(random_weight(rng, dtype, rows, columns, device) for rows in heights), strict=True)
    return weights, np.concatenate(values).astype(float)


@pytest.mark.parametrize("dtype", ["q4_k", "q5_0", "iq3_s", "bf16"])
def test_a_gradient_through_several_weights_that_are_split(dtype, small_device, rng):
    weights, values = several_weights(rng, small_device, dtype, (150, 5), 771)
    x, bias = (gf.tensor(rng.normal(size=(19, width)), device=small_device) for width in (771, 155))
    slopes = rng.normal(size=(19, 155))
    total, grads = gf.value_and_grad(lambda: (gf.linear(x, weights, bias, scale=0.5) * slopes).sum(), [x, bias])
    assert_close(total, ((x.numpy() @ values.T + bias.numpy()) * slopes).sum() / 2, 1e-3)
    assert_close(grads[0], slopes @ values / 2)
    assert_close(grads[1], slopes / 2)


def assert_input_gradient(rng, device, dtype, tokens, heights, columns):
    weights, values = several_weights(rng, device, dtype, heights, columns)
    x, slopes = gf.zeros((tokens, columns), device=device), rng.normal(size=(tokens, sum(heights)))
    assert_close(gf.value_and_grad(lambda: (gf.linear(x, weights) * slopes).sum(), [x])[1][0], slopes @ values)


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_gradient_through_each_dtype(dtype, device, rng):
    assert_input_gradient(rng, device, dtype, 1, [24], 288)


def test_a_gradient_through_weights_that_do_and_do_not_fill_a_workgroup(schedules, device, rng):
    assert_input_gradient(rng, device, "q5_0", 37, [1040, 3, 16, 5], 96)


def test_a_gradient_with_more_tokens_than_a_binding_holds(rng):
    device = gf.Device(limits={"max-storage-buffer-binding-size": 64 << 10})
    assert_input_gradient(rng, device, "q8_0", 75, [312], 288)


def test_a_product_with_few_columns(rng):
    a, b = rng.normal(size=(131, 203)), rng.normal(size=(203, 7))
    assert_close(gf.tensor(a) @ b, a @ b)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_lora_in_one_dispatch(tokens, schedules, rng):
    x, norm, bias = rng.normal(size=(tokens, 1100)), rng.normal(size=1100), rng.normal(size=2077)
    places = [(5, np.arange(0, 2077, 2)), (1, np.arange(1, 99, 2)), (6, np.arange(101, 121, 2))]
    parts = [(rng.normal(size=(rank, 1100)), rng.normal(size=(len(rows), rank)), rows) for rank, rows in places]
    expected = np.tile(bias, (tokens, 1))
    for a, b, rows in parts:
        expected[:, rows] += (x * oracles.inv_rms(x) * norm) @ a.T @ b.T
    with gf.CommandRecorder() as recorder:
        factors = Factors.joined(recorder.device, 2077, parts)
        got = record_lora(recorder, gf.tensor(x), factors, Norm(gf.tensor(norm), 1e-6), gf.tensor(bias))
    assert_close(got, expected)


@pytest.mark.parametrize(
    ("fused", "at_once", "tile_tokens", "aligned"),
    [(True, True, 1, True), (True, False, 8, False), (False, False, 1, True)],
)
def test_a_bank_of_loras(fused, at_once, tile_tokens, aligned, schedules, device):
    assert lora.bank(device, fused, fused, at_once, tile_tokens, aligned).error < 1e-5

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuffn as gf
from gpuffn.formats.table import ENCODABLE, FORMATS
from tests.support import llama_cpp, oracles


@pytest.mark.parametrize("dtype", FORMATS)
def test_dequantize_equals_the_gguf_package(dtype, rng):
    blocks = oracles.random_blocks(rng, dtype, 7, 777)
    assert np.array_equal(gf.dequantize(blocks, dtype, (7, 777)), oracles.gguf_values(blocks, dtype, 777))


@pytest.mark.parametrize("dtype", [name for name, entry in FORMATS.items() if entry.grid])
def test_what_the_gguf_package_decodes_for_us_equals_ggml(dtype, rng):
    blocks = oracles.random_blocks(rng, dtype, 7, 777)
    assert np.array_equal(gf.dequantize(blocks, dtype, (7, 777)), llama_cpp.ggml_values(blocks, dtype)[:, :777])


@pytest.mark.parametrize("dtype", ENCODABLE)
@given(rows=st.integers(1, 5), columns=st.integers(1, 600), exponent=st.integers(-3, 3), seed=st.integers(0, 99))
def test_quantized_values_are_near_the_originals(dtype, rows, columns, exponent, seed):
    values = np.random.default_rng(seed).normal(size=(rows, columns)) * 10.0**exponent
    decoded = oracles.gguf_values(gf.quantize(values, dtype), dtype, 10**6)
    step = {"q4_k": 1 / 7, "q5_0": 1 / 15, "q6_k": 1 / 15}.get(dtype, 1 / 100) * np.abs(values).max()
    assert np.abs(decoded[:, :columns] - values).max() <= step
    assert np.abs(decoded[:, columns:]).max(initial=0) <= step


@pytest.mark.parametrize("dtype", ENCODABLE)
@pytest.mark.parametrize("value", [0.0, 1.5, -2.0])
def test_constant_rows(dtype, value):
    decoded = oracles.gguf_values(gf.quantize(np.full((2, 256), value), dtype), dtype, 256)
    np.testing.assert_allclose(decoded, value, rtol=2e-3)


@pytest.mark.parametrize("dtype", ["q4_k", "q8_0"])
def test_error_on_real_weights_is_within_3_percent_of_ggml(dtype):
    weights = llama_cpp.smollm2_weights()
    for name in ("0.self_attn.q_proj", "11.mlp.down_proj", "29.mlp.up_proj", "17.self_attn.v_proj"):
        values = weights[f"model.layers.{name}.weight"].astype(np.float32)
        ours, theirs = (
            np.linalg.norm(oracles.gguf_values(blocks, dtype, values.shape[1]) - values)
            for blocks in (gf.quantize(values, dtype), llama_cpp.ggml_quantize(values, dtype))
        )
        assert ours <= 1.03 * theirs


def test_bf16_is_not_read_through_f16():
    bits = np.array([[0x3F80, 0xC020, 0x47C3, 0x3080]], np.uint16)
    expected = np.array([[1, -2.5, 99840, 9.313226e-10]], np.float32)
    assert np.array_equal(gf.dequantize(bits.tobytes(), "bf16", (1, 4)), expected)
    weight = gf.weight(bits.view(ml_dtypes.bfloat16))
    assert weight.dtype == "bf16"
    assert np.array_equal(gf.run_linear(np.eye(4), weight).numpy().T, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gf.quantize(np.ones((2, 32)), "q9"), "dtype must be one of"),
        (lambda: gf.quantize(np.ones(32), "q8_0"), r"\[out, in\]"),
        (lambda: gf.quantize([[np.nan] * 32], "q4_k"), "finite"),
        (lambda: gf.quantize([[1e30] * 32], "q8_0"), "q8_0 can store"),
        (lambda: gf.quantize([[1e6]], "f16"), "f16 can store"),
        (lambda: gf.quantize([["a"]], "f16"), "real numbers"),
        (lambda: gf.dequantize(bytes(143), "q4_k", (1, 256)), "144 bytes"),
        (lambda: gf.weight_from_blocks(np.zeros(36), "q4_k", (1, 256)), "uint8"),
    ],
)
def test_errors(call, words):
    with pytest.raises(gf.Error, match=words):
        call()

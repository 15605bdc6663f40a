"""What random expressions do not reach: other dtypes, special values, long axes, the fused ops and errors."""

import asyncio
import operator
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from tests.support import assert_close
from tests.support.gradients import assert_gradients

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 2.5, -3, 100, -100, 1e4], np.float32)
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh", "maximum", "minimum", "power"])
def test_special_values_are_numpys(name):
    operands = [SPECIAL[:, None], SPECIAL[:-3]] if name in ("maximum", "minimum", "power") else [SPECIAL]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands)
    got = getattr(gf, name, operator.pow)(*map(gf.tensor, operands))
    np.testing.assert_allclose(
        got, expected, rtol=1e-4, atol=1e-30 if name == "power" else 2e-6 if name in ("sin", "cos") else 1e-37
    )


def test_comparisons():
    pairs = [(SPECIAL[:, None], SPECIAL), (np.array([[-1], [5]], np.int32), np.array([5, 2**32 - 1], np.uint32))]
    for compare in COMPARISONS:
        for a, b in pairs:
            got = compare(a, gf.tensor(b))
            assert (got.dtype, got.numpy().tolist()) == ("bool", compare(a, b).tolist())


def test_integers_stay_exact_and_dtypes_are_numpys():
    values = np.array([[2**24 + 1, -7, 3], [5, 0, -2]], np.int32)
    for function in (
        lambda x: -x * 3 + 1,
        lambda x: x[1] ** 3,
        lambda x: x.sum(0),
        lambda x: x[:, 1:] @ x,
        lambda x: x.T[[2, 0]].max(1),
        lambda x: (x > 0) - 1,
        lambda x: 2 * (x.T > 0).T - 1,
        lambda x: (x > 0).sum(1) - 5,
    ):
        got = function(gf.tensor(values))
        assert (got.dtype, got.numpy().tolist()) == ("i32", function(values).tolist())
    x, half = gf.tensor(values), gf.tensor(values[1], "float16")
    results = [x / 2, x * 0.5, x.mean(), half * 2, half + x, half.sum(), x.astype("u32") + 1, x.astype(np.float16)]
    assert [each.dtype for each in results] == ["f32", "f32", "f32", "f16", "f32", "f16", "u32", "f16"]
    assert gf.tensor([-1.9, 1.9]).astype("I32").numpy().tolist() == [-1, 1]


def test_python_numbers_and_exchange():
    x = gf.arange(6).reshape(2, 3)
    assert (len(x), int(x[1, 2]), float(x[0, 1] / 2), bool(x[0, 0]), x.max().item()) == (2, 5, 0.5, False, 5)
    assert [row.numpy().tolist() for row in x] == np.from_dlpack(x).tolist() == torch.from_dlpack(x.T).T.tolist()
    assert (np.ones((1, 2)) @ x - gf.ones(3)).numpy().tolist() == [[2, 4, 6]]
    theirs = torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16, requires_grad=True)
    assert gf.tensor(theirs).numpy().tolist() == [[1.5, -2]]
    assert (gf.weight(theirs).dtype, gf.weight(theirs.float(), "Q8_0").dtype) == ("bf16", "q8_0")


def test_a_view_shares_memory_and_serves_every_op(rng):
    values = rng.normal(size=(4, 6))
    x = gf.tensor(values)
    view, weight = x.T[::-2], np.ones(4)
    view[1:].write(np.zeros((2, 4)))
    values.T[::-2][1:] = 0
    assert_close(x, values)
    assert_close(gf.run_rmsnorm(view, weight), gf.run_rmsnorm(values.T[::-2], weight))
    assert_close(gf.run_linear(view, view), values.T[::-2] @ values.T[::-2].T)
    wide = rng.normal(size=(2,) * 8)
    assert_close(gf.tensor(wide).T + wide, wide.T + wide)


@pytest.mark.parametrize("shape", [(70_001,), (3, 700), (2, 1)])
def test_argmax_and_topk(shape, rng):
    values = rng.integers(-300, 300, shape).astype(np.float32)
    values.reshape(-1)[-1] = np.nan
    x, k = gf.tensor(values), min(37, shape[-1])
    assert x.argmax(-1).numpy().tolist() == values.argmax(-1).tolist()
    assert gf.argmax(x, keepdims=True).numpy().tolist() == values.argmax(keepdims=True).tolist()
    found, indices = gf.topk(x, k)
    expected = torch.sort(torch.tensor(values), descending=True, stable=True)
    np.testing.assert_array_equal(found, expected.values[..., :k])
    np.testing.assert_array_equal(indices, expected.indices[..., :k])


def test_long_axes_pass_the_loop_cap(rng):
    x = rng.normal(size=(2, 300_000)) + 3
    assert_close(gf.tensor(x).sum(), x.sum())
    assert_close(gf.tensor(x) @ x[0], x @ x[0])
    assert_close(gf.softmax(x), torch.tensor(x).softmax(-1))
    ids = np.zeros(70_000, int)
    assert_gradients(lambda table: gf.embedding(ids, table), lambda table: table[ids], rng.normal(size=(2, 1)))


@pytest.mark.parametrize("columns", [1, 37, 200, 30_001])
def test_norms_and_softmax(columns, schedules, rng):
    x, weight, bias = rng.normal(size=(2, 5, columns)), rng.normal(size=columns), rng.normal(size=columns)
    assert_gradients(gf.layer_norm, lambda x, w, b: functional.layer_norm(x, [columns], w, b), x + 30, weight, bias)
    assert_gradients(gf.rms_norm, lambda x, w: functional.rms_norm(x, [columns], w, 1e-6), x, weight)
    x[0, 0, 0], x[0, 1, -1], x[0, 2] = -np.inf, np.nan, -np.inf
    np.testing.assert_allclose(gf.softmax(50 * x), torch.tensor(50 * x).softmax(-1), atol=1e-4)


def test_gradients_of_the_other_ops(rng):
    x, target = rng.normal(size=(3, 4, 9)), np.where(rng.random((3, 4)) < 0.3, -100, rng.integers(0, 9, (3, 4)))
    assert_gradients(lambda x: gf.topk(x, 3).values, lambda x: torch.topk(x, 3).values, x)
    assert_gradients(lambda x: gf.gelu(x, "tanh"), lambda x: functional.gelu(x, approximate="tanh"), x)
    assert_gradients(
        lambda x: gf.cross_entropy(x, target),
        lambda x: functional.cross_entropy(x.transpose(1, 2), torch.tensor(target)),
        x,
    )
    assert_gradients(
        lambda x: gf.max(x, (0, 2)) + gf.maximum(x, x).mean(), lambda x: x.amax((0, 2)) + x.mean(), x.round()
    )
    assert_gradients(operator.matmul, operator.matmul, rng.normal(size=(2, 33, 70)), rng.normal(size=(70, 41)))


@pytest.mark.parametrize("dtype", [None, "q4_k"])
def test_gradients_of_fused_ops_also_through_packed_weights(dtype, rng):
    x, residual, scales, bias = (rng.normal(size=shape) for shape in [(2, 3, 256), (2, 3, 20), 256, 20])
    blocks = [gf.quantize(rng.normal(size=(20, 256)) / 16, dtype or "f32") for _ in range(2)]
    matrices = [gf.dequantize(each, dtype or "f32", (20, 256)).astype(float) for each in blocks]
    packed = [gf.weight_from_blocks(each, dtype or "f32", (20, 256)) for each in blocks]

    def ours(x, residual, scales, bias, *trained):
        (gate, up), norm = trained or packed, types.SimpleNamespace(weight=scales, eps=1e-5)
        hidden = gf.fused_ffn(x, gate, up, norm=norm, alpha=2.0, swiglu_limit=1.0) + gf.run_fused_ffn(
            x, up, up, activation="gelu"
        )
        return gf.linear(x, gate, bias, residual=residual) + gf.linear(
            x, up, activation="sigmoid", multiplier=hidden, softcap=2.0
        )

    def theirs(x, residual, scales, bias, *trained):
        (gate, up), normed = trained or map(torch.tensor, matrices), functional.rms_norm(x, [256], scales, 1e-5)
        hidden = (2 * functional.silu(normed @ gate.T) * (normed @ up.T)).clamp(-1, 1) + functional.gelu(
            x @ up.T, approximate="tanh"
        ) * (x @ up.T)
        return x @ gate.T + bias + residual + 2 * torch.tanh(torch.sigmoid(x @ up.T) * hidden / 2)

    assert_gradients(ours, theirs, x, residual, scales, bias, *([] if dtype else matrices))


def test_gradients_of_the_explicit_ops(rng):
    def ours(x, weight, matrix):
        stats = gf.run_rmsnorm_stats(x, x)
        hidden = gf.run_fused_ffn_from_rmsnorm_stats(*stats, weight, matrix, matrix, rmsnorm_weight_offset=True)
        return gf.run_mse_loss(gf.run_linear(gf.run_rmsnorm(hidden, weight, residual=x), matrix), x).loss

    def theirs(x, weight, matrix):
        product = functional.rms_norm(2 * x, [6], 1 + weight, 1e-6) @ matrix.T
        return functional.mse_loss(
            (functional.rms_norm(functional.silu(product) * product, [6], weight, 1e-6) + x) @ matrix.T, x
        )

    assert_gradients(ours, theirs, *(rng.normal(size=shape) for shape in [(3, 6), 6, (6, 6)]))


def test_a_gradient_is_never_silently_zero():
    x, copy = (
        gf.tensor([[1.0, 2.0], [3.0, 4.0]]),
        gf.Kernel("@compute @workgroup_size(1) fn main() { y[0] = x[0]; }", bindings={"x": gf.Read(), "y": gf.Write()}),
    )
    column = x.T[0]
    assert gf.value_and_grad(lambda: (column * x.detach()[1]).sum(), [x])[1][0].numpy().tolist() == [[3, 0], [4, 0]]

    def through_a_kernel():
        copy.run(1, x=x, y=(y := gf.zeros(1)))
        return y

    def overwriting():
        loss = (x * x).sum()
        x.write(np.zeros((2, 2)))
        return loss

    with pytest.raises(gf.UnsupportedError, match="no gradient"):
        gf.value_and_grad(through_a_kernel, [x])
    with pytest.raises(gf.StateError, match="written after"):
        gf.value_and_grad(overwriting, [x])


@pytest.mark.parametrize("dtype", [None, "f16"])
def test_embedding(dtype):
    values = np.arange(12.0).reshape(4, 3)
    table = gf.weight(values, dtype) if dtype else gf.tensor(values)
    assert gf.embedding([[3], [0]], table).numpy().tolist() == values[[[3], [0]]].tolist()
    np.testing.assert_array_equal(gf.embedding(gf.tensor([1, 4, -1]), table), [values[1], [np.nan] * 3, [np.nan] * 3])
    with pytest.raises(IndexError, match="within 4 rows"):
        gf.embedding([4], table)


def test_ops_join_the_open_recorder_of_their_own_thread_or_task():
    x = gf.tensor([1.0, 2.0])

    async def in_a_task():
        with gf.CommandRecorder():
            return await asyncio.create_task(doubled()), await asyncio.to_thread(lambda: (x * 2).numpy().tolist())

    async def doubled():
        return (x * 2).numpy().tolist()

    with gf.CommandRecorder() as recorder:
        y = gf.softmax(x[gf.argmax(x)[None]] * x) + gf.random.uniform(gf.random.key(0), 2) * 0
        assert ThreadPoolExecutor(1).submit(lambda: (x * 2).numpy().tolist()).result() == [2, 4]
        assert gf.run_linear([1.0], [[3.0]]).item() == 3
        count = recorder.get_stats().op_count
        with pytest.raises(gf.ArgumentError):
            gf.clip(x, 0, np.ones(3))
        assert recorder.get_stats().op_count == count
        graph = recorder.capture()
    x.write([3.0, 1.0])
    graph.replay()
    assert_close(y, torch.tensor([9.0, 3.0]).softmax(0))
    assert asyncio.run(in_a_task()) == ([6, 2], [6, 2])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x + np.ones(2), r"broadcast together, got shapes \(2, 3\) and \(2,\)"),
        (lambda x: x @ x, "operands of @"),
        (lambda x: x[2], "within an axis of 2"),
        (lambda x: x[0, 0, 0], "must fit the shape"),
        (lambda x: x[[0, 1], [0, 1, 2]], "must broadcast together"),
        (lambda x: x[x.T > 0], "a mask must have the shape"),
        (lambda x: x[np.array([0.5])], "must hold integers"),
        (lambda x: x.sum(2), "axis must be from -2 to 1"),
        (lambda x: x[:0].max(), "needs values"),
        (lambda x: x.transpose(0), "all 2 axes"),
        (lambda x: x.astype("float64"), "dtype must be one of"),
        (lambda x: bool(x), "one element"),
        (lambda x: gf.topk(x, 4), "k must be from 0 to 3"),
        (lambda x: gf.concat([x, x.T]), "differ along axis 0 alone"),
        (lambda x: gf.value_and_grad(lambda: x, [x]), "of one value"),
        (lambda x: gf.run_rprop_step(x.T, x.T, x.T, x.T), "consecutive"),
    ],
)
def test_errors(call, words):
    with pytest.raises(gf.Error, match=words):
        call(gf.ones((2, 3)))


@pytest.mark.parametrize("columns", [7, 520, 30_001])
def test_a_row_of_the_lowest_float_has_an_even_softmax(columns, schedules):
    """transformers masks a padding token's whole row so."""
    x = gf.full((2, columns), float(np.finfo(np.float32).min))
    assert_close(gf.softmax(x), np.full(x.shape, 1 / columns))
    assert_close(gf.log_softmax(x), np.full(x.shape, -np.log(columns)))
    assert_close(gf.cross_entropy(x, [0, 1]), np.log(columns))

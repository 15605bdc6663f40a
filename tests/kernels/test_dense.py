"""A GPU's products of plain tensors."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.kernels import dense
from gpuffn.kernels.dense_schedules import TILES, DenseSchedule
from gpuffn.runtime.commands import Dispatch
from tests.support import assert_close, set_family


@pytest.fixture(autouse=True)
def on_a_gpu(device, monkeypatch):
    set_family(monkeypatch, device, "hardware")


def operand(rng, shape, flipped=False, dtype="f32", device=None):
    """A tensor and its values. A flipped one is stored with its last two axes swapped."""
    stored = (*shape[:-2], shape[-1], shape[-2]) if flipped else shape
    tensor = gf.tensor(rng.standard_normal(stored), dtype, device=device)
    values = tensor.astype("f32").numpy().astype(np.float64)
    return (gf.matrix_transpose(tensor), values.swapaxes(-1, -2)) if flipped else (tensor, values)


def with_dispatches(work):
    with gf.CommandRecorder() as recorder:
        result = work()
        count = sum(isinstance(each, Dispatch) for each in recorder.commands)
    return result, count


@pytest.mark.parametrize("index", range(len(TILES)))
def test_each_tile(index, rng, monkeypatch):
    """Between them the cases have each way of reading an operand, on each side, and sums that are split."""
    tile = list(TILES)[index]
    share = 2 * tile.step if index % 3 == 0 else 256
    monkeypatch.setattr(dense, "dense_schedule", lambda *_: DenseSchedule("tiled", tile, share))
    rows, depth, columns = (133, 139, 131) if index >= 3 else (132, 140, 136)
    a, a_values = operand(rng, (2, rows, depth), flipped=index % 2 == 1)
    b, b_values = operand(rng, (2, depth, columns), flipped=index % 4 >= 2)
    assert_close(a @ b, a_values @ b_values, 1e-5)


@pytest.mark.parametrize(
    ("left", "right", "flips", "dispatches"),
    [
        ((1, 200_003), (200_003, 1), (False, False), 2),
        ((3, 40_001), (40_001, 3), (True, False), 2),
        ((1, 300), (300, 72), (False, False), 1),
        ((4, 300), (300, 70), (False, True), 1),
        ((70, 300), (300, 1), (False, False), 1),
        ((300, 1, 3), (300, 3, 1), (False, False), 1),
        ((2, 1, 3, 11, 5), (4, 1, 5, 7), (False, False), 1),
        ((3, 1, 40, 24), (1, 5, 24, 36), (False, True), 1),
        ((2, 40, 3000), (2, 3000, 36), (False, True), 2),
    ],
)
def test_a_product_is_one_or_two_dispatches(left, right, flips, dispatches, rng):
    a, a_values = operand(rng, left, flips[0])
    b, b_values = operand(rng, right, flips[1])
    product, count = with_dispatches(lambda: a @ b)
    assert_close(product, a_values @ b_values, 1e-4)
    assert count == dispatches


def test_views_that_run_backwards_or_skip_are_read_in_place(rng):
    a, a_values = operand(rng, (3, 45, 70))
    b, b_values = operand(rng, (3, 36, 50))
    product, count = with_dispatches(lambda: a[::-1, 1:, ::-2] @ b[:, 1:, ::-1])
    assert_close(product, a_values[::-1, 1:, ::-2] @ b_values[:, 1:, ::-1], 1e-5)
    assert count == 1


def test_contractions_do_not_copy_their_operands(rng):
    q, q_values = operand(rng, (2, 40, 3, 24))
    k, k_values = operand(rng, (2, 36, 3, 24))
    scores, count = with_dispatches(lambda: gf.einsum("bqhd,bkhd->bhqk", q, k))
    assert_close(scores, np.einsum("bqhd,bkhd->bhqk", q_values, k_values), 1e-5)
    assert count == 1
    dots, count = with_dispatches(lambda: gf.vecdot(q, q[0], axis=-3))
    assert_close(dots, (q_values * q_values[0]).sum(1), 1e-5)
    assert count == 1


@pytest.mark.parametrize(("dtype", "tokens", "columns"), [("f16", 3, 132), ("bf16", 16, 2001)])
def test_a_layer_reads_a_narrow_weight_as_it_is(dtype, tokens, columns, rng):
    x, x_values = operand(rng, (tokens, columns))
    weight, values = operand(rng, (70, columns), dtype=dtype)
    bias, bias_values = operand(rng, (70,))
    residual, residual_values = operand(rng, (tokens, 70))
    y, count = with_dispatches(lambda: gf.linear(x, weight, bias, scale=0.5, residual=residual))
    assert_close(y, 0.5 * (x_values @ values.T + bias_values) + residual_values, 1e-5)
    assert count == (2 if columns > 1000 else 1)


@pytest.mark.parametrize(("dtype", "columns"), [("f16", 44), ("bf16", 45)])
def test_so_does_a_fused_ffn(dtype, columns, rng):
    x, x_values = operand(rng, (1, columns))
    gate, gate_values = operand(rng, (21, columns), dtype=dtype)
    up, up_values = operand(rng, (21, columns), dtype=dtype)
    y, count = with_dispatches(lambda: gf.fused_ffn(x, gate, up))
    gates = x_values @ gate_values.T
    assert_close(y, gates / (1 + np.exp(-gates)) * (x_values @ up_values.T), 1e-5)
    assert count == 1


def test_an_infinity_stays_in_its_own_row_and_column(rng):
    a = rng.uniform(1, 2, (3, 7)).astype(np.float32)
    b = rng.uniform(1, 2, (7, 5)).astype(np.float32)
    a[1, -1] = b[-1, 2] = np.inf
    np.testing.assert_allclose((gf.tensor(a) @ gf.tensor(b)).numpy(), a @ b, 1e-5)


@pytest.mark.parametrize(("left", "right"), [((3, 150, 131), (3, 131, 150)), ((3, 20_001), (20_001, 3))])
def test_operands_that_are_larger_than_a_binding(left, right, small_device, rng, monkeypatch):
    set_family(monkeypatch, small_device, "hardware")
    a, a_values = operand(rng, left, device=small_device)
    b, b_values = operand(rng, right, device=small_device)
    assert_close(a @ b, a_values @ b_values, 1e-4)


def test_a_thin_batch_is_cut_by_what_it_costs(device, rng, monkeypatch):
    monkeypatch.setattr(device, "work_budget", 1 << 16)
    left, left_values = operand(rng, (64, 1, 1, 16))
    right, right_values = operand(rng, (1, 64, 16, 1))
    with gf.CommandRecorder() as recorder:
        product = left @ right
        assert max(each.cost for each in recorder.commands) <= device.work_budget
    assert_close(product, left_values @ right_values)


def test_a_norm_with_no_eps_is_refused():
    norm = SimpleNamespace(weight=gf.ones(4), eps=None)
    with pytest.raises(gf.ArgumentTypeError, match="eps"):
        gf.linear(gf.ones(4), gf.eye(4), norm=norm)

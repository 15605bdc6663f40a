"""Tensor ops at sizes that take several blocks or lanes, under the schedules of each kind of adapter."""

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.kernels import sort
from tests.support import assert_close, set_family
from tests.support.gradients import assert_gradients

pytestmark = pytest.mark.usefixtures("schedules")

REDUCED = [((3, 40_001), (1,)), ((9001, 3), (0,)), ((2, 1100, 37), (1,)), ((3, 2, 33_003), (0, 2)), ((301, 5), (1,))]


def dispatches(work):
    with gf.CommandRecorder() as recorder:
        _held = work()
        count = recorder.get_stats().op_count
        recorder.abort()
    return count


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def stable_order(values, descending):
    """NaN is the largest value, and equal values keep their order in either direction."""
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.parametrize(("shape", "axes"), REDUCED)
def test_reductions(shape, axes, rng):
    values = floats(rng, *shape) + 100
    x = gf.tensor(values)
    assert_close(gf.mean(x, axes), np.float64(values).mean(axes))
    assert_close(gf.std(x, axes, correction=1), np.float64(values).std(axes, ddof=1))
    assert dispatches(lambda: x.sum(axes)) <= 2
    rounded = np.round(values)
    np.testing.assert_array_equal(gf.argmax(rounded, axes[-1]), rounded.argmax(axes[-1]))
    assert dispatches(lambda: gf.argmax(x, axes[-1])) <= 2


def test_the_variance_with_an_infinity_is_nan():
    assert np.isnan(gf.var(np.float32([[np.inf, 1], [1, np.inf]]), 1).numpy()).all()


def test_a_long_sum_and_a_transposed_one_take_two_dispatches():
    x = gf.zeros((2048, 4100))
    assert dispatches(x.sum) == 2
    assert dispatches(lambda: x.T.sum(1)) <= 2


@pytest.mark.parametrize(("shape", "axis"), [((2, 40_001), 1), ((2, 1100, 37), 1), ((301, 5), 1)])
def test_running_sums(shape, axis, rng):
    assert_gradients(lambda x: gf.cumsum(x, axis), lambda x: x.cumsum(axis), floats(rng, *shape))


@pytest.mark.parametrize("shape", [(70, 5), (5, 300), (2, 4500), (2, 5001)])
def test_sorts(shape, monkeypatch, rng):
    monkeypatch.setattr(sort, "_RADIX_LENGTH", 5000)
    monkeypatch.setattr(sort, "_RADIX_SIZE", 5000)
    values = rng.choice([np.nan, -np.inf, -0.0, 0.0, *rng.normal(size=shape[1] // 3)], shape).astype(np.float32)
    for descending in (False, True):
        order = stable_order(values, descending)
        np.testing.assert_array_equal(gf.argsort(values, descending=descending), order)
        in_order = gf.sort(values, descending=descending).numpy()
        assert in_order.tobytes() == np.take_along_axis(values, order, 1).tobytes()


@pytest.mark.parametrize("k", [1, 50, 127, 300])
def test_the_largest_few(k, rng):
    length = 20_500
    places = np.arange(length)
    # In the last row a few lanes have all of the large values, which fills the list of a selection.
    rows = [rng.integers(-999, 999, length), np.full(length, -(2**31)), places, places - places % 256 * length]
    values = np.int32(rows)
    order = stable_order(values, descending=True)[:, :k]
    found = gf.topk(values, k)
    np.testing.assert_array_equal(found.indices, order)
    np.testing.assert_array_equal(found.values, np.take_along_axis(values, order, 1))


def test_a_gpu_selects_from_a_vocabulary_in_two_dispatches(device, monkeypatch):
    set_family(monkeypatch, device, "hardware")
    logits = gf.zeros((2, 128_256))
    assert dispatches(lambda: gf.topk(logits, 50)) == 2


def test_past_one_binding(schedules, small_device, monkeypatch, rng):
    set_family(monkeypatch, small_device, schedules)
    for shape, axis in [((40_001,), 0), ((70, 701), 0), ((2, 20_001, 2), 1)]:
        values = floats(rng, *shape)
        x = gf.tensor(values, device=small_device)
        np.testing.assert_array_equal(gf.argmax(x, axis), values.argmax(axis))
        _, (grad,) = gf.value_and_grad(lambda: (gf.cumsum(x, axis) * x).sum(), [x])  # noqa: B023
        assert_close(grad, np.float64(values).sum(axis, keepdims=True) + values)


def test_layer_norm_has_one_backward_kernel_and_one_sum(rng):
    arrays = floats(rng, 19, 68) + 30, floats(rng, 68), floats(rng, 68)
    assert_gradients(gf.layer_norm, lambda x, *rest: torch.layer_norm(x, [68], *rest), *arrays)
    tensors = [gf.tensor(each) for each in arrays]
    forward = dispatches(lambda: gf.layer_norm(*tensors).sum())
    # One more spreads the sum's own gradient.
    assert dispatches(lambda: gf.value_and_grad(lambda: gf.layer_norm(*tensors).sum(), tensors)) <= forward + 3


def test_softmax_across_rows(rng):
    values = floats(rng, 1100, 3) * 30
    values[::3] = -np.inf
    assert_gradients(lambda x: gf.softmax(x, 0), lambda x: x.softmax(0), values)
    values[5, 0] = np.nan
    values[:, 1] = -np.inf
    assert np.isnan(gf.softmax(values, 0).numpy()).all(0).tolist() == [True, True, False]


def test_equal_maxima_share_the_gradient_across_blocks(rng):
    assert_gradients(lambda x: x.max(0), lambda x: x.amax(0), np.round(floats(rng, 9001, 3)))


@pytest.mark.parametrize("shape", [(2, 5, 7), (1, 300, 301)])
def test_reflected_borders(shape, rng):
    assert_gradients(
        lambda x: gf.pad(x, ((0, 0), (1, 2), (3, 1)), "reflect"),
        lambda x: torch.nn.functional.pad(x, (3, 1, 1, 2), "reflect"),
        floats(rng, *shape),
    )


def test_repeated_indices_along_an_inner_axis(rng):
    indices = rng.integers(0, 7, 2100)
    assert_gradients(lambda x: gf.take(x, indices, axis=1), lambda x: x[:, indices], floats(rng, 3, 7, 2))


def test_a_depthwise_convolution(rng):
    assert_gradients(
        lambda x, weight: gf.conv2d(x, weight, padding=1, groups=3),
        lambda x, weight: torch.conv2d(x, weight, padding=1, groups=3),
        floats(rng, 2, 3, 13, 11),
        floats(rng, 3, 1, 3, 3),
    )


def test_no_part_overflows_where_a_short_whole_does_not():
    x = np.ones(64, np.float32)
    x[0] = 1e-30
    x[[8, 9]] = 1e20
    assert_close(gf.cumulative_prod(gf.tensor(x)), np.cumprod(x))
    assert_close(gf.prod(gf.tensor(x)), 1e10)
    assert_close(gf.var(gf.tensor([1e19, -1e19])), 1e38)

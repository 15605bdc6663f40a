"""Reductions and running sums, against NumPy in 64 bits and PyTorch's gradients."""

import asyncio

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support.gradients import assert_gradients

AXES = [None, 1, -1, (0, 2), ()]


def assert_values(got, expected, dtype, rtol=2e-5):
    assert (got.shape, got.dtype) == (np.shape(expected), dtype)
    np.testing.assert_allclose(np.float64(got.numpy()), expected, rtol=rtol, atol=rtol)


def assert_integers(got, expected, dtype="i32"):
    assert (got.shape, got.dtype) == (np.shape(expected), dtype)
    np.testing.assert_array_equal(got.numpy(), expected)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min"])
def test_statistics_of_a_view(name, rng):
    x = gf.tensor(rng.uniform(0.9, 1.1, (67, 5, 3))).T[:, ::-1]
    values = np.float64(x.numpy())
    for axis in AXES:
        for keepdims in (False, True):
            expected = getattr(np, name)(values, axis, keepdims=keepdims)
            assert_values(getattr(gf, name)(x, axis, keepdims), expected, "f32")
    assert_values(getattr(gf, name)(x[0, 0, 0]), getattr(np, name)(values[0, 0, 0]), "f32")


@pytest.mark.parametrize("name", ["all", "any", "count_nonzero"])
def test_counts(name, rng):
    values = rng.choice([0.0, -0.0, np.nan, 1e-40, 2.0, -1.0], (3, 2, 67)).astype("f4")
    values[0] = 0
    values[1] = 1
    for each in (values, values != 0, values[:, :0]):
        for axis in AXES:
            expected = getattr(np, name)(each, axis=axis)
            assert_integers(getattr(gf, name)(each, axis=axis), expected, "i32" if name == "count_nonzero" else "bool")


def test_dtypes(rng):
    mask = rng.random(70) < 0.5
    assert_integers(gf.sum(mask), mask.sum())
    assert_integers(gf.cumsum(mask), mask.cumsum())
    assert_integers(gf.max(mask), True, "bool")
    assert_integers(gf.prod(np.uint32([65535, 65537])), 2**32 - 1, "u32")
    assert_integers(gf.sum([1.9, 2.9], dtype="i32"), 3)
    assert_values(gf.sum([2**30] * 4, dtype=np.float32), 2.0**32, "f32")
    assert_values(gf.var([1, 2, 4], correction=1), 7 / 3, "f32")
    ones = gf.tensor(np.ones(1001), "bf16")  # A sum in bf16 itself would stop at 256.
    assert_values(gf.sum(ones), 1001, "bf16", 2**-8)
    assert_values(gf.cumsum(ones), np.arange(1, 1002), "bf16", 2**-8)


def test_no_values_and_too_few():
    empty = gf.zeros((0, 3))
    assert_values(gf.sum(empty, 0), np.zeros(3), "f32")
    assert_values(gf.prod(empty, 0), np.ones(3), "f32")
    assert_values(gf.std(empty, 1), np.zeros(0), "f32")
    assert_values(gf.cumsum(empty, 0), np.zeros((0, 3)), "f32")
    assert_values(gf.cumulative_prod(empty, axis=0, include_initial=True), np.ones((1, 3)), "f32")
    for result in (gf.mean(empty, 0), gf.var(empty, 0), gf.std([1.0, 2.0], correction=2)):
        assert np.isnan(result.numpy()).all()


def test_a_variance_survives_a_large_mean(rng):
    values = np.float32(rng.normal(1e6, 1, 1001))
    assert_values(gf.var(values), np.float64(values).var(), "f32")


@pytest.mark.parametrize("length", [1, 32, 33, 1061])
def test_running_sums_and_products(length, rng):
    x = gf.tensor(rng.uniform(0.95, 1.05, (2, length, 3)))[::-1]
    values = np.float64(x.numpy())
    for axis in range(3):
        assert_values(gf.cumulative_sum(x, axis=axis), values.cumsum(axis), "f32")
        expected = np.insert(values.cumprod(axis), 0, 1, axis)
        assert_values(gf.cumulative_prod(x, axis=axis, include_initial=True), expected, "f32")
    assert_values(gf.cumsum(x), values.cumsum(), "f32")


def test_differences(rng):
    values = rng.integers(-9, 9, (4, 7))
    for options in [{}, {"n": 3, "axis": 0}, {"n": 9}, {"prepend": 5, "append": values[:, :2]}]:
        assert_integers(gf.diff(values, **options), np.diff(values, **options))
    assert_integers(gf.diff(values > 0), np.diff(values > 0), "bool")


@pytest.mark.parametrize("shape", [(701, 59), (2, 17_001)])
def test_past_one_binding(shape, small_device, rng):
    values = rng.integers(-99, 99, shape)
    x = gf.tensor(values, device=small_device)
    assert_integers(gf.cumsum(x, -1), values.cumsum(-1))
    assert_integers(gf.sum(x, 0), values.sum(0))


GRADIENTS = {
    "prod": (lambda x: gf.prod(x, 1), lambda x: x.prod(1)),
    "prod of two axes": (lambda x: gf.prod(x[:, :3], (0, 2)), lambda x: x[:, :3].prod(2).prod(0)),
    "cumulative_prod": (lambda x: gf.cumulative_prod(x, axis=1), lambda x: x.cumprod(1)),
    "cumulative_sum": (lambda x: gf.cumulative_sum(x.T, axis=1, include_initial=True)[:, 1:].T, lambda x: x.cumsum(1)),
    "var": (lambda x: gf.var(x, (0, 2), correction=1), lambda x: x.var((0, 2))),
    "std": (lambda x: gf.std(x, 1, True), lambda x: x.std(1, correction=0, keepdim=True)),
    "diff": (lambda x: gf.diff(x, 2, 1, x[0, 0, 0]), lambda x: x.diff(2, 1, x[0, 0, 0].expand(2, 1, 3))),
}


@pytest.mark.parametrize(("ours", "theirs"), GRADIENTS.values(), ids=GRADIENTS)
def test_gradients_with_zeros_and_with_equal_values(ours, theirs, rng):
    values = rng.uniform(0.8, 1.2, (2, 37, 3)) * rng.choice([-1, 1], (2, 37, 3))
    values[0, 2, 0] = 0
    values[0, [0, 35], 1] = 0
    values[1, [5, 6, 20], 1] = 0
    values[1, :, 2] = 1.1
    assert_gradients(ours, theirs, values)


def test_the_gradient_of_a_narrow_product():
    x = gf.tensor([2.0, 0.0, 3.0], "f16")
    _, (grad,) = gf.value_and_grad(lambda: gf.prod(x) + gf.cumulative_prod(x).sum(), [x])
    oracle = torch.tensor([2.0, 0.0, 3.0], requires_grad=True)
    (oracle.prod() + oracle.cumprod(0).sum()).backward()
    assert_values(grad, oracle.grad.numpy(), "f32")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gf.prod(x, 2), "from -2 to 1"),
        (lambda x: gf.any(x, (0, 0)), "must not repeat"),
        (lambda x: gf.sum(x, dtype="bool"), "dtype must be one of"),
        (lambda x: gf.var(x, correction="1"), "correction must be a number"),
        (lambda x: gf.min(x[:0]), "needs values"),
        (lambda x: gf.cumulative_sum(x), "axis must be given"),
        (lambda x: gf.diff(x, -1), "n must be at least 0"),
        (lambda x: gf.diff(x[0, 0]), "with an axis"),
    ],
)
def test_bad_arguments_leave_the_recording_as_it_was(call, words):
    x = gf.zeros((2, 3))
    with gf.CommandRecorder() as recorder:
        with pytest.raises(gf.Error, match=words):
            call(x)
        assert not recorder.commands


def assert_wrapped(x):
    with pytest.raises(gf.NumericalError, match="does not fit in 32 bits"):
        x.numpy()


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (gf.sum, [2**30] * 4),
        (gf.sum, [2**31 - 1, 1]),
        (gf.sum, [-(2**31), -1]),
        (gf.sum, np.uint32([2**32 - 1, 1])),
        (gf.prod, [2**16, 2**16]),
        (gf.prod, [2**30] * 9),
        (gf.cumsum, [2**31 - 1, 1, -5]),
        (gf.cumulative_prod, [2**16, 2**16, 0]),
    ],
)
def test_an_integer_result_that_wrapped_cannot_be_read(function, values):
    assert_wrapped(function(values))


def test_an_integer_result_that_fits_is_exact():
    assert gf.sum([2**31 - 2, 1]).item() == 2**31 - 1
    assert gf.sum([2**31 - 1] * 99 + [1 - 2**31] * 99 + [7]).item() == 7
    assert gf.prod([2**30] * 9 + [0]).item() == 0
    assert gf.prod([-(2**16), 2**15]).item() == -(2**31)


def test_what_comes_of_a_wrapped_sum_cannot_be_read_until_it_is_overwritten():
    good = gf.sum([1, 2])
    bad = gf.sum([2**30] * 4)
    mixed = gf.stack([good, good + 1, good + 2, good + 3, bad])
    for each in (bad / 2, bad > 0, mixed[::2], gf.topk(mixed, 1).indices):
        assert_wrapped(each)
    with pytest.raises(gf.NumericalError):
        asyncio.run(bad.numpy_async())
    with pytest.raises(gf.NumericalError):
        gf.nonzero(mixed)
    bad.write(5)
    assert (bad + good).item() == 8
    assert_wrapped(mixed)

    target = gf.zeros(3, "i32")
    target[1] = mixed[4]
    target[1] = good
    assert_wrapped(target)
    target[...] = 1
    assert target.numpy().tolist() == [1, 1, 1]


def test_each_replay_has_its_own_overflow_and_a_running_total_keeps_it():
    x = gf.zeros(4, "i32")
    running = gf.zeros((), "i32")
    with gf.CommandRecorder() as recorder:
        doubled = x.sum() * 2
        running += doubled
        fresh = gf.zeros((), "i32")
        fresh += doubled
        graph = recorder.capture()
    assert running.item() == 0

    x.write([2**30] * 4)
    graph.replay()
    assert_wrapped(doubled)
    kept = doubled + 0
    x.write([1, 2, 3, 4])
    graph.replay()
    assert doubled.item() == fresh.item() == 20
    assert_wrapped(kept)
    assert_wrapped(running)
    running.write(0)
    graph.replay()
    assert running.item() == 20


def test_floats_and_bools_pay_nothing_for_the_check():
    x = gf.zeros(5)
    with gf.CommandRecorder() as recorder:
        gf.cumsum(x) * x.sum() / (x > 0).sum()
        assert "overflow" not in recorder.get_stats().op_label_counts

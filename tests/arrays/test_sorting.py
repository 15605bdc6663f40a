"""Sorts, searches and sets, against NumPy."""

import numpy as np
import pytest

import gpuffn as gf
from tests.support.gradients import assert_gradients

SPECIAL = np.float32([np.nan, -np.inf, np.inf, 0.0, -0.0, 1e-40, -1.5, 1.5, 3e38])
POOLS = {
    "f32": SPECIAL,
    "i32": np.int32([-(2**31), -1, 0, 1, 2**31 - 2, 2**31 - 1]),
    "u32": np.uint32([0, 1, 2**31 - 1, 2**31, 2**32 - 1]),
    "bool": np.array([False, True]),
}
each_dtype = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


def assert_same(got, expected):
    expected = np.asarray(expected)
    expected = expected.astype(np.int32) if expected.dtype == np.int64 else expected
    np.testing.assert_array_equal(got.numpy(), expected, strict=True)


@pytest.mark.parametrize("pool", [SPECIAL, POOLS["i32"]], ids=["f32", "i32"])
def test_sorts_are_stable_in_both_directions(pool, rng):
    values = rng.choice(pool, (3, 37, 2))[::-1]
    x = gf.tensor(values[::-1])[::-1]
    for axis in range(3):
        ascending = values.argsort(axis, kind="stable")
        descending = values.shape[axis] - 1 - np.flip(np.flip(values, axis).argsort(axis, kind="stable"), axis)
        for order, is_descending in [(ascending, False), (descending, True)]:
            assert_same(gf.argsort(x, axis, descending=is_descending), order)
            got = gf.sort(x, axis, descending=is_descending).numpy()
            assert got.tobytes() == np.take_along_axis(values, order, axis).tobytes()


@each_dtype
def test_the_places_of_extremes(pool, rng):
    values = rng.choice(pool, (67, 5))
    for axis in (None, 0, 1):
        assert_same(gf.argmin(values, axis), values.argmin(axis))
        assert_same(gf.argmax(values, axis, True), values.argmax(axis, keepdims=True))


@pytest.mark.parametrize("pool", [SPECIAL, POOLS["i32"], POOLS["u32"]], ids=["f32", "i32", "u32"])
def test_searches_with_mixed_dtypes(pool, rng):
    table = rng.choice(pool, 41)
    order = table.argsort()
    for queries in (SPECIAL, POOLS["i32"], POOLS["u32"]):
        for side in ("left", "right"):
            expected = np.searchsorted(np.float64(table[order]), np.float64(queries), side)
            assert_same(gf.searchsorted(table, queries, side=side, sorter=order), expected)
        assert_same(gf.isin(queries, table[:3]), np.isin(np.float64(queries), np.float64(table[:3])))


def test_numbers_are_sought_too():
    assert gf.searchsorted(np.uint32([1, 2**32 - 1]), 2**31).item() == 1
    assert_same(gf.isin(np.float16([0.1, 0.2]), 0.1, invert=True), [False, True])


@each_dtype
def test_distinct_values_and_true_places(pool, rng):
    values = rng.choice(pool, (5, 3, 7)).T
    x = gf.tensor(values.T).T
    distinct, indices, inverse, counts = np.unique(values, True, True, True, equal_nan=False)
    results = [*gf.unique_all(x), *gf.unique_counts(x), *gf.unique_inverse(x), gf.unique_values(x), *gf.nonzero(x)]
    inverse = inverse.reshape(values.shape)
    expected = [distinct, indices, inverse, counts, distinct, counts, distinct, inverse, distinct, *values.nonzero()]
    for got, wanted in zip(results, expected, strict=True):
        assert_same(got, wanted)


def test_no_values_and_one():
    empty = gf.zeros((2, 0))
    assert gf.sort(empty).shape == gf.argsort(empty, 0).shape == gf.isin(empty, [1.0]).shape == (2, 0)
    assert [each.shape for each in gf.unique_all(empty)] == [(0,), (0,), (2, 0), (0,)]
    assert [each.shape for each in (*gf.nonzero(empty), *gf.nonzero(gf.zeros(3)))] == [(0,)] * 3
    assert_same(gf.searchsorted(empty[0], [1.0]), [0])
    assert [each.numpy().tolist() for each in gf.unique_all(gf.tensor(2.0))] == [[2.0], [0], 0, [1]]


def test_past_one_binding(small_device, rng):
    values = rng.integers(0, 999, (2, 25_003)).astype(np.int32)
    x = gf.tensor(values, device=small_device)
    assert_same(gf.argsort(x), values.argsort(kind="stable"))
    table = gf.sort(x[0])
    assert_same(table, np.sort(values[0]))
    assert_same(gf.searchsorted(table, x[1]), np.sort(values[0]).searchsorted(values[1]))
    assert_same(gf.nonzero(x[0])[0], values[0].nonzero()[0])


def test_the_gradient_of_a_sort(rng):
    values = rng.integers(0, 9, (3, 19, 2))
    assert_gradients(
        lambda x: gf.sort(x, 1, descending=True), lambda x: x.sort(dim=1, descending=True, stable=True).values, values
    )


def test_a_graph_sorts_and_searches_new_values(rng):
    x = gf.zeros(67)
    with gf.CommandRecorder() as recorder:
        ranks = gf.searchsorted(gf.sort(x), x)
        running = gf.cumsum(ranks)
        graph = recorder.capture()
    for _ in range(2):
        values = np.float32(rng.normal(size=67))
        x.write(values)
        graph.replay()
        assert_same(running, values.argsort().argsort().cumsum())


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: gf.nonzero(x)[0], [0, 2]), (gf.unique_values, [0, 3])],
    ids=["nonzero", "unique"],
)
def test_a_shape_that_depends_on_values_needs_them_and_is_never_captured(function, expected):
    x = gf.tensor([3, 0, 3])
    with gf.CommandRecorder() as recorder:
        with pytest.raises(gf.StateError, match=r"has not computed yet.*`where`"):
            function(x + 1)
        recorder.capture()
    with gf.CommandRecorder() as recorder:
        result = function(x) + 0
        with pytest.raises(gf.StateError, match="depends on a tensor's values"):
            recorder.capture()
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gf.sort(x, 2), "from -2 to 1"),
        (lambda x: gf.argmin(x[:0]), "argmin needs values"),
        (lambda x: gf.nonzero(x[0, 0]), "must have an axis"),
        (lambda x: gf.searchsorted(x, x), "x1 must have one axis"),
        (lambda x: gf.searchsorted(x[0], x, side="middle"), "side must be one of"),
        (lambda x: gf.searchsorted(x[0], x, sorter=[0, 1]), "sorter must have shape"),
        (lambda x: gf.searchsorted(x[0], x, sorter=x[0]), "sorter must hold indices"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(gf.Error, match=words):
        call(gf.zeros((2, 3)))

"""`einsum`, `tensordot`, `vecdot` and the corners of `@`, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support.gradients import assert_gradients

EINSUMS = {
    "ba": [(3, 5)],
    "ii": [(5, 5)],
    "iji->ji": [(3, 5, 3)],
    "i,i": [(67,), (67,)],
    "i, j -> ji": [(3,), (5,)],
    ",ij->j": [(), (3, 5)],
    "bhqd,bhkd->bqhk": [(2, 3, 5, 7), (2, 3, 1, 7)],
    "...ij,...jk": [(2, 1, 3, 5), (3, 5, 2)],
    "i...j,j->...i": [(3, 2, 5), (5,)],
    "ij,ij->i": [(3, 1), (3, 5)],
    "iij,kl,jk,j->il": [(3, 3, 5), (2, 7), (5, 2), (5,)],
    "aB,Bc": [(3, 5), (5, 2)],
}


@pytest.mark.parametrize(("subscripts", "shapes"), EINSUMS.items(), ids=EINSUMS)
def test_einsum_and_its_gradients(subscripts, shapes, rng):
    arrays = [rng.normal(size=shape) for shape in shapes]
    got = gf.einsum(subscripts, *arrays).numpy()
    np.testing.assert_allclose(got, np.einsum(subscripts, *arrays).astype("f4"), rtol=1e-5, atol=1e-5, strict=True)
    assert_gradients(lambda *xs: gf.einsum(subscripts, *xs), lambda *xs: torch.einsum(subscripts, *xs), *arrays)


def test_tensordot_vecdot_and_matrix_transpose(rng):
    a = rng.normal(size=(3, 5, 2))
    b = rng.normal(size=(5, 2, 3))
    for axes in (0, 2, ([0, -1], [2, 1])):
        assert_gradients(
            lambda x, y, n=axes: gf.tensordot(x, y, axes=n), lambda x, y, n=axes: torch.tensordot(x, y, n), a, b
        )
    assert_gradients(lambda x, y: gf.vecdot(x, y, axis=-2), lambda x, y: (x * y).sum(-2), a, b[:, :, 0])
    assert_gradients(gf.matrix_transpose, lambda x: x.mT, a)


def test_integers_bools_and_empty_axes(rng):
    a = rng.integers(-9, 9, (3, 5))
    np.testing.assert_array_equal(gf.einsum("ij,kj", a, a).numpy(), np.int32(a @ a.T), strict=True)
    np.testing.assert_array_equal(gf.matmul(a > 0, a.T > 0).numpy(), np.int32(a > 0) @ np.int32(a.T > 0), strict=True)
    for left, right in [((3, 0), (0, 2)), ((0,), (0,)), ((0, 2, 3), (3,)), ((2,), (0, 2, 3))]:
        expected = np.ones(left, "f4") @ np.ones(right, "f4")
        np.testing.assert_array_equal(gf.matmul(np.ones(left), np.ones(right)).numpy(), expected, strict=True)
    assert gf.einsum("ij,jk", np.ones((3, 0)), np.ones((0, 2))).numpy().tolist() == [[0, 0]] * 3


def test_narrow_floats_are_rounded_once():
    x = gf.tensor([300.0, 300.0, 1.0], "f16")
    y = gf.tensor([300.0, -300.0, 2.0], "f16")  # The products are past the range of f16.
    for result in (gf.vecdot(x, y), x @ y):
        assert (result.dtype, result.item()) == ("f16", 2.0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: gf.einsum("i.j", x), "must be of letters"),
        (lambda x: gf.einsum(x, [0, 1]), "must be text"),
        (lambda x: gf.einsum("ij,jk", x), "need 2 operands"),
        (lambda x: gf.einsum("ijk...", x), "must name each axis"),
        (lambda x: gf.einsum("...j->j", x), 'must have "..."'),
        (lambda x: gf.einsum("ij->k", x), "distinct letters"),
        (lambda x: gf.einsum("ij->ii", x), "distinct letters"),
        (lambda x: gf.einsum("ii", x), "one size"),
        (lambda x: gf.einsum("ij,jk", x, x), "'j' must broadcast"),
        (lambda x: gf.tensordot(x, x, axes=1), "one size"),
        (lambda x: gf.tensordot(x, x, axes=3), "axes must be from 0 to 2"),
        (lambda x: gf.vecdot(x, x[:, :1]), "one size"),
        (lambda x: gf.matrix_transpose(x[0]), "at least two axes"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(gf.Error, match=words):
        call(gf.zeros((2, 3)))

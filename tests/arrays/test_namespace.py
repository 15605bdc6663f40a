"""Creation, rearrangement and dtypes, and other libraries on our tensors."""

import einops.array_api
import ml_dtypes
import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close, run_python

CALLS = [
    lambda xp, x: xp.broadcast_to(x[:, :1], (2, 2, 3, 5)),
    lambda xp, x: xp.stack(xp.broadcast_arrays(x[0], x[:, :1])),
    lambda xp, x: xp.concat([x, x[0]], axis=None),
    lambda xp, x: xp.expand_dims(x, axis=(0, -1)),
    lambda xp, x: xp.squeeze(x[:1, :1], axis=1),
    lambda xp, x: xp.flip(x, axis=(0, 2)),
    lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    lambda xp, x: xp.permute_dims(x, (1, 2, 0)),
    lambda xp, x: xp.swapaxes(x, 0, -1),
    lambda xp, x: xp.reshape(xp.swapaxes(x, 0, 1), (3, 2, 5, 1), copy=False),
    lambda xp, x: xp.roll(x, (1, -7), axis=(1, 2)),
    lambda xp, x: xp.roll(x, 4),
    lambda xp, x: xp.tile(x[0], (2, 1, 3)),
    lambda xp, x: xp.repeat(x, 2, axis=1),
    lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1),
    lambda xp, x: xp.repeat(x, xp.asarray([2, 0, 1]), axis=1),
    lambda xp, x: xp.unstack(x, axis=1)[2],
    lambda xp, x: xp.concat(xp.split(x, [1, 4], axis=-1)[::-1], axis=2),
    lambda xp, x: xp.split(x, 3, axis=1)[1],
    lambda xp, x: xp.pad(x, ((0, 1), (2, 0), (1, 1))),
    lambda xp, x: xp.pad(x, (1, 4), "reflect"),
    lambda xp, x: xp.pad(x, 2, "wrap"),
    lambda xp, x: xp.tril(x, k=1),
    lambda xp, x: xp.triu(x, k=-1),
    lambda xp, x: xp.take(x, xp.asarray([4, -1, 0]), axis=2),
    lambda xp, x: xp.take_along_axis(x, xp.asarray([[[2], [0]], [[1], [1]]]), axis=1),
    lambda xp, x: xp.stack(xp.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0])),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_rearrangement_has_numpys_values_and_its_transposes_gradient(call, rng):
    values = rng.normal(size=(2, 3, 5)).astype(np.float32)
    expected = call(np, values)
    weights = rng.normal(size=expected.shape)
    x = gf.tensor(values)
    np.testing.assert_array_equal(call(gf, x).numpy(), expected, strict=True)
    _, (grad,) = gf.value_and_grad(lambda: (call(gf, x) * weights).sum(), [x])
    # It is linear, so each slope is its value on a unit vector.
    slopes = [(call(np, unit.reshape(values.shape)) * weights).sum() for unit in np.eye(values.size)]
    assert_close(grad.numpy().ravel(), slopes)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda xp: xp.full((2, 3), True), gf.bool),
        (lambda xp: xp.full(2, 7), gf.int32),
        (lambda xp: xp.full_like(xp.asarray([1.0]), 3), gf.float32),
        (lambda xp: xp.ones_like(xp.asarray([1, 2]), dtype=xp.uint32), gf.uint32),
        (lambda xp: xp.eye(2, 4, k=1), gf.float32),
        (lambda xp: xp.linspace(0, 1, 4, endpoint=False), gf.float32),
        (lambda xp: xp.astype(xp.asarray([0.0, -0.0, 0.5, np.nan]), xp.bool), gf.bool),
        (lambda xp: xp.pad(xp.asarray([1]), (1, 2), constant_values=(5, 6)), gf.int32),
    ],
)
def test_creation(call, dtype):
    assert (call(gf).numpy().tolist(), call(gf).dtype) == (call(np).tolist(), dtype)


def test_bfloat16_rounds_as_pytorchs(rng):
    values = np.array([*rng.normal(size=50) * 1e3, 1.00390625, 1.01171875, 3.4e38, np.inf, np.nan], np.float32)
    expected = torch.tensor(values).bfloat16()
    x = gf.tensor(values).astype(gf.bfloat16)
    assert (x.numpy().dtype, gf.tensor(expected).dtype) == (ml_dtypes.bfloat16, "bf16")
    np.testing.assert_array_equal(x.numpy().astype(np.float32), expected.float())
    np.testing.assert_array_equal((x[1:] * 3).numpy().astype(np.float32), (expected[1:] * 3).float())


def test_dtypes():
    assert (gf.ones(1) > 0).dtype == gf.bool
    assert gf.result_type(gf.float16, gf.ones(1, gf.bfloat16)) == gf.result_type(gf.int32, 0.5) == "f32"
    assert (gf.finfo(gf.bfloat16).eps, gf.iinfo(gf.uint32).max) == (2**-7, 2**32 - 1)
    assert [gf.isdtype(each, ("bool", "integral")) for each in (gf.bool, gf.uint32, gf.float16)] == [True, True, False]
    assert (gf.can_cast(gf.float16, gf.float32), gf.can_cast(gf.int32, gf.uint32)) == (True, False)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "std", "var", "max", "min", "argmax", "argmin", "any", "all", "cumsum"]
)
def test_numpys_reductions_stay_on_the_device(name, rng):
    values = rng.normal(size=(3, 5))
    for options in ({}, {"axis": 1}):
        got = getattr(np, name)(gf.tensor(values), **options)
        assert_close(got.numpy(), getattr(np, name)(values, **options))


def test_an_array_program_imports_neither_the_engine_nor_what_bfloat16_needs():
    program = "import sys, gpuffn as gf; (gf.ones(2) + 1).numpy(); print(*sys.modules)"
    modules = set(run_python("-c", program).stdout.split())
    assert modules & {"gpuffn", "gpuffn.engine", "ml_dtypes"} == {"gpuffn"}


def test_einops(rng):
    values = rng.normal(size=(2, 6, 5))
    x = gf.tensor(values)
    for name, pattern, more in [
        ("rearrange", "a (b c) d -> d (c a) b", ()),
        ("reduce", "a (b c) d -> c a", ("max",)),
        ("repeat", "a (b c) d -> a b (c 2) d", ()),
    ]:
        got = getattr(einops.array_api, name)(x, pattern, *more, b=3)
        assert_close(got.numpy(), getattr(einops, name)(values, pattern, *more, b=3))


_LIBRARIES = """
import numpy as np, scipy.special, sklearn
from sklearn import preprocessing
from sklearn.metrics import pairwise
import gpuffn as gf

sklearn.set_config(array_api_dispatch=True)
values = np.random.default_rng(0).normal(size=(7, 5))
scalers = [preprocessing.StandardScaler, preprocessing.MinMaxScaler, preprocessing.MaxAbsScaler, preprocessing.Normalizer]
metrics = [pairwise.euclidean_distances, pairwise.cosine_similarity, pairwise.rbf_kernel, pairwise.polynomial_kernel]
calls = [lambda x, scaler=scaler: scaler().fit_transform(x) for scaler in scalers]
calls += [lambda x, metric=metric: metric(x, x[:3] + 1) for metric in metrics]
calls += [scipy.special.logsumexp, lambda x: scipy.special.logsumexp(x, axis=1, b=abs(x))]
for call in calls:
    np.testing.assert_allclose(call(gf.tensor(values)).numpy(), call(values), 1e-4, 1e-5)
"""


def test_scikit_learn_and_scipy_give_our_tensors_back():
    done = run_python("-c", _LIBRARIES, SCIPY_ARRAY_API="1")  # SciPy reads that when it is imported.
    assert done.returncode == 0, done.stderr

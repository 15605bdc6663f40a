"""Pooling and interpolation, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from gpuffn.kernels import resample
from tests.support import assert_close
from tests.support.gradients import assert_gradients

WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 5), "stride": (3, 1), "padding": (1, 2)},
    {"kernel_size": (2, 4), "stride": (2, 3), "padding": 1, "ceil_mode": True},
    {"kernel_size": (7, 11), "ceil_mode": True},
]


def assert_like_torch(name, array, **options):
    assert_gradients(
        lambda x: getattr(gf, name)(x, **options), lambda x: getattr(functional, name)(x, **options), array
    )


@pytest.mark.parametrize(
    "options", [*WINDOWS, {"kernel_size": 3, "stride": 1, "dilation": (2, 3), "padding": 1}], ids=str
)
def test_max_pool(options, rng):
    assert_like_torch("max_pool2d", rng.normal(size=(2, 3, 7, 10)) - 3, **options)
    assert_like_torch("max_pool2d", rng.integers(0, 3, size=(3, 7, 10)), **options)  # Most windows have a tie.


def test_max_pool_of_nan_and_infinity(rng):
    array = rng.choice([np.nan, -np.inf, -np.inf, -np.inf, -np.inf, np.inf, 1], size=(9, 6, 7)).astype(np.float32)
    ours, theirs = gf.tensor(array), torch.tensor(array, requires_grad=True)
    expected = functional.max_pool2d(theirs, 2, 1, 1)
    np.testing.assert_array_equal(gf.max_pool2d(ours, 2, 1, 1), expected.detach())
    _, (grad,) = gf.value_and_grad(lambda: gf.max_pool2d(ours, 2, 1, 1).sum(), [ours])
    np.testing.assert_array_equal(grad, torch.autograd.grad(expected.sum(), theirs)[0])


@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_avg_pool(options, rng):
    for divisor in ({}, {"count_include_pad": False}, {"divisor_override": 7}):
        assert_like_torch("avg_pool2d", rng.normal(size=(2, 3, 7, 10)), **options, **divisor)


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("nearest", (13,)),
        ("nearest", (7, 10)),
        ("nearest-exact", (7, 10)),
        ("linear", (13,)),
        ("bilinear", (7, 10)),
        ("bicubic", (7, 10)),
        ("bicubic", (2, 3)),
        ("trilinear", (3, 4, 5)),
    ],
)
def test_interpolate(mode, sizes, rng):
    targets = [{"size": 1}, {"size": (23, 4, 5)[: len(sizes)]}, {"scale_factor": 2}, {"scale_factor": 0.7}]
    targets += [
        {"scale_factor": (1.73, 0.6, 1.0)[: len(sizes)], "recompute_scale_factor": each} for each in (None, True)
    ]
    for target in targets:
        for align_corners in [None] if "nearest" in mode else [False, True]:
            array = rng.normal(size=(2, 3, *sizes))
            assert_like_torch("interpolate", array, mode=mode, align_corners=align_corners, **target)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_factors_that_round_down_to_a_copy_or_a_doubling(mode, rng):
    assert_like_torch("interpolate", rng.normal(size=(1, 2, 3, 4)), scale_factor=(1.3, 2.2), mode=mode)


@pytest.mark.parametrize("limit", ["span_bytes", "work_budget", "_MOST_TAPS"])
def test_it_is_cut_to_fit(limit, device, monkeypatch, rng):
    value = {"span_bytes": 512, "work_budget": 1 << 14, "_MOST_TAPS": 2}[limit]
    monkeypatch.setattr(resample if limit.startswith("_") else device, limit, value)
    assert_like_torch("max_pool2d", rng.integers(0, 4, size=(1, 5, 141)), kernel_size=(3, 5), stride=2, padding=1)
    assert_like_torch("interpolate", rng.normal(size=(1, 2, 15, 13)), size=(9, 31), mode="bicubic")


def test_views_and_a_replay(rng):
    def network(library, x):
        return library.avg_pool2d(library.max_pool2d(library.interpolate(x[..., 1::2], 9, mode="bilinear"), 3, 1), 2)

    x = gf.zeros((2, 3, 5, 12))
    with gf.CommandRecorder() as recorder:
        y = network(gf, x)
        graph = recorder.capture()
    for _ in range(2):
        x.write(array := rng.normal(size=x.shape))
        graph.replay()
        assert_close(y, network(functional, torch.tensor(array)))


def test_empty_batches_and_narrow_floats():
    x = gf.zeros((0, 2, 4, 4))
    _, (grad,) = gf.value_and_grad(lambda: gf.max_pool2d(gf.interpolate(x, 6), 2).sum(), [x])
    assert grad.shape == x.shape
    y = gf.avg_pool2d(gf.ones((1, 4, 4), "f16"), 4)
    assert (y.dtype, y.item()) == ("f16", 1)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("max_pool2d", {"kernel_size": 6}, "window of 6"),
        ("max_pool2d", {"kernel_size": 3, "padding": 2}, "at most half"),
        ("max_pool2d", {"kernel_size": None}, "kernel_size must be an integer"),
        ("avg_pool2d", {"kernel_size": 2, "divisor_override": 0}, "divisor_override"),
        ("interpolate", {}, "either size or scale_factor"),
        ("interpolate", {"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ("interpolate", {"size": (2, 2, 2)}, "size must be one number"),
        ("interpolate", {"scale_factor": 0.1}, "each size after scale_factor"),
        ("interpolate", {"size": 2, "mode": "linear"}, "1 spatial axes"),
        ("interpolate", {"size": 2, "mode": "area"}, "mode must be one of"),
        ("interpolate", {"size": 2, "align_corners": True}, "align_corners must be None"),
    ],
)
def test_bad_arguments(name, options, words):
    with pytest.raises(gf.Error, match=words):
        getattr(gf, name)(np.ones((1, 2, 5, 5)), **options)

import numpy as np
import pytest

import gpuffn as gf
from tests.support import assert_close
from tests.support.oracles import inv_rms

SHAPES = [(1,), (3, 7), (2, 5, 64), (19, 577), (2, 4100), (1, 1 << 17), (0, 8)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_option(shape, schedules, rng):
    (x, before, after), weight = rng.normal(size=(3, *shape)), rng.normal(size=shape[-1])
    got = gf.run_rmsnorm(
        x, weight, 1e-3, pre_residual=before, residual=after, output_scale=-2, rmsnorm_weight_offset=True
    )
    assert_close(got, -2 * ((x + before) * inv_rms(x + before, 1e-3) * (1 + weight) + after))


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_stats(shape, schedules, rng):
    x, residual = rng.normal(size=(2, *shape))
    stats = gf.run_rmsnorm_stats(x, residual)
    assert_close(stats.prenorm_sum, x + residual)
    assert_close(stats.inv_rms, inv_rms(x + residual)[..., 0])
    stats = gf.run_rmsnorm_stats(x, eps=0.5)
    assert_close(stats.prenorm_sum, x)
    assert_close(stats.inv_rms, inv_rms(x, 0.5)[..., 0])


def test_squares_beyond_f16():
    got = gf.run_rmsnorm([1e5, -1e5, 795, 0], np.ones(4))
    np.testing.assert_allclose(got.numpy(), [1.414191, -1.414191, 0.0112428, 0], rtol=1e-5)
    x = np.array([[6e4, -6e4, 795, 0]], np.float16)
    assert_close(gf.run_rmsnorm(x, np.ones(4, np.float16)), x * inv_rms(x))


def test_more_rows_than_a_grid_axis(schedules, rng, monkeypatch, device):
    monkeypatch.setitem(device.limits, "max-compute-workgroups-per-dimension", 100)
    x = rng.normal(size=(65_537, 4))
    assert_close(gf.run_rmsnorm(x, np.ones(4)), x * inv_rms(x))


def test_over_the_binding_limit(small_device, rng):
    x, weight = rng.normal(size=(1000, 77)), rng.normal(size=77)
    assert_close(gf.run_rmsnorm(x, weight, residual=x, device=small_device), x * inv_rms(x) * weight + x)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"weight": np.ones(5)}, "weight must have shape"), ({"eps": -1}, "eps"), ({"residual": np.ones(4)}, "residual")],
)
def test_errors(options, words):
    with pytest.raises(gf.ArgumentError, match=words):
        gf.run_rmsnorm(**{"input": np.ones((2, 4)), "weight": np.ones(4)} | options)

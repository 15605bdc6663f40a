"""A GPU's schedule for attention over tensors. At the spec's floor these run the other one."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.kernels.flash_schedules import FlashSchedule, flash_schedule
from gpuffn.ops.attention import banded_attention
from gpuffn.runtime.commands import Dispatch
from tests.kernels.test_attention_op import check, normals, reference
from tests.support import assert_close, set_family


@pytest.fixture(autouse=True)
def on_a_gpu(device, monkeypatch):
    set_family(monkeypatch, device, "hardware")


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [(133, 70, {"causal": True}), (70, 301, {"window": 150}), (5, 203, {"scale": -0.3}), (1, 333, {"window": 290})],
)
def test_small_heads_with_a_mask(queries, keys, options, rng):
    arrays = normals(rng, (4, queries, 22), (2, keys, 22), (2, keys, 8), (4, queries, keys))
    arrays[3][rng.random(arrays[3].shape) < 0.3] = -np.inf
    arrays[3][1, 0] = -np.inf
    arrays[3][2, 0, :160] = -np.inf
    check(arrays, **options)


@pytest.mark.parametrize(("queries", "keys"), [(70, 131), (67, 300)])
def test_large_heads_whose_keys_take_several_dispatches(queries, keys, rng, monkeypatch):
    monkeypatch.setattr(FlashSchedule, "stretch", 100)
    check(normals(rng, (2, queries, 68), (1, keys, 68), (1, keys, 128)), causal=True)


@pytest.mark.parametrize("which", range(4))
def test_nan_propagates_through_split_keys(which, rng):
    arrays = normals(rng, (2, 5, 4), (2, 200, 4), (2, 200, 4), (2, 5, 200))
    arrays[which][1, 2, 3] = np.nan
    expected = reference(*(torch.tensor(each).double() for each in arrays)).isnan().numpy()
    np.testing.assert_array_equal(np.isnan(gf.attention(*arrays[:3], mask=arrays[3]).numpy()), expected)


def test_packed_sequences_see_only_themselves(device, rng):
    ends = [0, 3, 70, 71, 150]
    spans = np.array([[start, stop] for start, stop in pairwise(ends) for _ in range(start, stop)], np.uint32)
    arrays = normals(rng, *[(2, 150, 40)] * 3)
    with gf.CommandRecorder():
        output = banded_attention(*map(gf.tensor, arrays), 40**-0.5, (-150, 150), spans=gf.tensor(spans))
    for start, stop in pairwise(ends):
        expected = reference(*(torch.tensor(each[:, start:stop]).double() for each in arrays))
        assert_close(output.numpy()[:, start:stop], expected)


def test_one_query_fills_the_gpu(device, rng):
    arrays = normals(rng, (8, 1, 72), (2, 4099, 72), (2, 4099, 72))
    with gf.CommandRecorder() as recorder:
        output = gf.attention(*arrays, causal=True)
        grids = [each.grid for each in recorder.commands if isinstance(each, Dispatch)]
    assert_close(output, reference(*(torch.tensor(each).double() for each in arrays)))
    assert len(grids) == 2
    assert grids[0][0] == 128 or not flash_schedule(device, "output", 72).is_tiled

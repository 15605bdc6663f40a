"""The widest kernels of clipping and of the optimizers are held to the bounds."""

import pytest

import gpuffn as gf
from tests.drivers.test_models import assert_within_bounds

pytestmark = pytest.mark.drivers


def test_200_tensors(device, compiled):
    before = len(compiled)
    params, grads = ([gf.zeros(100 + index, device=device) for index in range(200)] for _ in range(2))
    for kind in (gf.optim.AdamW, gf.optim.Rprop, gf.optim.SGD):
        optimizer = kind(params)
        with gf.CommandRecorder(device) as recorder:
            optimizer.step(gf.optim.clip_grad_norm(grads, 1.0).grads)
        assert recorder.get_stats().op_count < 60
    assert_within_bounds(compiled[before:], "optim/")

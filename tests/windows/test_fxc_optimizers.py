"""Clipping and the optimizers through FXC. A refusal raises a ShaderError."""

import pytest

import gpuffn as gf
from tests.windows.test_fxc import device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


def test_clipping_and_steps(device, watched):  # noqa: F811
    params, grads = ([gf.zeros(3, device=device) for _ in range(40)] for _ in range(2))
    with gf.CommandRecorder(device):
        clipped = gf.optim.clip_grad_norm(grads, 1.0).grads
        gf.optim.AdamW(params).step(clipped)
        gf.optim.Rprop(params[:2]).step(grads[:2])
        gf.optim.SGD(params[:2]).step(grads[:2])
    assert watched.accepted
    assert not watched.refused

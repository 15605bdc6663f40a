import numpy as np
import torch

import gpuffn as gf
from tests.support import assert_close


def assert_gradients(ours, theirs, *arrays):
    """The same value, and the same gradients of a random mix of it, as PyTorch's in float64."""
    arrays = [np.float64(np.float32(each)) for each in arrays]
    inputs, oracle_inputs = list(map(gf.tensor, arrays)), [torch.tensor(each, requires_grad=True) for each in arrays]
    expected, results = theirs(*oracle_inputs), []
    mix = np.random.default_rng(0).normal(size=expected.shape)
    _, grads = gf.value_and_grad(lambda: results.append(ours(*inputs)) or (results[0] * mix).sum(), inputs)
    assert_close(results[0], expected.detach())
    for got, wanted in zip(grads, torch.autograd.grad(expected, oracle_inputs, torch.tensor(mix)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * max(wanted.abs().max().item(), 0.1))

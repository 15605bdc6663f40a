"""Clipping and the optimizers on many tensors at once, against PyTorch's in float64."""

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close

OPTIONS = {
    "AdamW": {"lr": 0.1, "weight_decay": 0.3},
    "Rprop": {"lr": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.8, "dampening": 0.2, "weight_decay": 0.1},
}


class Run:
    """One of our optimizers beside PyTorch's."""

    def __init__(self, name, params):
        self.params = params
        self.theirs = [torch.tensor(param.numpy(), dtype=torch.float64, requires_grad=True) for param in params]
        self.optimizer = getattr(gf.optim, name)(params, **OPTIONS[name])
        self.oracle = getattr(torch.optim, name)(self.theirs, **OPTIONS[name])

    def step(self, grads, max_norm=None):
        for param, grad in zip(self.theirs, grads, strict=True):
            param.grad = None if grad is None else torch.tensor(np.asarray(grad).astype("f8"))
        if max_norm:
            grads, norm = gf.optim.clip_grad_norm(grads, max_norm)
            assert_close(norm, torch.nn.utils.clip_grad_norm_(self.theirs, max_norm), 1e-5)
        self.optimizer.step(grads)
        self.oracle.step()

    def check(self):
        for got, wanted in zip(self.params, self.theirs, strict=True):
            assert_close(got, wanted.detach(), 1e-5)
        state = self.optimizer.state_dict()["state"]
        expected = self.oracle.state_dict()["state"]
        assert state.keys() == expected.keys()
        for index, entry in expected.items():
            for name, wanted in entry.items():
                assert_close(state[index][name], wanted, 1e-5)


def normals(rng, shapes, device):
    return [gf.tensor(rng.normal(size=shape), "f32", device=device) for shape in shapes]


def without_some(rng, grads):
    return [None if rng.random() < 0.3 else grad for grad in grads]


def test_more_tensors_than_a_dispatch_takes(schedules, device, rng):
    shapes = [(), (0, 3), (1024,), (2, 1024), (5000,), *rng.integers(2, 2500, 53)]
    run = Run("AdamW", normals(rng, shapes, device))
    run.step(normals(rng, shapes, device), max_norm=2.0)
    run.step(without_some(rng, normals(rng, shapes, device)), max_norm=1e6)
    run.check()


@pytest.fixture(scope="module")
def narrow_device():
    return gf.Device(
        limits={"max-storage-buffers-per-shader-stage": 8, "max-storage-buffer-binding-size": 16 << 10}, features=()
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_tensors_and_state_larger_than_a_binding(name, narrow_device, rng):
    shapes = [(3, 3001), (0,), (4100,), (1500,), (2100,), *rng.integers(2, 200, 9)]
    run = Run(name, normals(rng, shapes, narrow_device))
    run.step(without_some(rng, normals(rng, shapes, narrow_device)))
    run.step(normals(rng, shapes, narrow_device), max_norm=2.0)
    run.optimizer = getattr(gf.optim, name)(run.params)
    run.optimizer.load_state_dict(run.oracle.state_dict())
    run.step(without_some(rng, normals(rng, shapes, narrow_device)))
    run.check()


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_views_dtypes_and_shared_memory(max_norm, device, rng):
    whole, flat, square = normals(rng, [40, 40, (3, 3)], device)
    around = whole.numpy()
    params = [whole[5:14].reshape(3, 3), *normals(rng, [(3, 3)] * 7, device)]
    run = Run("SGD", params)
    views = [square.T, flat[1:10].reshape(3, 3), flat[7:16].reshape(3, 3)]
    run.step([*views, square.astype("f16"), square.astype("bf16"), square.numpy(), params[0], params[7]], max_norm)
    run.check()
    assert np.array_equal(np.delete(whole.numpy(), np.s_[5:14]), np.delete(around, np.s_[5:14]))


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_clipping_by_a_norm_that_is_zero_or_not_finite(value):
    arrays = [np.array([value, 0], "f4"), np.array([value != 0], "f4")]
    theirs = [torch.zeros(each.shape, requires_grad=True) for each in arrays]
    for param, values in zip(theirs, arrays, strict=True):
        param.grad = torch.tensor(values)
    grads, norm = gf.optim.clip_grad_norm(arrays, 1.0)
    np.testing.assert_array_equal(norm.numpy(), torch.nn.utils.clip_grad_norm_(theirs, 1.0))
    for got, param in zip(grads, theirs, strict=True):
        np.testing.assert_array_equal(got.numpy(), param.grad)


def test_clipping_has_no_gradient():
    x = gf.ones(3)
    with pytest.raises(gf.Error, match="clip_grad_norm has no gradient"):
        gf.value_and_grad(lambda: gf.optim.clip_grad_norm([x, x], 1.0).grads[0].sum(), [x])


def test_a_rate_may_be_set_while_a_step_is_recorded():
    param = gf.zeros(1)
    optimizer = gf.optim.SGD([param], lr=1.0)
    with gf.CommandRecorder():
        optimizer.step([[1.0]])
        optimizer.lr = 2.0
    assert param.item() == -2


def test_clipping_in_place_scales_the_given_tensors(rng):
    arrays = [rng.normal(size=shape) for shape in [(3, 5), (2500,), ()]]
    grads = [gf.tensor(each) for each in arrays]
    clipped, norm = gf.optim.clip_grad_norm([*grads, None], 0.5, in_place=True)
    expected = np.sqrt(sum((each**2).sum() for each in arrays))
    assert_close(norm, expected)
    for grad, result, array in zip(grads, clipped, arrays, strict=False):
        assert result is grad
        assert_close(grad, array * 0.5 / expected)
    with pytest.raises(gf.ArgumentError, match="share no memory"):
        gf.optim.clip_grad_norm([grads[0], grads[0][1]], 0.5, in_place=True)
    with pytest.raises(gf.ArgumentError, match="consecutive"):
        gf.optim.clip_grad_norm([grads[0].T], 0.5, in_place=True)

"""`checkpoint` and `has_aux`."""

import copy

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Pool
from tests.arrays.test_custom_function import product
from tests.support import assert_close
from tests.support.gradients import assert_gradients

TAKE = Pool.take


def test_gradients_reach_arguments_and_closed_over_tensors(rng):
    def ours(x, weight):
        def block(x, *, times):
            y = gf.checkpoint(lambda: gf.tanh(x @ weight.T))()
            y += x[:, :1]
            return {"y": product(y, y) * times, "same": x, "weight": weight, "count": 3}

        result = gf.checkpoint(block)(x, times=2)
        return result["y"] * result["same"].sum() + result["weight"][:, 0] * result["count"]

    def theirs(x, weight):
        return (torch.tanh(x @ weight.T) + x[:, :1]) ** 2 * 2 * x.sum() + weight[:, 0] * 3

    assert_gradients(ours, theirs, rng.normal(size=(3, 5)), rng.normal(size=(7, 5)))


def test_a_function_may_write_to_its_argument(rng):
    def block(x):
        x[1:] *= x[:-1] + 1
        return x

    def theirs(x):
        return 2 * torch.cat([x[:1] * 2, x[1:] * 2 * (x[:-1] * 2 + 1)])

    assert_gradients(lambda x: gf.checkpoint(block)(y := x * 2) + y, theirs, rng.normal(size=7))


def test_a_result_that_is_not_returned_never_gets_a_silent_zero():
    x = gf.ones(3)
    kept = []
    block = gf.checkpoint(lambda: kept.append(x * 3) or x * 2)
    with pytest.raises(gf.UnsupportedError, match="did not return"):
        gf.value_and_grad(lambda: (block() + kept[0]).sum(), [x])


class Block(gf.nn.Module):
    def __init__(self):
        self.linear = gf.nn.Linear(5, 5)
        self.norm = gf.nn.BatchNorm1d(5)
        self.dropout = gf.nn.Dropout(0.5)
        self.register_buffer("mean", np.zeros(5))
        self.register_buffer("calls", np.zeros(2, np.int32))
        self.register_buffer("key", gf.random.key(3))

    def __call__(self, x):
        self.key, noise_key = gf.random.split(self.key)
        y = self.dropout(self.linear(self.norm(x) - self.mean)) * gf.random.normal(noise_key, x.shape)
        self.mean = 0.5 * self.mean + y.detach().mean(0)
        self.calls[1:] += 1
        return y


@pytest.mark.parametrize("replays", [False, True])
def test_masks_are_drawn_again_and_buffers_are_updated_once(replays, rng):
    plain = Block()
    twin = copy.deepcopy(plain)
    x = gf.tensor(rng.normal(size=(3, 5)))

    def step(block, call):
        return gf.value_and_grad(lambda: (call(call(x)) ** 2).sum(), [x, *block.parameters()])[1]

    with gf.CommandRecorder() as recorder:
        grads = step(twin, gf.checkpoint(twin))
        graph = recorder.capture()
    for _ in range(2):
        if replays:
            graph.replay()
        else:
            grads = step(twin, gf.checkpoint(twin))
        for got, wanted in zip(grads, step(plain, plain), strict=True):
            assert_close(got, wanted.numpy())
    np.testing.assert_equal(twin.state_dict(), plain.state_dict())
    assert twin.calls.numpy().tolist() == [0, 4]


def test_it_saves_memory(monkeypatch):
    monkeypatch.setattr(Pool, "take", TAKE)  # The poisoning pool never reuses storage.
    blocks = [gf.nn.Sequential(*(gf.nn.RMSNorm(16) for _ in range(8))) for _ in range(8)]
    x = gf.ones((256, 16))
    allocate = Device.take
    sizes = []
    monkeypatch.setattr(Device, "take", lambda *args: sizes.append(args[1]) or allocate(*args))

    def activations(wrap):
        sizes.clear()
        net = gf.nn.Sequential(*map(wrap, blocks))
        with gf.CommandRecorder() as recorder:
            gf.value_and_grad(lambda: net(x).sum(), [x])
            recorder.abort()
        return sum(size >= x.nbytes for size in sizes)

    assert activations(gf.checkpoint) < 24
    assert activations(lambda block: block) > 64


def test_a_closed_over_tensor_that_changes_is_an_error():
    x = gf.ones(3)
    key = gf.tensor(gf.random.key(0))

    def loss():
        y = gf.checkpoint(lambda: x * gf.random.uniform(key, 3))()
        key.write(gf.random.key(1))
        return y.sum()

    with pytest.raises(gf.StateError, match="written after the forward pass"):
        gf.value_and_grad(loss, [x])


def test_has_aux():
    x = gf.tensor([1.0, 2.0])
    (value, aux), (grad,) = gf.value_and_grad(lambda: ((x * x).sum(), {"twice": x * 2}), [x], has_aux=True)
    assert value.item() == 5
    assert aux["twice"].numpy().tolist() == grad.numpy().tolist() == [2, 4]
    with pytest.raises(gf.ArgumentError, match="pair"):
        gf.value_and_grad(x.sum, [x], has_aux=True)

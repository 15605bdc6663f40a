"""`checkpoint` and `has_aux`."""

import copy

import numpy as np
import pytest
import torch

import gpuffn as gf
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Pool
from gpuffn.runtime.tape import track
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


def labels_of_step(loss, tensors):
    with gf.CommandRecorder() as recorder:
        _, grads = gf.value_and_grad(loss, tensors)
        return recorder.get_stats().op_label_counts, grads


def test_the_second_run_leaves_out_a_last_product_that_nothing_reads(schedules, rng):
    """A GPU splits a product this narrow into several dispatches."""
    values, first, last = rng.normal(size=(3, 8)), rng.normal(size=(8192, 8)), rng.normal(size=(8, 8192))
    x = gf.tensor(values)
    weights = [gf.weight(each.astype(np.float32)) for each in (first, last)]

    def block():
        return gf.linear(gf.tanh(gf.linear(x, weights[0], label="first")), weights[1], label="last") + x

    plain, _ = labels_of_step(lambda: block().sum(), [x])
    labels, (grad,) = labels_of_step(lambda: gf.checkpoint(block)().sum(), [x])
    assert labels["last"] == plain["last"]
    assert labels["first"] == 2 * plain["first"]
    assert sum(labels.values()) <= sum(plain.values()) + plain["first"] + 2  # The tanh, and a copy.
    assert_close(grad, (1 - np.tanh(values @ first.T) ** 2) * last.sum(0) @ first + 1)


def test_the_second_run_keeps_last_ops_that_a_gradient_reads(rng):
    def written_last(x):
        y = x * 2
        y[1:] = gf.sin(x[:-1])
        return y * y

    def theirs(x):
        return torch.cat([x[:1] * 2, torch.sin(x[:-1])]) ** 2

    assert_gradients(gf.checkpoint(written_last), theirs, rng.normal(size=7))
    # This rule reads a result of the forward pass that it does not name among its saved values.
    labels = [1, 0, 2]
    assert_gradients(
        gf.checkpoint(lambda x: gf.cross_entropy(x * 2, labels)),
        lambda x: torch.nn.functional.cross_entropy(x * 2, torch.tensor(labels)),
        rng.normal(size=(3, 4)),
    )


def test_the_second_run_keeps_every_piece_of_a_large_op(device, monkeypatch, rng):
    monkeypatch.setattr(device, "work_budget", 1 << 20)
    values = rng.normal(size=50_000)
    x = gf.tensor(values)
    labels, (grad,) = labels_of_step(lambda: gf.checkpoint(gf.exp)(x).sum(), [x])
    assert sum(count for label, count in labels.items() if "exp" in label) > 4
    assert_close(grad, np.exp(values))


def test_a_rule_that_knows_only_a_view_of_an_argument_and_returns_no_gradient_still_runs():
    values = gf.ones(6)
    total = gf.zeros(3)

    def rule(grads, wanted):
        total[...] += grads[0]
        return [None]

    def block(values):
        output = values.span(2, 3).detach()
        track([values.span(2, 3)], [output], rule)
        return output * 5

    gf.value_and_grad(lambda: gf.checkpoint(block)(values).sum(), [values])
    assert total.numpy().tolist() == [5, 5, 5]

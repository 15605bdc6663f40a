"""Indexing, assignment and in-place operators, as in NumPy."""

import copy
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close


def random_key(rng, shape):
    """With arrays that broadcast together, or one mask."""
    key = []
    axis = 0
    has_mask = rng.random() < 0.3
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        kind = rng.choice(["integer", "slice", "new", "array"])
        if kind == "array" and has_mask:
            covered = shape[axis : axis + rng.randrange(3)]
            mask = np.array(rng.choices([True, False], k=int(np.prod(covered)))).reshape(covered)
            return (*key, mask)
        array = np.array(rng.choices(range(-size, size), k=2)).reshape(rng.choice([(2,), (2, 1)]))
        items = {"integer": rng.randrange(-size, size), "slice": slice(None, None, rng.choice([1, 2, -1]))}
        key.append(array if kind == "array" else items.get(kind))
        axis += kind != "new"
    if axis == len(shape) and rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), ...)
    return tuple(key)


@pytest.mark.parametrize("on_device", [False, True])
def test_any_key_reads_and_writes_as_in_numpy(on_device):
    for seed in range(60):
        values = np.arange(30, dtype=np.int32).reshape(2, 3, 5)
        key = random_key(random.Random(seed), values.shape)
        own = tuple(gf.tensor(each) if on_device and isinstance(each, np.ndarray) else each for each in key)
        x = gf.tensor(values)
        np.testing.assert_array_equal(x[own].numpy(), values[key], str(key), strict=True)
        new = -1 - np.arange(values[key].size).reshape(values[key].shape)
        x[own] = new
        values[key] = new
        np.testing.assert_array_equal(x.numpy(), values, str(key))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "u32", "bool"])
def test_every_dtype_is_read_and_written_by_index(dtype):
    x = gf.zeros(5, dtype)
    x[[3, 0]] = 1
    x[1] = gf.ones(())
    assert (x[::-1][[0, 1, 3, 4]].numpy().tolist(), x.dtype) == ([0, 1, 1, 1], dtype)


def test_an_index_out_of_range_in_a_tensor_touches_nothing():
    x = gf.tensor([[1.0, 2.0], [3.0, 4.0]])
    key = gf.tensor([0, 2, 1]), gf.tensor([2, 0, -1])
    np.testing.assert_array_equal(x[key].numpy(), [np.nan, np.nan, 4])
    x[key] = 9
    assert x.numpy().tolist() == [[1, 2], [3, 9]]


def test_a_mask_selects():
    x = gf.tensor([10.0, 20.0, 30.0])
    assert x[gf.tensor([True, False, True])].numpy().tolist() == [10, 30]
    assert x[(x > 15) * (x < 25)].numpy().tolist() == [20]
    with pytest.raises(gf.IndexingError, match="a mask must have the shape"):
        x[gf.tensor([True, False])]
    with pytest.raises(gf.StateError, match="depends on values"), gf.CommandRecorder():
        x[x > 15]


def test_an_update_is_in_place_also_in_a_graph():
    parameters = [gf.ones(3), gf.ones(2)]
    x = gf.zeros(3)
    with gf.CommandRecorder() as recorder:
        for parameter in parameters:
            parameter -= 0.25 * gf.ones_like(parameter)
        view = x[:2]
        view += 1
        total = gf.ones(3)
        total += x
        graph = recorder.capture()
    for _ in range(2):
        graph.replay()
    assert [each.numpy().tolist() for each in (*parameters, x, total)] == [[0.5] * 3, [0.5] * 2, [2, 2, 0], [3, 3, 1]]


def test_overlapping_views_are_read_before_they_are_written():
    x = gf.arange(5)
    x[1:] += x[:-1]
    assert x.numpy().tolist() == [0, 1, 3, 5, 7]
    x[[4, 3, 2, 1, 0]] = x
    assert x.numpy().tolist() == [7, 5, 3, 1, 0]


def test_what_a_tensor_cannot_hold_is_refused():
    x = gf.arange(3)
    with pytest.raises(gf.ArgumentTypeError, match="cannot hold"):
        x /= 2
    with pytest.raises(gf.ArgumentError, match="keep the shape"):
        x += gf.arange(6).reshape(2, 3)
    with pytest.raises(gf.ArgumentError, match="broadcast view"):
        gf.broadcast_to(x, (2, 3))[0:] = 1
    with pytest.raises(gf.ArgumentError, match="from -2147483648"):
        x[0] = 2**40
    assert x.numpy().tolist() == [0, 1, 2]


def written_by(write):
    def compute(a):
        out = gf.zeros(3)
        with gf.CommandRecorder() as recorder:
            write(recorder, out[:2], a * 2)
        return out

    return compute


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: gf.tensor([a[0] * 2, a[1] * 2]),
        lambda a: gf.tensor(a * 2),
        lambda a: gf.zeros(2) + [[a[0] * 2, a[1] * 2]],  # noqa: RUF005 (this adds)
        lambda a: gf.full((2, 2), a),
        written_by(lambda recorder, target, value: target.write(value)),
        written_by(lambda recorder, target, value: recorder.write(target, value)),
        written_by(lambda recorder, target, value: recorder.copy(value, target)),
    ],
)
def test_a_copy_stays_on_the_device_and_has_a_gradient(compute, monkeypatch):
    a = gf.tensor([1.0, 2.0])
    with monkeypatch.context() as patch:
        patch.setattr(gf.Tensor, "start_read", Mock(side_effect=AssertionError))
        _, (grad,) = gf.value_and_grad(lambda: compute(a).sum(), [a])
    assert grad.numpy().tolist() == [2, 2]


def test_a_graph_writes_a_tensors_new_values():
    a, buffer = gf.ones(2), gf.zeros(2)
    with gf.CommandRecorder() as recorder:
        recorder.write(buffer, a)
        graph = recorder.capture()
    a.write([3, 4])
    graph.replay()
    assert buffer.numpy().tolist() == [3, 4]


def test_a_gradient_keeps_the_values_that_are_overwritten():
    def forward(xp, x):
        y = x + 1
        y += xp.tanh(y)
        z = xp.exp(y)
        y[0] = 5
        rows = xp.stack([y, y])
        rows[1] = xp.sigmoid(rows[0])
        return z.sum() + rows.sum()

    x = gf.tensor([0.5, -1.0])
    leaf = torch.tensor([0.5, -1.0], requires_grad=True)
    forward(torch, leaf).backward()
    assert_close(gf.value_and_grad(lambda: forward(gf, x), [x])[1][0].numpy(), leaf.grad)


def test_a_copy_has_memory_of_its_own():
    x = gf.ones(2)
    copies = [copy.copy(x), copy.deepcopy(x), gf.asarray(x, copy=True), gf.reshape(x, -1, copy=True)]
    x += 1
    assert [each.numpy().tolist() for each in copies] == [[1, 1]] * 4


def gradient(forward, x):
    return gf.value_and_grad(forward, [x])[1][0].tolist()


def test_a_list_of_parameters_stays_on_the_device():
    weight = gf.nn.RMSNorm(2).weight
    assert gradient(lambda: gf.tensor([weight, weight]).sum(), weight) == [2, 2]


def test_what_an_array_replaces_has_no_gradient():
    x = gf.ones(3)

    def forward():
        x.write([1, 2, 3])
        doubled = x * 2
        doubled[:2].write([0, 0])
        return doubled.sum()

    assert gradient(forward, x) == [0, 0, 2]


def test_a_checkpoint_keeps_an_integer_that_is_changed_later():
    x = gf.ones(1)

    def forward():
        position = gf.tensor(0)
        block = gf.checkpoint(lambda h: h * (position + 1))
        h = x
        for _ in range(2):
            h = block(h)
            position += 1
        return h.sum()

    assert gradient(forward, x) == [2]


def test_a_custom_function_may_write_to_an_argument_that_it_returns():
    @gf.custom_function
    def double(h):
        h *= 2
        return h

    double.vjp(lambda inputs, grad, output: grad * 2)
    x = gf.ones(1)

    def forward():
        h = x + 0
        double(h)
        return h.sum()

    assert gradient(forward, x) == [2]


def test_a_graph_cannot_freeze_the_bound_of_a_slice():
    bound = gf.tensor(1)
    with pytest.raises(gf.StateError, match="cannot be captured"), gf.CommandRecorder() as recorder:
        gf.ones(3)[bound:].sum()
        recorder.capture()


def test_small_writes_as_numpy_has_them():
    x = gf.zeros((3, 2), "u32")
    x[:, :0] = 1
    x[0] = [3_000_000_000, 1]
    row = gf.take(x, 0, axis=0)
    row += 1
    assert x[0].tolist() == [3_000_000_000, 1]
    with pytest.raises(gf.ArgumentError, match="must be from 0"):
        x[0] = [-1, 1]

"""Chains of elementwise ops. These use the real pool, since its reuse of storage is what a chain must survive."""

import gc
import itertools
import random

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.nn.layer import FeedForward
from gpuffn.runtime import fusion
from gpuffn.runtime.fusion_flow import Use
from tests.support import SPEC_FLOOR

GELUS = {
    "power": lambda x, tanh: 0.5 * x * (1 + tanh(0.79788456 * (x + 0.044715 * x**3))),
    "products": lambda x, tanh: 0.5 * x * (1 + tanh(0.79788456 * (x + 0.044715 * x * x * x))),
}


def recorded(work, device=None):
    """The result of `work`, and the labels of its dispatches."""
    with gf.CommandRecorder(device) as recorder:
        result = work()
    return result, [each.label for each in recorder.get_stats().dispatches]


@pytest.fixture(scope="module")
def floor_device():
    return gf.Device(limits=SPEC_FLOOR, features=())


@pytest.mark.parametrize(("form", "size"), [("power", 300_001), ("products", 60)])
def test_a_gelu_is_one_dispatch_and_its_gradient_another(form, size, floor_device, rng):
    values = rng.standard_normal(size, np.float32)
    x = gf.tensor(values, device=floor_device)
    # A tiny imaginary step gives the slope to float64's precision. PyTorch is not installed under Wine.
    stepped = GELUS[form](values.astype(np.float64) + 1e-20j, np.tanh)
    expected = stepped.real
    slopes = stepped.imag / 1e-20

    y, labels = recorded(lambda: GELUS[form](x, gf.tanh), floor_device)
    assert len(labels) == 1
    assert "tanh" in labels[0]
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-6)

    (_, (grad,)), labels = recorded(lambda: gf.value_and_grad(lambda: GELUS[form](x, gf.tanh).sum(), [x]), floor_device)
    assert len(labels) == len(recorded(x.sum, floor_device)[1]) + 2
    np.testing.assert_allclose(grad.numpy(), slopes, atol=2e-6)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_an_update_in_place_is_one_dispatch_at_every_replay(dtype):
    p = gf.tensor(np.arange(7), dtype)
    g = gf.ones(7, dtype)
    with gf.CommandRecorder() as recorder:
        p -= 0.5 * g
        (command,) = fusion.fused(recorder.device, recorder.commands)
        graph = recorder.capture()
    assert command.label == "multiply+subtract"
    graph.replay()
    graph.replay()
    assert p.tolist() == list(range(-1, 6))


def test_a_number_that_changes_compiles_nothing(device):
    x = gf.ones(3)
    recorded(lambda: x * 0.0 + 1.0)
    known = len(device.cache)
    for number in (2.0, 3.0):
        assert recorded(lambda: x * number + 1.0)[0].tolist() == [number + 1] * 3  # noqa: B023
    assert len(device.cache) == known


def test_a_chain_passes_other_work_and_takes_in_scalars():
    x = gf.tensor([[1.0, 2.0], [3.0, 4.0]])
    other = gf.ones((2, 2))
    scale = gf.tensor(2.0)
    y, labels = recorded(lambda: (x * 2 + 1) * (scale + 1) + other.sum(0))
    assert labels == ["sum", "multiply+add"]
    assert y.tolist() == [[11, 17], [23, 29]]


def test_a_long_chain_and_one_of_many_inputs_are_cut(floor_device):
    terms = [gf.full(3, float(each), device=floor_device) for each in range(14)]
    total, labels = recorded(lambda: sum(terms[1:], terms[0]), floor_device)
    assert (total.tolist(), len(labels)) == ([91] * 3, 3)
    total, labels = recorded(lambda: sum([1.0] * 64, terms[0]), floor_device)
    assert (total.tolist(), len(labels)) == ([64] * 3, 2)


def test_the_pieces_of_a_large_tensor_fuse_each_by_itself(small_device):
    x = gf.tensor(np.arange(40_000, dtype=np.float32), device=small_device)
    y, labels = recorded(lambda: (x * 2 + 1) * 3, small_device)
    assert len(labels) == len(recorded(lambda: x * 2, small_device)[1]) > 1
    np.testing.assert_array_equal(y.numpy(), np.arange(40_000) * 6 + 3)


@pytest.mark.parametrize("length", [8, 24])
def test_a_chain_stays_within_the_work_budget(length, device, monkeypatch):
    monkeypatch.setattr(device, "work_budget", 1 << 16)
    y = gf.zeros(512)
    with gf.CommandRecorder() as recorder:
        for _ in range(length):
            y = y + 1.0
        costs = [each.cost for each in fusion.fused(device, recorder.commands)]
    assert max(costs) <= device.work_budget
    assert len(costs) == (2 if length == 8 else 4)
    assert y.numpy().tolist() == [length] * 512


def test_a_buffer_that_was_handed_out_gets_its_values(device):
    x = gf.ones(3)
    with gf.CommandRecorder():
        between = x * 2
        buffer = between.buffer
        between = between + 1
    assert np.frombuffer(device.wgpu.queue.read_buffer(buffer), np.float32)[:3].tolist() == [2, 2, 2]


def test_a_value_that_is_overwritten_is_kept_for_its_gradient():
    x = gf.tensor([1.0, 2.0, 3.0])

    def loss():
        y = x * 2
        squares = y * y
        y += 1
        return (squares + y).sum()

    (_, (grad,)), _ = recorded(lambda: gf.value_and_grad(loss, [x]))
    assert grad.tolist() == [10, 18, 26]


def test_a_kept_value_lasts_as_long_as_the_gradients_commands():
    def square_of_double(x):
        y = x * 2
        y *= y
        return y

    x = gf.tensor([1.0, 2.0])
    layer = FeedForward(None)
    layer._apply(x, None, square_of_double)
    with gf.CommandRecorder() as recorder:
        grad = layer.backward(gf.ones(2))
        graph = recorder.capture()
    del layer
    gc.collect()
    others = [x * 1000 for _ in range(20)]
    graph.replay()
    assert grad.numpy().tolist() == [8, 16]
    assert others[-1].numpy().tolist() == [1000, 2000]


def test_planning_grows_in_step_with_the_recording(monkeypatch):
    comparisons = itertools.count()
    overlaps = Use.overlaps
    monkeypatch.setattr(Use, "overlaps", lambda *uses: next(comparisons) >= 0 and overlaps(*uses))
    x = gf.ones(4)
    counts = []
    for length in (128, 512):
        total = gf.zeros(4)
        before = next(comparisons)
        with gf.CommandRecorder():
            for _ in range(length):
                total += x
        counts.append(next(comparisons) - before)
        assert total.numpy().tolist() == [length] * 4
    assert counts[1] < 5 * counts[0]


def test_a_compiler_cannot_simplify_across_ops():
    values = np.array([np.inf, np.nan, -0.0, 0.0, 1e30, -1.0], np.float32)
    x = gf.tensor(values)
    one = gf.ones(6)

    def chains(x, one):
        return [(x + one) - x, x * x - x * x, -x / -x, (x > one) * (x * one), -(x * one) * x, (x - x) * one]

    results, labels = recorded(lambda: chains(x, one))
    assert len(labels) == len(results)
    with np.errstate(all="ignore"):
        for result, expected in zip(results, chains(values, np.ones_like(values)), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected)
            np.testing.assert_array_equal(
                np.signbit(result.numpy()[expected == 0]), np.signbit(expected[expected == 0])
            )


def test_results_between_ops_are_rounded_and_wrapped_as_if_stored():
    x = gf.tensor([1.001, 70000.0, -3.7])
    results, labels = recorded(lambda: [x.astype(each).astype("f32") for each in ("f16", "bf16", "i32", "bool")])
    assert len(labels) == 4
    expected = [[1.0009765625, np.inf, -3.69921875], [1, 70144, -3.703125], [1, 70000, -3], [1, 1, 1]]
    assert [each.tolist() for each in results] == expected


def test_every_tie_between_halves_is_rounded_as_numpy_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    values = np.concatenate([halves, ties, *near, np.array([1e-30, 3e38, np.inf, np.nan], np.float32)])
    values = np.append(values, -values)
    x = gf.tensor(values)
    result = recorded(lambda: x.astype("f16").astype("f32"))[0].numpy()
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result, values.astype(np.float16))
    np.testing.assert_array_equal(np.signbit(result), np.signbit(values))


def random_program(seed, inputs):
    """Ops on square tensors, which it holds or drops at random. It may write into the inputs."""
    draw = random.Random(seed)
    live = list(inputs)

    def operand():
        x = draw.choice([live[-1], live[-1], draw.choice(live)])
        views = [lambda: x.T, lambda: x[::-1], lambda: x[1], lambda: x[:, :1], lambda: x[0, 1] * 0.5]
        return gf.broadcast_to(draw.choice(views)(), x.shape) if draw.random() < 0.2 else x

    def in_place():
        target = draw.choice(live)
        rows = draw.choice([slice(None), slice(None), slice(1, None)])
        view = draw.choice([target, target, target.T])[rows]
        view *= operand()[rows]
        return target

    def filled():
        target = operand() * 2.0
        target[draw.choice([slice(None), slice(2, None)])] = 0.25
        return target

    ops = [
        lambda: operand() + operand(),
        lambda: operand() * operand(),
        lambda: draw.random() - operand(),
        lambda: gf.sigmoid(operand()),
        lambda: gf.where(operand() > 0.3, operand(), 0.5),
        lambda: operand().astype(draw.choice(["f32", "f16", "bf16"])),
        lambda: operand() - operand().mean(0),
        in_place,
        filled,
    ]
    for _ in range(10):
        live.append(draw.choice(ops)())
        while len(live) > 2 and draw.random() < 0.6:
            live.pop(draw.randrange(len(live) - 1))
    return live


def replayed(seed, size):
    """All that can be seen after each of two replays, of which the second has a new input."""
    rng = np.random.default_rng(seed)
    inputs = [gf.tensor(rng.standard_normal((size, size), np.float32)) for _ in range(3)]
    with gf.CommandRecorder() as recorder:
        if seed % 2:
            seen = random_program(seed, inputs)
        else:
            seen = gf.value_and_grad(lambda: random_program(seed, [x * 1.5 for x in inputs])[-1].mean(), inputs)[1]
        graph = recorder.capture()
    values = []
    for _ in range(2):
        graph.replay()
        values += [each.numpy().astype(np.float32) for each in (*inputs, *seen)]
        inputs[0].write(rng.standard_normal((size, size), np.float32))
    return values, recorder.get_stats().op_count


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_give_the_same_values_fused_or_not(seed, monkeypatch):
    size = (4, 5, 4)[seed % 3]
    values, count = replayed(seed, size)
    monkeypatch.setattr(fusion, "_plan", lambda _, outline: range(len(outline.kinds)))
    separate_values, separate_count = replayed(seed, size)
    assert count <= separate_count
    for value, expected in zip(values, separate_values, strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-7)

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf
from tests.support import assert_close


def reference(x, positions, base=10000.0, interleaved=False):
    size = x.shape[-1]
    angles = torch.tensor(np.multiply.outer(positions, base ** (-np.arange(0, size, 2) / size)))
    angles = angles.unsqueeze(-3) if x.ndim > 2 else angles
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def check(x, positions, tolerance=1e-4, **options):
    leaf = torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True)
    expected = reference(leaf, np.asarray(positions), **options)
    weights = np.random.default_rng(0).standard_normal(x.shape).astype(np.float32)
    (expected * torch.tensor(weights)).sum().backward()
    output = gf.rope(x, positions, **options)
    assert output.dtype == x.dtype
    assert_close(output, expected.detach(), tolerance)
    _, (grad,) = gf.value_and_grad(lambda: (gf.rope(x, positions, **options) * weights).sum(), [x])
    assert_close(grad, leaf.grad)


@settings(max_examples=20)
@given(
    leading=st.lists(st.sampled_from([2, 3, 1]), max_size=4),
    tokens=st.sampled_from([5, 1, 17, 0]),
    size=st.sampled_from([6, 2, 64]),
    base=st.sampled_from([10000.0, 1e6, 0.01]),
    interleaved=st.booleans(),
    seed=st.integers(0, 99),
)
def test_values_and_gradients_are_pytorchs(leading, tokens, size, base, interleaved, seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((*leading, tokens, size))
    x = [gf.tensor(values), gf.tensor(values.T).T, gf.tensor(values)[..., ::-1]][seed % 3]
    batch = [rng.choice([each, 1]) for each in leading[rng.integers(2) : -1]]
    positions = rng.integers(-50, 5000, (*batch, tokens))
    check(x, gf.tensor(positions) if seed % 2 else positions, base=base, interleaved=interleaved)


def test_angles_are_accurate_at_far_positions(rng):
    positions = np.array([2_097_152, 2_097_151, 2**31 - 1, -(2**31), *rng.integers(0, 2**21, 60)])
    x = np.broadcast_to(np.repeat([1.0, 0.0], 64), (1, 64, 128))
    assert_close(gf.rope(x, positions), reference(torch.tensor(x), positions), 1e-5)


def test_f16(rng):
    check(gf.tensor(rng.standard_normal((2, 3, 6)), "f16"), [4, 0, 9], 1e-3)


def test_a_tensor_larger_than_a_binding(small_device, rng):
    check(gf.tensor(rng.standard_normal((2, 300, 64)), device=small_device), range(300))


@pytest.mark.parametrize("dtype", ["i32", "u32"])
def test_a_graph_reads_the_positions_at_each_replay(dtype, rng):
    x, positions = rng.standard_normal((2, 3, 8)), gf.zeros(3, dtype)
    with gf.CommandRecorder() as recorder:
        output = gf.rope(x, positions)
        graph = recorder.capture()
    for values in [0, 1, 2], [70_000, 5, 9]:
        positions.write(values)
        graph.replay()
        assert_close(output, reference(torch.tensor(x), values))


@pytest.mark.parametrize(
    ("shape", "positions", "options", "words"),
    [
        ((2, 3), [0, 1], {}, "an even size"),
        ((4,), [0], {}, "heads, tokens, size"),
        ((2, 4), [0, 1, 2], {}, "positions must broadcast"),
        ((3, 2, 4), np.zeros((3, 2), int), {}, "positions must broadcast"),
        ((2, 4), [0.5, 1], {}, "positions must hold integers"),
        ((2, 4), [0, 2**31], {}, "positions must be from"),
        ((2, 4), [0, 1], {"base": 0}, "base must be"),
        ((2, 4), [0, 1], {"interleaved": "no"}, "interleaved must be"),
    ],
)
def test_bad_arguments(shape, positions, options, words):
    with pytest.raises((gf.ArgumentError, gf.ArgumentTypeError), match=words):
        gf.rope(gf.zeros(shape), positions, **options)


def test_a_tensor_of_positions_must_hold_integers():
    with pytest.raises(gf.ArgumentTypeError, match="positions must hold integers"):
        gf.rope(gf.zeros((2, 4)), gf.zeros(2))

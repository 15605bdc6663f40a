"""Random expressions of the tensor ops: values against NumPy, and gradients against PyTorch."""

import numpy as np
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf
from tests.support import assert_close

SIZES = st.sampled_from([3, 4, 5, 8, 2, 1, 7, 0])
SEEDS = st.integers(0, 2**32 - 1)


class NumPy:
    """What NumPy spells in another way, under gpuffn's names."""

    softmax, log_softmax, sigmoid = map(
        staticmethod, (scipy.special.softmax, scipy.special.log_softmax, scipy.special.expit)
    )

    def __getattr__(self, name):
        return getattr(np, name)

    def relu(self, x):
        return np.maximum(x, 0)

    def silu(self, x):
        return x * scipy.special.expit(x)

    def gelu(self, x):
        return x * scipy.special.ndtr(x)


class PyTorch:
    max, min, permute_dims = map(staticmethod, (torch.amax, torch.amin, torch.permute))
    silu, gelu = map(staticmethod, (torch.nn.functional.silu, torch.nn.functional.gelu))

    def __getattr__(self, name):
        return getattr(torch, name)


def sliced(x, key):
    if not isinstance(x, torch.Tensor):
        return x[key]
    return x.reshape(-1)[torch.tensor(np.array(np.arange(x.numel()).reshape(x.shape)[key]))]  # it has no negative steps


def draw_step(rng, x):
    """(name, function of a library, x and y, the shape of y) for an x like this one."""
    shape, axis, flag = x.shape, int(rng.integers(-x.ndim, x.ndim)) if x.ndim else None, bool(rng.integers(2))
    other = tuple(size if rng.random() < 0.7 else 1 for size in shape[rng.integers(x.ndim + 1) :])
    unary = rng.choice(["sin", "cos", "tanh", "sigmoid", "relu", "silu", "gelu", "abs"])
    steps = {
        unary: (lambda m, x, y: getattr(m, unary)(x), ()),
        "exp, log": (lambda m, x, y: m.exp(-(x**2)) + m.log(1 + m.sqrt(1 + x * x)), ()),
        "+ −": (lambda m, x, y: 0.5 - (x + y) - y, other),
        "· /": (lambda m, x, y: y * x / (2 + y * y), other),
        "power": (lambda m, x, y: (1 + m.sigmoid(x)) ** y, other),
        "extremes": (lambda m, x, y: m.maximum(x, y) - m.minimum(m.clip(x, -0.6, 0.7), y), other),
        "where": (lambda m, x, y: m.where(y > 0.1, x, y), other),
        "stack": (lambda m, x, y: m.stack([x, y], axis or 0), shape),
        "reshape": (lambda m, x, y: x.reshape(shape[::-1]), ()),
    }
    if x.ndim:
        order = tuple(rng.permutation(x.ndim).tolist())
        key = tuple(
            int(rng.integers(-size, size))
            if size and rng.random() < 0.2
            else slice(*rng.choice([None, None, 1, -1], 2), rng.choice([1, 1, 2, -1]))
            for size in shape[: rng.integers(1, x.ndim + 1)]
        )
        key = rng.choice(np.array([key, (*key, None, ...), (None, *key), None], object)[:3])
        steps |= {
            f"transpose {order}": (lambda m, x, y: x.transpose(*order) if m is gf else m.permute_dims(x, order), ()),
            f"index {key}": (lambda m, x, y: sliced(x, key), ()),
            f"sum {axis}": (lambda m, x, y: m.sum(x, axis=axis, keepdims=flag), ()),
            f"concat {axis}": (lambda m, x, y: m.concat([x, y, x], axis), shape),
            "@": (lambda m, x, y: x @ y, (*other[:-2], shape[-1], 5) if flag else shape[-1:]),
        }
    if x.ndim and shape[axis]:
        kind, normed = rng.choice(["mean", "max", "min"]), rng.choice(["softmax", "log_softmax"])
        steps[f"{kind} {axis}"] = lambda m, x, y: getattr(m, kind)(x, axis=axis, keepdims=flag), ()
    if x.ndim and x.size:
        rows = rng.integers(-shape[0], shape[0], (2, 3))
        steps[f"{normed} {axis}"] = lambda m, x, y: getattr(m, normed)(x, axis), ()
        steps["rows"] = lambda m, x, y: x[rows], ()
    name = rng.choice(list(steps))
    return name, *steps[name]


def check_expression(shape, seed, device):
    rng = np.random.default_rng(seed)

    def normal(shape):
        return np.asarray(rng.normal(size=shape).astype(np.float32), np.float64)

    leaves, steps, names = [normal(shape)], [], []
    expected = leaves[0]
    for _ in range(3):
        name, function, other = draw_step(rng, expected)
        leaves.append(normal(other))
        expected, steps, names = np.asarray(function(NumPy(), expected, leaves[-1])), [*steps, function], [*names, name]
    print(shape, *names, sep="; ")
    weights, results = normal(expected.shape), []

    def loss(library, inputs, weights):
        x = inputs[0]
        for function, y in zip(steps, inputs[1:], strict=True):
            x = function(library, x, y)
        results.append(x)
        return (x * weights).sum()

    ours, theirs = (
        [gf.tensor(each, device=device) for each in leaves],
        [torch.tensor(each, requires_grad=True) for each in leaves],
    )
    with gf.CommandRecorder(device):
        _, grads = gf.value_and_grad(lambda: loss(gf, ours, weights), ours)
    assert_close(results[0], expected)
    wanted = torch.autograd.grad(loss(PyTorch(), theirs, torch.tensor(weights)), theirs, materialize_grads=True)
    assert [each.shape for each in grads] == [each.shape for each in leaves]
    # As one vector, with the weights for a scale: a gradient that cancels to zero has none of its own.
    assert_close(*(np.concatenate([np.ravel(each) for each in (*group, weights)]) for group in (grads, wanted)))


@settings(max_examples=80)
@given(st.lists(SIZES, max_size=4).map(tuple), SEEDS)
def test_random_expressions(device, shape, seed):
    check_expression(shape, seed, device)


@settings(max_examples=12)
@given(st.sampled_from([(130, 131), (3, 6000), (6001, 3), (20, 30, 32), (40_001,)]), SEEDS)
def test_random_expressions_over_the_binding_limit(small_device, shape, seed):
    check_expression(shape, seed, small_device)

"""Random programs with views, in-place writes and masks: NumPy's values in every way of running, and PyTorch's gradients."""

import functools
import operator
import random

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close

SHAPE = (3, 5)


def random_slices(rng, shape):
    def one(size):
        start = rng.randrange(size)
        return slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))

    return tuple(one(size) if rng.random() < 0.7 else slice(None) for size in shape)


def random_step(rng, pool, counts):
    """A function of the namespace and the pool, which may return another array for the pool.

    The factors of a product are copied first, since PyTorch refuses a gradient whose inputs were overwritten.
    """
    place = rng.randrange(len(pool))
    shape = pool[place].shape
    other = rng.choice([index for index, each in enumerate(pool) if each.shape == shape])
    key = random_slices(rng, shape)
    rows = rng.sample(range(-shape[0], 0), rng.randint(1, shape[0]))
    columns = [rng.randrange(shape[1]) for _ in rows]
    bound = rng.uniform(-0.5, 0.5)
    in_place = rng.choice([operator.iadd, operator.isub, operator.imul])

    def assign(target, key, value):
        target[key] = value

    def update(target, key, value):
        target[key] = in_place(target[key], value)

    steps = [
        lambda xp, p: p[place][key],
        lambda xp, p: p[place].T,
        lambda xp, p: xp.tanh(p[place]) + 0,
        lambda xp, p: p[place][-1][None],
        lambda xp, p: (p[place] + 0) * (p[other] + 0) * 0.5,
        lambda xp, p: xp.where(p[other] > bound, p[place], -p[other]),
        lambda xp, p: p[place] + p[place].sum(0) / 4,
        lambda xp, p: p[place][rows + rows],
        lambda xp, p: p[place][:, columns],
        lambda xp, p: xp.concat([p[place], p[other]]),
        lambda xp, p: xp.zeros_like(p[place]),
        lambda xp, p: assign(p[place], key, p[other][key] * 2),
        lambda xp, p: assign(p[place], key, bound),
        lambda xp, p: assign(p[place], key, p[other][0, 0] + 0),
        lambda xp, p: assign(p[place], p[other] > bound, 0.25),
        lambda xp, p: assign(p[place], (rows, columns), p[other][0, 0] + 1),
        lambda xp, p: assign(p[place], rows, p[other][: len(rows)] + 0),
        lambda xp, p: update(p[place], key, p[other][key] + 0),
        lambda xp, p: update(p[place], key, 1.5),
        lambda xp, p: update(p[place], rows, 0.5),
    ]
    if counts:
        steps.append(lambda xp, p: p[place] + p[place][p[other] > bound].sum())
        steps.append(lambda xp, p: update(p[place], p[other] > bound, 0.5))
    return rng.choice(steps)


def random_program(seed, counts):
    """With `counts`, it may select by a mask, which waits for the GPU."""
    rng = random.Random(seed)
    steps = []

    def run(xp, x, y):
        pool = [x + 0, y + 0]
        for step in steps:
            result = step(xp, pool)
            pool += [] if result is None else [result]
        return pool

    for _ in range(12):
        steps.append(random_step(rng, run(np, np.zeros(SHAPE), np.zeros(SHAPE)), counts))
    return run


def inputs(seed):
    return np.random.default_rng(seed).normal(size=(2, *SHAPE)).astype(np.float32)


def loss(xp, pool):
    return functools.reduce(operator.add, (xp.sin(each * (1 + index / 8)).sum() for index, each in enumerate(pool)))


def run_with_gradients(program, x, y):
    pool = []

    def forward():
        pool.extend(program(gf, x, y))
        return loss(gf, pool)

    return pool, gf.value_and_grad(forward, [x, y])[1]


def check(program, values, pool, grads=None):
    for got, expected in zip(pool, program(np, *values.astype(np.float64)), strict=True):
        np.testing.assert_allclose(got.numpy(), expected, 1e-4, 1e-5)
    if grads:
        leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in values]
        expected = torch.autograd.grad(loss(torch, program(torch, *leaves)), leaves)
        assert_close(np.stack([each.numpy() for each in grads]), torch.stack(expected), 1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_eagerly(seed):
    program = random_program(seed, counts=True)
    values = inputs(seed)
    check(program, values, program(gf, *map(gf.tensor, values)))
    check(program, values, *run_with_gradients(program, *map(gf.tensor, values)))


@pytest.mark.parametrize("seed", range(12, 24))
def test_recorded_and_replayed_on_new_values(seed):
    program = random_program(seed, counts=False)
    x, y = map(gf.tensor, inputs(seed))
    with gf.CommandRecorder():
        pool = program(gf, x, y)
    check(program, inputs(seed), pool)
    with gf.CommandRecorder() as recorder:
        pool, grads = run_with_gradients(program, x, y)
        graph = recorder.capture()
    for values in (inputs(seed), inputs(seed + 100)):
        x.write(values[0])
        y.write(values[1])
        graph.replay()
        check(program, values, pool, grads)

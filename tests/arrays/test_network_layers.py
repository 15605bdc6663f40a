"""The norms over channels, and the layers of convolutional networks, against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from tests.support import assert_close
from tests.support.gradients import assert_gradients


@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (5, 6)])
def test_the_norms(shape, rng):
    arrays = 3 * rng.normal(size=shape) + 10, *rng.normal(size=(2, 6))
    mean, variance = rng.uniform(1, 2, size=(2, 6))
    for norm in [
        lambda library, _, x, *affine: library.group_norm(x, 2, *affine, eps=0.1),
        lambda library, _, x, *affine: library.batch_norm(x, None, None, *affine, training=True),
        lambda library, make, x, *affine: library.batch_norm(x, make(mean), make(variance), *affine),
    ]:
        assert_gradients(partial(norm, gf, gf.tensor), partial(norm, functional, torch.tensor), *arrays)


def test_the_norms_of_an_empty_batch():
    norm = gf.nn.BatchNorm1d(4)
    assert gf.group_norm(norm(gf.zeros((0, 4, 3))), 2).shape == (0, 4, 3)
    np.testing.assert_array_equal(norm.running_var, 1)


def images(nn):
    return nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), padding=1, bias=False),
        nn.BatchNorm2d(6, momentum=0.3),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(6, 4, 2, groups=2),
        nn.GroupNorm(2, 4),
        nn.AvgPool2d(2, padding=1, count_include_pad=False),
    )


def signals(nn):
    return nn.Sequential(
        nn.BatchNorm1d(3, affine=False, momentum=None),
        nn.Conv1d(3, 5, 3, stride=2, dilation=2, bias=False),
        nn.BatchNorm1d(5, track_running_stats=False),
    )


@pytest.mark.parametrize(("build", "shape"), [(images, (4, 3, 9, 7)), (signals, (4, 3, 21))])
def test_replayed_steps_follow_pytorch(build, shape, rng):
    ours, theirs = build(gf.nn), build(torch.nn).double()
    mix = rng.normal(size=theirs(torch.tensor(rng.normal(size=shape))).shape)  # This also moves the statistics.
    ours.load_state_dict(theirs.state_dict())
    x = gf.zeros(shape)
    with gf.CommandRecorder() as recorder:
        loss, grads = gf.value_and_grad(lambda: (ours(x) * mix).sum(), ours.parameters())
        graph = recorder.capture()
    for _ in range(3):
        x.write(array := 2 * rng.normal(size=shape) + 1)
        graph.replay()
        expected = (theirs(torch.tensor(array)) * torch.tensor(mix)).sum()
        assert_close(loss, expected.detach())
        for got, wanted in zip(grads, torch.autograd.grad(expected, list(theirs.parameters())), strict=True):
            assert_close(got, wanted)
    assert_close(ours.eval()(x), theirs.eval()(torch.tensor(array)).detach())
    state = ours.state_dict()
    assert list(state) == list(theirs.state_dict())
    for name, wanted in theirs.state_dict().items():
        assert_close(state[name], wanted)


def test_a_refused_call_leaves_the_statistics():
    norm = gf.nn.BatchNorm1d(3)
    with pytest.raises(gf.ArgumentError, match="more than one value"):
        norm(np.ones((1, 3)))
    assert norm.num_batches_tracked.item() == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gf.group_norm(np.ones(4), 2), "input must be"),
        (lambda: gf.group_norm(np.ones((1, 4)), 3), "num_groups must divide"),
        (lambda: gf.group_norm(np.ones((1, 4)), 2, np.ones(2)), "weight must have shape"),
        (lambda: gf.batch_norm(np.ones((2, 4)), None, None), "must both be given"),
        (lambda: gf.batch_norm(np.ones((2, 4)), np.ones(4), np.ones(4), training=True), "running_mean must be"),
        (lambda: gf.nn.BatchNorm2d(4)(np.ones((2, 4, 3))), "4 axes"),
        (lambda: gf.nn.GroupNorm(3, 4), "num_groups must divide"),
        (lambda: gf.nn.Conv2d(3, 4, 1, groups=2), "groups must divide"),
        (lambda: gf.nn.Conv1d(3, 4, 1, padding_mode="reflect"), "padding_mode"),
        (lambda: gf.nn.MaxPool2d(2, padding=2), "at most half"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(gf.Error, match=words):
        call()

"""SGD and parameter groups, against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close

SHAPES = [(), (3, 5), (259,)]
CASES = [
    ("SGD", {"lr": 0.1}, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}, {"momentum": 0.5}),
    ("SGD", {"lr": 0.1, "dampening": 0.5}, {"momentum": 0.8, "dampening": 0, "nesterov": True}, {"momentum": 0.5}),
    ("AdamW", {"lr": 0.1}, {"weight_decay": 0.0, "betas": (0.5, 0.7)}, {"lr": 0.3, "eps": 0.1}),
    ("Rprop", {"lr": 0.1}, {"lr": 0.02, "etas": (0.1, 2.0)}, {"step_sizes": (0.01, 0.05)}),
]


def grouped(library, name, params, defaults, options):
    optimizer = getattr(library.optim, name)([{"params": params[0]}, {"params": []}], **defaults)
    optimizer.add_param_group({"params": iter(params[1:]), **options})
    return optimizer


@pytest.mark.parametrize(("name", "defaults", "options", "changes"), CASES)
def test_groups_are_pytorchs_in_a_graph_and_through_state_dicts(name, defaults, options, changes, rng):
    theirs = [torch.tensor(rng.normal(size=shape), dtype=torch.float32, requires_grad=True) for shape in SHAPES]
    ours = list(map(gf.tensor, theirs))
    optimizer = grouped(gf, name, ours, defaults, options)
    oracle = grouped(torch, name, theirs, defaults, options)
    grads = [gf.zeros(shape) for shape in SHAPES]
    with gf.CommandRecorder() as recorder:
        optimizer.step(grads)
        graph = recorder.capture()
    for step in range(8):
        if step == 2:
            optimizer.param_groups[0].update(changes)
            oracle.param_groups[0].update(changes)
        if step in (1, 4):
            assert optimizer.state_dict()["state"].keys() == oracle.state_dict()["state"].keys()
            oracle = grouped(torch, name, theirs, {}, {})
            oracle.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if step == 6:
            optimizer.load_state_dict(grouped(gf, name, ours, {}, {}).state_dict())
            optimizer.load_state_dict(oracle.state_dict())
        for grad, param in zip(grads, theirs, strict=True):
            param.grad = torch.tensor(rng.normal(size=param.shape), dtype=torch.float32)
            grad.write(param.grad)
        graph.replay()
        oracle.step()
        for got, wanted in zip(ours, theirs, strict=True):
            assert_close(got, wanted.detach())


def test_a_stored_state_dict_is_plain_data():
    optimizer = gf.optim.SGD([gf.ones(2)], momentum=0.5)
    optimizer.step([[1.0, 2.0]])
    stored = pickle.dumps(optimizer.state_dict())
    assert b"gpuffn" not in stored
    assert b"torch" not in stored
    np.testing.assert_array_equal(pickle.loads(stored)["state"][0]["momentum_buffer"], [1, 2])


def test_bad_groups_change_nothing():
    a = gf.ones(2)
    b = gf.ones(2)
    optimizer = gf.optim.SGD([{"params": [a]}, {"params": [b], "lr": 0.5}])
    before = optimizer.state_dict()
    for call, words in [
        (lambda: optimizer.add_param_group({"params": [a]}), "twice"),
        (lambda: optimizer.add_param_group({"lr": 1}), '"params"'),
        (lambda: optimizer.add_param_group({"params": [gf.ones(1)], "maximize": True}), "maximize"),
        (lambda: optimizer.param_groups[1].update(lr=-1), "lr must be at least 0"),
        (lambda: optimizer.param_groups[1].update(nesterov=True), "nesterov needs momentum"),
        (lambda: optimizer.load_state_dict(gf.optim.SGD([a, b]).state_dict()), r"groups of \[1, 1\]"),
        (lambda: optimizer.step([[1, 1], [1]]), "shape"),
        (lambda: gf.optim.SGD([{"params": [a]}, b]), "must be a dict"),
    ]:
        with pytest.raises(gf.Error, match=words):
            call()
    assert optimizer.state_dict() == before
    assert a.numpy().tolist() == [1, 1]

import numpy as np
import pytest
import torch

import gpuffn as gf


def torch_step(optimizer, grads):
    for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
        param.grad = None if grad is None else torch.tensor(grad)
    optimizer.step()


def test_steps_and_state_dicts_are_pytorchs(rng):
    starts = [rng.normal(size=shape).astype("f4") for shape in [(), (3, 5), (1031,)]]
    options = {"lr": 0.05, "etas": (0.4, 1.5), "step_sizes": (1e-3, 0.2)}
    ours, theirs = [gf.tensor(each) for each in starts], [torch.tensor(each, requires_grad=True) for each in starts]
    optimizer, oracle = gf.optim.Rprop(ours, **options), torch.optim.Rprop(theirs, **options)
    assert optimizer.state_dict()["state"] == {}
    for step in range(16):
        # Every size of gradient: products that are subnormal, that vanish and that overflow.
        grads = [
            np.array(rng.choice([-1, 0, 1, 1, 1], each.shape) * 10 ** rng.uniform(-44, 38, each.shape), "f4")
            for each in starts
        ]
        grads[1] = None if step == 3 else grads[1]
        optimizer.step(grads)
        torch_step(oracle, grads)
        if step == 8:
            optimizer = gf.optim.Rprop(ours)
            optimizer.load_state_dict(oracle.state_dict())
    state, expected = optimizer.state_dict(), oracle.state_dict()
    assert state["param_groups"][0].items() <= expected["param_groups"][0].items()
    for index, (param, wanted) in enumerate(zip(ours, theirs, strict=True)):
        assert np.array_equal(param.numpy(), wanted.detach())
        for name in ("step", "prev", "step_size"):
            assert np.array_equal(state["state"][index][name], expected["state"][index][name])


@pytest.mark.parametrize(
    ("grads", "expected"),
    [
        ([1, -1, -1], [-0.1, -0.1, -0.05]),
        ([1e-30] * 3, [-0.1, -0.2, -0.3]),
        ([1, np.nan, 1, 1], [-0.1, -0.1, -0.2, -0.32]),
    ],
)
def test_known_steps(grads, expected):
    param, previous, size = gf.zeros(1), gf.zeros(1), gf.tensor([0.1])
    for grad, wanted in zip(grads, expected, strict=True):
        gf.run_rprop_step(param, [grad], previous, size)
        assert param.numpy().item() == pytest.approx(wanted)


def test_20_million_values_each_move_once():
    count = 20_000_000
    param, grad = gf.zeros(count), gf.random.normal(gf.random.key(0), count)
    gf.run_rprop_step(param, grad, gf.zeros(count), gf.tensor(np.ones(count, "f4")))
    assert np.array_equal(param.numpy(), -np.sign(grad.numpy()))


def test_replays_count_as_steps():
    params, recorder = [gf.zeros(2), gf.zeros(3)], gf.CommandRecorder()
    optimizer = gf.optim.Rprop(params, lr=1)
    optimizer.step([np.ones(2), np.ones(3)], recorder=recorder)
    graph = recorder.capture()
    for _ in range(3):
        graph.replay()
    assert optimizer.state_dict()["state"][1]["step"] == 3
    np.testing.assert_allclose(params[1].numpy(), -(1 + 1.2 + 1.44))


def test_errors_change_nothing():
    params = [gf.zeros(2), gf.zeros(3)]
    optimizer = gf.optim.Rprop(params)
    other = gf.optim.Rprop([gf.zeros(2), gf.zeros(4)])
    other.step([np.ones(2), np.ones(4)])
    for call, words in [
        (lambda: optimizer.step([np.ones(2), np.ones(4)]), r"grad must have shape \(3,\)"),
        (lambda: optimizer.step([np.ones(2)]), "each of 2 parameters, got 1"),
        (lambda: optimizer.load_state_dict(other.state_dict()), r"shape \(3,\)"),
        (lambda: optimizer.load_state_dict({"state": {}}), "param_groups"),
        (lambda: gf.optim.Rprop(params, etas=(1.2, 0.5)), "eta_minus < 1 < eta_plus"),
        (lambda: gf.optim.Rprop(params, step_sizes=(1, 0.5)), "step_min"),
        (lambda: gf.optim.Rprop(params, lr=-1), "lr"),
        (lambda: gf.optim.Rprop([]), "not empty"),
        (lambda: gf.optim.Rprop(params * 2), "twice"),
        (lambda: gf.run_rprop_step(params[0], [1, 1], params[0], gf.zeros(2)), "twice"),
    ]:
        with pytest.raises(gf.Error, match=words):
            call()
    assert not any(param.numpy().any() for param in params)
    assert optimizer.state_dict()["state"] == {}

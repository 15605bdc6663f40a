"""Layers and losses against PyTorch's autograd, in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import gpuffn as gf
from tests.support import assert_close, set_family
from tests.support.torch_layers import FFN, copy_weights


@pytest.mark.parametrize(
    ("name", "leading"),
    [(name, (3, 47)) for name in ("linear", "no bias", "norm", "silu", "gelu")]
    + [(name, (size,)) for name in ("linear", "norm") for size in (0, 1)],
    ids=str,
)
def test_layers(name, leading, schedules, rng):
    ours, theirs = {
        "linear": lambda: (gf.nn.Linear(37, 70), torch.nn.Linear(37, 70)),
        "no bias": lambda: (gf.nn.Linear(37, 70, bias=False), torch.nn.Linear(37, 70, bias=False)),
        "norm": lambda: (gf.nn.RMSNorm(37, 1e-3), torch.nn.RMSNorm(37, 1e-3)),
    }.get(name, lambda: (gf.nn.FFN(37, 70, name), FFN(37, 70, name)))()
    ours.load_state_dict({key: rng.normal(size=values.shape) / 4 for key, values in ours.state_dict().items()})
    check_layer(ours, theirs, rng.normal(size=(*leading, 37)), rng)


def check_layer(ours, theirs, x, rng):
    given = torch.tensor(x, requires_grad=True)
    expected = copy_weights(ours, theirs)(given)
    grad_output = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(grad_output))
    assert_close(ours(x), expected.detach())
    assert_close(ours.backward(grad_output), given.grad)
    assert list(ours.grads) == [name for name, _ in theirs.named_parameters()]
    for name, param in theirs.named_parameters():
        assert_close(ours.grads[name], param.grad)


def test_sums_over_a_long_batch(rng):
    check_layer(gf.nn.Linear(3, 2), torch.nn.Linear(3, 2), rng.normal(size=(300_001, 3)), rng)


def test_over_the_binding_limit(small_device, rng):
    check_layer(gf.nn.FFN(150, 170, device=small_device), FFN(150, 170), rng.normal(size=(333, 150)), rng)
    check_layer(
        gf.nn.RMSNorm(150, 1e-6, device=small_device), torch.nn.RMSNorm(150, 1e-6), rng.normal(size=(333, 150)), rng
    )


@pytest.mark.parametrize("shape", [(4100,), (5, 70, 64)], ids=str)
def test_rmsnorm_with_the_offset(shape, schedules, rng):
    x, weight = (torch.tensor(rng.normal(size=each), requires_grad=True) for each in (shape, shape[-1]))
    grad_output = rng.normal(size=shape)
    functional.rms_norm(x, shape[-1:], 1 + weight, 1e-6).backward(torch.tensor(grad_output))
    grads = gf.run_rmsnorm_backward(grad_output, x.detach(), weight.detach(), rmsnorm_weight_offset=True)
    assert_close(grads.grad_input, x.grad)
    assert_close(grads.grad_weight, weight.grad)


@pytest.mark.parametrize("shape", [(), (3, 4099)], ids=str)
def test_mean_squared_error(shape, rng):
    x, target = torch.tensor(rng.normal(size=shape), requires_grad=True), rng.normal(size=shape)
    (expected := functional.mse_loss(x, torch.tensor(target))).backward()
    loss, grad = gf.run_mse_loss(x.detach(), target)
    assert_close(loss, expected.detach())
    assert_close(grad, x.grad)


@pytest.mark.parametrize("shape", [(2, 1), (9, 31, 27), (3, 151_936)], ids=str)
def test_cross_entropy(shape, schedules, rng):
    logits, target = (
        torch.tensor(30 * rng.normal(size=shape), requires_grad=True),
        rng.integers(0, shape[-1], shape[:-1]),
    )
    target.flat[1] = -100
    (expected := functional.cross_entropy(logits.reshape(-1, shape[-1]), torch.tensor(target).ravel())).backward()
    loss, grad = gf.run_cross_entropy(logits.detach(), target)
    np.testing.assert_allclose(loss.numpy(), expected.detach(), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(grad.numpy(), logits.grad, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("is_small", [False, True])
def test_a_weighted_cross_entropy_of_ragged_rows(is_small, schedules, device, small_device, monkeypatch, rng):
    """Each shape comes three times, so that the last is given from a trace. The small device cuts the rows up."""
    if is_small:
        device = small_device
        set_family(monkeypatch, device, schedules)
    for rows, classes in [(9001, 3), (70, 255), (33, 1025), (2, 16_001)]:
        for dtype in ("f32", "f32", "f32", "f16"):
            values = (5 * rng.normal(size=(rows, classes))).astype(np.float16)
            labels = np.where(np.arange(rows) % 5 == 1, 2, rng.integers(0, classes, rows))
            values[0, labels[0] - 1] = -np.inf
            weight = rng.normal()
            theirs = torch.tensor(values, dtype=torch.float64, requires_grad=True)
            (expected := weight * functional.cross_entropy(theirs, torch.tensor(labels), ignore_index=2)).backward()
            ours = gf.tensor(values, dtype, device=device)
            target = gf.tensor(labels, "i32", device=device)
            loss, (grad,) = gf.value_and_grad(lambda: weight * gf.cross_entropy(ours, target, 2), [ours])  # noqa: B023
            np.testing.assert_allclose(loss.numpy(), expected.detach(), rtol=1e-5)
            np.testing.assert_allclose(grad.numpy(), theirs.grad, rtol=1e-4, atol=1e-7)


def test_cross_entropy_has_the_gradient_of_operands_that_are_overwritten_later(rng):
    theirs = torch.tensor(rng.normal(size=(3, 5)), requires_grad=True)
    functional.cross_entropy(2 * theirs, torch.tensor([4, 0, 1])).backward()
    x = gf.tensor(theirs.detach())
    labels = gf.tensor([4, 0, 1])

    def loss():
        logits = 2 * x
        result = gf.cross_entropy(logits, labels)
        logits *= 0
        labels[...] = 2
        return result

    assert_close(gf.value_and_grad(loss, [x])[1][0], theirs.grad)


def test_a_label_that_is_no_class():
    with pytest.raises(gf.ArgumentError, match="classes from 0 to 2, got 3"):
        gf.run_cross_entropy(np.ones((2, 3)), [0, 3])
    loss, grad = gf.run_cross_entropy(np.ones((2, 3)), gf.tensor([0, 3]))
    assert np.isnan(loss.numpy())
    assert np.isnan(grad.numpy()).tolist() == [[False] * 3, [True] * 3]


def test_errors_leave_the_parameters():
    layer = gf.nn.Linear(32, 2, key=gf.random.key(0))
    before = layer.state_dict()
    for call, words in [
        (lambda: layer.backward(np.ones(2)), "forward call first"),
        (lambda: layer.load_state_dict({"weight": np.zeros((2, 32))}), r"\['bias'\] missing"),
        (
            lambda: layer.load_state_dict({"weight": np.zeros((2, 32)), "bias": np.zeros(3)}),
            r"bias must have shape \(2,\)",
        ),
        (lambda: (layer(np.ones(32)), layer.backward(np.ones(3))), "grad_output must have shape"),
        (lambda: gf.nn.Linear(0, 1), "in_features"),
    ]:
        with pytest.raises(gf.Error, match=words):
            call()
    np.testing.assert_equal(layer.state_dict(), before)
    np.testing.assert_equal(gf.nn.Linear(32, 2, key=gf.random.key(0)).state_dict(), before)

"""Functions with a gradient of the user's own."""

import numpy as np
import pytest
import torch

import gpuffn as gf
from tests.support import assert_close
from tests.support.gradients import assert_gradients

MULTIPLY = gf.Kernel(
    """
    @compute @workgroup_size(64)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < params.count { y[id.x] = a[id.x] * b[id.x]; }
    }
    """,
    bindings={"a": gf.Read(), "b": gf.Read(), "y": gf.Write()},
    params={"count": "u32"},
)


@gf.custom_function
def product(a, b):
    y = gf.zeros(a.shape)
    MULTIPLY.run(-(-a.size // 64), a=a, b=b, y=y, count=a.size)
    return y


@product.vjp
def _(inputs, grad, output):
    a, b = inputs
    return product(grad, b), product(grad, a)


def test_a_kernel_has_the_gradient_that_it_is_given(rng):
    a, b = rng.normal(size=(2, 7, 11))
    assert_gradients(lambda a, b: product(a.T, b.T) * a.T, lambda a, b: (a * b * a).T, a, b)
    assert_gradients(lambda a: product(a, a), lambda a: a * a, a)


def test_a_kernel_and_its_gradient_replay(rng):
    x = gf.zeros(70)
    with gf.CommandRecorder() as recorder:
        loss, (grad,) = gf.value_and_grad(lambda: product(x + 1, x).sum(), [x])
        graph = recorder.capture()
    for values in rng.normal(size=(2, 70)):
        x.write(values)
        graph.replay()
        assert_close(loss, ((values + 1) * values).sum())
        assert_close(grad, 2 * values + 1)


def test_several_inputs_and_outputs_with_plain_arguments(rng):
    @gf.custom_function
    def several(pair, factor, *, shift=1.0):
        return pair[0] * factor + shift, gf.exp(pair[1]), pair[0] > 0

    @several.vjp
    def _(inputs, grads, outputs):
        _, factor, shift = inputs
        assert shift == 1.0
        return [grads[0] * factor, grads[1] * outputs[1]], None, None

    a, b = rng.normal(size=(2, 5))
    assert_gradients(lambda a, b: sum(several([a, b], factor=3)[:2]), lambda a, b: a * 3 + 1 + torch.exp(b), a, b)
    assert_gradients(lambda a, b: several([a, b], 3)[1], lambda a, b: 0 * a + torch.exp(b), a, b)


def test_an_input_that_is_returned_has_the_given_gradient():
    reverse = gf.custom_function(lambda x: x)
    x = gf.tensor([1.0, 2.0])
    assert gf.value_and_grad(lambda: (reverse(x) * x).sum(), [x])[1][0].numpy().tolist() == [2, 4]
    reverse.vjp(lambda inputs, grad, output: -3 * grad)
    assert gf.value_and_grad(lambda: (reverse(x) * x).sum(), [x])[1][0].numpy().tolist() == [-2, -4]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda inputs, grad, output: (grad, grad), "for each of 1 inputs"),
        (lambda inputs, grad, output: grad[:1], "must have shape"),
        (lambda inputs, grad, output: "grad", "real numbers"),
    ],
)
def test_a_wrong_gradient_is_refused(rule, message):
    double = gf.custom_function(lambda x: x * 2)
    double.vjp(rule)
    x = gf.ones(3)
    with pytest.raises(gf.Error, match=message):
        gf.value_and_grad(lambda: double(x).sum(), [x])


def test_a_closed_over_tensor_never_gets_a_silent_zero():
    x = gf.ones(3)
    weight = gf.ones(3)
    scaled = gf.custom_function(lambda x: x * weight)
    scaled.vjp(lambda inputs, grad, output: grad * weight)
    assert_close(gf.value_and_grad(lambda: scaled(x).sum(), [x])[1][0], np.ones(3))
    with pytest.raises(gf.UnsupportedError, match="not among its arguments"):
        gf.value_and_grad(lambda: scaled(x).sum(), [x, weight])


def test_a_body_that_fails_leaves_the_recording_as_it_was():
    x = gf.ones(3)
    with gf.CommandRecorder() as recorder:
        with pytest.raises(gf.ArgumentError):
            gf.custom_function(lambda x: (x * 2).reshape(5))(x)
        assert recorder.get_stats().op_count == 0

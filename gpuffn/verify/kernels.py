"""Each kernel beside the matrix product, on random data of any size."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from gpuffn import nn, random
from gpuffn.checks import Array
from gpuffn.kernels.embedding import DRAWN, record_embedding
from gpuffn.kernels.losses import record_cross_entropy, record_mse_loss
from gpuffn.kernels.rmsnorm import record_rmsnorm, record_rmsnorm_backward
from gpuffn.kernels.rprop import record_rprop_step
from gpuffn.kernels.threefry import record_threefry2x32
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, require_close
from gpuffn.verify.weights import random_matrix


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def embedding(device: Device, dtype: str, with_drawn: bool = False) -> Case:
    matrix, recorder = random_matrix(dtype, 5, 515, np.random.default_rng(0)), CommandRecorder(device)
    ids = tensor([4, DRAWN + 1 if with_drawn else 0, 2], "u32", device=device)
    rows = record_embedding(
        recorder, matrix.upload(device), ids, 1.0, tensor([3, 0], "u32", device=device) if with_drawn else None
    )
    return checked(recorder, [(rows, matrix.product(np.eye(515)).T[[4, 0, 2]])], 1e-6)


def rmsnorm(device: Device, rows: int, columns: int, with_residual: bool = False) -> Case:
    x, weight, recorder = normal(rows, columns), normal(columns), CommandRecorder(device)
    output = record_rmsnorm(recorder, x, weight, residual=x[::-1] if with_residual else None)
    return checked(recorder, [(output, references.normed(x) * weight + with_residual * x[::-1])], nbytes=2 * x.nbytes)


def rmsnorm_backward(device: Device, rows: int, columns: int) -> Case:
    (x, grad), weight, recorder = normal(2, rows, columns), normal(columns), CommandRecorder(device)
    unit, scaled = references.normed(x), grad * weight
    grad_x = (scaled - unit * np.mean(scaled * unit, -1, keepdims=True)) / np.sqrt(
        np.mean(x * x, -1, keepdims=True) + 1e-6
    )
    grads = record_rmsnorm_backward(recorder, grad, x, weight)
    return checked(recorder, list(zip(grads, (grad_x, (grad * unit).sum(0)), strict=True)), nbytes=3 * x.nbytes)


def rprop(device: Device, count: int) -> Case:
    (values, grad, previous), recorder = normal(3, count), CommandRecorder(device)
    state = [tensor(each, device=device) for each in (values, previous, np.ones(count, np.float32))]
    record_rprop_step(recorder, state[0], grad, state[1], state[2])
    agreement = np.sign(grad * previous)
    counted, step = np.where(agreement < 0, 0, grad), np.array([0.5, 1, 1.2])[agreement.astype(int) + 1]
    expected = values - np.sign(counted) * step, counted, step
    return checked(recorder, list(zip(state, expected, strict=True)), nbytes=7 * values.nbytes)


def random_bits(device: Device, count: int) -> Case:
    key, recorder = random.key(1701), CommandRecorder(device)
    words = random.split(key, count)  # the host's own Threefry, of the same counters
    return checked(
        recorder, [(random.bits(key, count, recorder=recorder), words[:, 0] ^ words[:, 1])], 0, nbytes=4 * count
    )


def random_draws(device: Device) -> Case:
    key, logits, recorder = random.key(1701), normal(9, 111), CommandRecorder(device)
    words = random.split(key, logits.shape)
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9) * 2.0**-23
    counters = np.arange(logits.size).reshape(logits.shape)
    results = [
        (record_threefry2x32(recorder, key, 0 * counters, counters)[1], words[..., 1]),
        (random.uniform(key, logits.shape, recorder=recorder), uniform),
        (random.normal(key, logits.shape, recorder=recorder), np.vectorize(NormalDist().inv_cdf)(uniform + 2.0**-25)),
        (random.categorical(key, logits, recorder=recorder), np.argmax(logits - np.log(-np.log(uniform)), -1)),
    ]
    return checked(recorder, results)


def losses(device: Device) -> Case:
    (logits, other), labels, recorder = normal(2, 70, 37), np.arange(70) % 37, CommandRecorder(device)
    chances, difference = references.softmax(logits.astype(float)), logits - other
    got = [*record_cross_entropy(recorder, logits, labels), *record_mse_loss(recorder, logits, other)]
    expected = [-np.log(chances[np.arange(70), labels]).mean(), (chances - np.eye(37)[labels]) / 70]
    expected += [np.mean(difference**2), 2 * difference / difference.size]
    return checked(recorder, list(zip(got, expected, strict=True)))


def _with_gradients(
    layer: nn.Module, forward: Callable[..., Tensor], reference: Callable[..., Array], x: Array
) -> Case:
    """The gradients are checked along one random direction, against a central difference."""
    recorder, weights = (
        CommandRecorder(layer.device),
        {name: each.astype(float) for name, each in layer.state_dict().items()},
    )
    output = forward(x, recorder)
    grad = normal(*output.shape)
    layer.backward(grad, recorder=recorder)
    case = checked(recorder, [(output, reference(weights, x))])
    nudge = {name: normal(*each.shape).astype(float) for name, each in weights.items()}
    ends = [reference({name: weights[name] + step * nudge[name] for name in weights}, x) for step in (1e-6, -1e-6)]
    slope = sum(np.sum(layer.grads[name].numpy() * nudge[name]) for name in weights)
    require_close(slope, np.sum((ends[0] - ends[1]) * grad) / 2e-6, 1e-3)
    return case


def recurrent(device: Device, kind: str) -> Case:
    layer = getattr(nn, kind)(9, 21, key=random.key(0), device=device)
    return _with_gradients(
        layer,
        lambda x, recorder: layer(x, recorder=recorder)[0],
        lambda weights, x: references.recurrent(kind, weights, x),
        normal(3, 5, 9),
    )


def ffn_layer(device: Device) -> Case:
    def reference(weights: dict[str, Array], x: Array) -> Array:
        gate, up, down = weights.values()
        return np.asarray(references.silu(x @ gate.T) * (x @ up.T) @ down.T)

    layer = nn.FFN(9, 21, key=random.key(0), device=device)
    return _with_gradients(layer, lambda x, recorder: layer(x, recorder=recorder), reference, normal(15, 9))

"""Each kernel beside the matrix product, on random data of any size."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.losses import record_cross_entropy, record_mse_loss
from gpuffn.kernels.rprop import record_rprop_step
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rprop(device: Device, count: int) -> Case:
    (values, grad, previous), recorder = normal(3, count), CommandRecorder(device)
    state = [tensor(each, device=device) for each in (values, previous, np.ones(count, np.float32))]
    record_rprop_step(recorder, state[0], grad, state[1], state[2])
    agreement = np.sign(grad * previous)
    counted, step = np.where(agreement < 0, 0, grad), np.array([0.5, 1, 1.2])[agreement.astype(int) + 1]
    expected = values - np.sign(counted) * step, counted, step
    return checked(recorder, list(zip(state, expected, strict=True)), nbytes=7 * values.nbytes)


def losses(device: Device) -> Case:
    (logits, other), labels, recorder = normal(2, 70, 37), np.arange(70) % 37, CommandRecorder(device)
    chances, difference = references.softmax(logits.astype(float)), logits - other
    got = [*record_cross_entropy(recorder, logits, labels), *record_mse_loss(recorder, logits, other)]
    expected = [-np.log(chances[np.arange(70), labels]).mean(), (chances - np.eye(37)[labels]) / 70]
    expected += [np.mean(difference**2), 2 * difference / difference.size]
    return checked(recorder, list(zip(got, expected, strict=True)))

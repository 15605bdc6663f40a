"""A LoRA's kernel, and the gradients that train one."""

from typing import Any

import numpy as np

from gpuffn.kernels.lora import Factors, record_lora
from gpuffn.kernels.lora_training import Projection
from gpuffn.kernels.matmul import Norm
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.ops.elementwise import silu
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.linear import linear
from gpuffn.ops.losses import cross_entropy
from gpuffn.ops.norms import rms_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, require_close
from gpuffn.verify.kernels import normal
from gpuffn.verify.weights import random_matrix


def low_rank(device: Device, with_norm: bool, with_bias: bool) -> Case:
    """Two projections of unequal ranks, and between them rows that have no LoRA."""
    x, weight, bias = normal(2, 1036), 1 + normal(1036) / 4, normal(2100)
    parts = [
        (normal(rank, 1036), normal(len(rows), rank), rows)
        for rank, rows in [(3, np.arange(40)), (9, np.arange(50, 2100))]
    ]
    expected = np.tile(bias * with_bias, (2, 1))
    for a, b, rows in parts:
        expected[:, rows] += (references.normed(x) * weight if with_norm else x) @ a.T @ b.T
    norm, shift = (
        Norm(tensor(weight, device=device), 1e-6) if with_norm else None,
        tensor(bias, device=device) if with_bias else None,
    )
    recorder = CommandRecorder(device)
    output = record_lora(recorder, tensor(x, device=device), Factors.joined(device, 2100, parts), norm, shift)
    return checked(recorder, [(output, expected)])


def projection(device: Device) -> Case:
    """Each gradient is added to an earlier one, which here is the tensor's own values."""
    x, a, b, slopes = normal(48, 96), normal(8, 96), normal(70, 8), normal(48, 70)
    input, grad_input, output, grad, *factors = (
        tensor(each, device=device) for each in (x, x, slopes, slopes, a, b, a, b)
    )
    own, recorder = Projection(factors[0], factors[1], factors[2], factors[3], 0.5), CommandRecorder(device)
    low = own.forward(recorder, input, output, "lora")
    own.input_gradient(recorder, own.backward(recorder, input, low, Strided.of(grad)), grad_input)
    pairs = [(own.grad_a, a + b.T @ slopes.T @ x / 2), (own.grad_b, b + slopes.T @ x @ a.T / 2)]
    return checked(recorder, [(output, x @ a.T @ b.T / 2), (grad_input, x + slopes @ b @ a / 2), *pairs])


def fast_input_gradient(device: Device, dtype: str) -> Case:
    """Through a packed weight, on matrix units where those are in use. Its sum is long enough to be split."""
    matrix, slopes = random_matrix(dtype, 544, 160, np.random.default_rng(0)), normal(128, 544)
    recorder = CommandRecorder(device)
    grad = record_transposed_matmul(recorder, tensor(slopes, device=device), [matrix.upload(device)], "fast")
    return checked(recorder, [(grad, slopes @ matrix.product(np.eye(160)).T)], 3e-3)


def gradients(device: Device, dtype: str) -> Case:
    """Of a small layer with a LoRA, along one random direction, against a central difference."""
    rng = np.random.default_rng(0)
    matrix, labels = random_matrix(dtype, 96, 256, rng), rng.integers(0, 96, 32)
    arrays = [
        rng.standard_normal(shape, np.float32).astype(float) * size
        for shape, size in [((32, 256), 1), ((8, 256), 0.1), ((96, 8), 0.1)]
    ]
    scale = float(1 / matrix.product(arrays[0]).std())

    def reference(x: Any, a: Any, b: Any) -> Any:
        normed = references.normed(x)
        logits = references.ACTIVATIONS["silu"](matrix.product(normed) * scale + normed @ a.T @ b.T)
        return -np.log(references.softmax(logits)[np.arange(32), labels]).mean()

    (x, a, b), packed = (tensor(each, device=device) for each in arrays), matrix.upload(device)

    def ours() -> Any:
        normed = rms_norm(x, np.ones(256))
        return cross_entropy(silu(linear(normed, packed, scale=scale) + linear(linear(normed, a), b)), labels)

    with CommandRecorder(device) as recorder:
        loss, grads = value_and_grad(ours, [x, a, b])
        case = checked(recorder, [(loss, reference(*arrays))])
    for index, grad in enumerate(grads):
        nudge = grad.numpy() + rng.standard_normal(grad.shape) * 1e-3
        ends = [
            reference(*(each + step * nudge if i == index else each for i, each in enumerate(arrays)))
            for step in (1e-5, -1e-5)
        ]
        require_close(np.sum(grad.numpy() * nudge), (ends[0] - ends[1]) / 2e-5, 1e-3)
    return case

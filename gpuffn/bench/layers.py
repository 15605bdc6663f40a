"""Known answers for random draws, layers and a LoRA's training, which `doctor` and the benchmarks run."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from gpuffn import nn, random
from gpuffn.checks import Array
from gpuffn.kernels.threefry import record_threefry2x32
from gpuffn.ops.elementwise import silu
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.linear import linear
from gpuffn.ops.losses import cross_entropy
from gpuffn.ops.norms import rms_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal, require_close
from gpuffn.verify.weights import random_matrix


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


def lora_gradients(device: Device, dtype: str) -> Case:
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

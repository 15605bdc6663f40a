"""The tensor ops and their gradients, on small and ragged operands."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.ops import elementwise, indexing, norms, sorting
from gpuffn.ops.attention import attention, banded_attention
from gpuffn.ops.common import tensor_op
from gpuffn.ops.gradients import value_and_grad
from gpuffn.ops.rope import rope
from gpuffn.ops.softmax import softmax
from gpuffn.optim import AdamW
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal, require_close

_ROWS = np.array([4, 0, 4, 2])
_LENGTHS = np.array([5, 1, 31])


class Expression(NamedTuple):
    ours: Callable[..., Tensor]
    reference: Callable[..., Array]
    shapes: list[tuple[int, ...]]


def _rotated(x: Array) -> Array:
    low, high = np.split(x, 2, -1)
    angles = np.arange(x.shape[-2])[:, None] * 1e4 ** -(np.arange(low.shape[-1]) / low.shape[-1])
    pairs = (low + 1j * high) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag], -1)


def _attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
    future = np.triu(np.full(mask.shape, -np.inf), 1 + k.shape[-2] - q.shape[-2])
    return np.asarray(references.softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask + future) @ v)


@tensor_op
def _packed_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    ends = np.cumsum(_LENGTHS)
    spans = tensor(np.repeat(np.stack([ends - _LENGTHS, ends], -1), _LENGTHS, 0), "u32", device=q.device)
    return banded_attention(q, k, v, q.shape[-1] ** -0.5, (-q.shape[-2], 0), spans=spans)


def _between_sequences() -> Array:
    sequence = np.repeat(np.arange(len(_LENGTHS)), _LENGTHS)
    return np.where(sequence == sequence[:, None], 0, -np.inf)


OPS = {
    "elementwise": Expression(
        lambda x, y: elementwise.exp(x.T) ** elementwise.sin(y),
        lambda x, y: np.exp(x.T) ** np.sin(y),
        [(7, 67), (7,)],
    ),
    "reductions": Expression(lambda x: x.max(0) + x.sum(0), lambda x: x.max(0) + x.sum(0), [(301, 5)]),
    "matrix product": Expression(lambda x, y: x @ y, lambda x, y: x @ y, [(2, 19, 37), (2, 37, 21)]),
    "thin product": Expression(lambda x, y: x @ y, lambda x, y: x @ y, [(2, 20_001), (20_001, 3)]),
    "long reductions": Expression(lambda x: x.var(1) * x.sum(1), lambda x: x.var(1) * x.sum(1), [(2, 40_001)]),
    "running sum": Expression(lambda x: x.cumsum(1), lambda x: x.cumsum(1), [(3, 2501)]),
    "sort": Expression(sorting.sort, np.sort, [(3, 301)]),
    "rows by index": Expression(lambda x: indexing.embedding(_ROWS, x), lambda x: x[_ROWS], [(5, 67)]),
    "top-k": Expression(lambda x: sorting.topk(x, 5).values, lambda x: -np.sort(-x)[:, :5], [(3, 301)]),
    "softmax": Expression(softmax, references.softmax, [(3, 577)]),
    "LayerNorm": Expression(
        norms.layer_norm,
        lambda x, weight: references.normed(x - x.mean(-1, keepdims=True), 1e-5) * weight,
        [(3, 576), (576,)],
    ),
    "RoPE": Expression(lambda x: rope(x, np.arange(9)), _rotated, [(2, 9, 12)]),
    "attention": Expression(
        lambda q, k, v, mask: attention(q, k, v, causal=True, mask=mask),
        _attention,
        [(2, 19, 12), (1, 37, 12), (1, 37, 8), (19, 37)],
    ),
    "attention, one query": Expression(
        attention,
        lambda q, k, v: _attention(q, k, v, np.zeros((1, k.shape[-2]))),
        [(2, 1, 12), (2, 1031, 12), (2, 1031, 8)],
    ),
    "packed attention": Expression(
        _packed_attention,
        lambda q, k, v: _attention(q, k, v, _between_sequences()),
        [(2, 37, 12), (1, 37, 12), (1, 37, 8)],
    ),
}


def _operands(device: Device, name: str) -> tuple[list[Array], list[Tensor]]:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32).astype(float) for shape in OPS[name].shapes]
    return arrays, [tensor(each, device=device) for each in arrays]


def with_gradients(device: Device, name: str) -> Case:
    """The gradients are checked along one random direction, against a central difference."""
    ours, reference, shapes = OPS[name]
    rng, (arrays, operands) = np.random.default_rng(1), _operands(device, name)
    expected = reference(*arrays)
    weights = normal(*expected.shape)
    with CommandRecorder(device) as recorder:
        _, grads = value_and_grad(lambda: (ours(*operands) * weights).sum(), operands)
        case = checked(recorder, [(ours(*operands), expected)])
    nudges = [rng.standard_normal(shape) for shape in shapes]
    ends = [reference(*(x + step * dx for x, dx in zip(arrays, nudges, strict=True))) for step in (1e-7, -1e-7)]
    slope = sum(np.sum(grad.numpy() * dx) for grad, dx in zip(grads, nudges, strict=True))
    require_close(slope, np.sum((ends[0] - ends[1]) * weights) / 2e-7, 1e-3)
    return case


def adamw(device: Device) -> Case:
    """Its first step moves each weight by `lr`, against the gradient."""
    values, grad = normal(2, 1031)
    weight = tensor(values, device=device)
    optimizer = AdamW([weight], lr=0.1, weight_decay=0.5)
    with CommandRecorder(device) as recorder:
        optimizer.step([tensor(grad, device=device)])
        return checked(recorder, [(weight, 0.95 * values - 0.1 * grad / (np.abs(grad) + 1e-8))])

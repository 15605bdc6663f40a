"""A mixture of experts, on random data."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.experts import Layout, Stack, record_experts, record_routing
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked
from gpuffn.verify.kernels import normal
from gpuffn.verify.weights import random_matrix

_USED, _CHOSEN = 3, 2


def experts(
    device: Device,
    layout: Layout,
    dtypes: tuple[str, ...],
    hidden: int,
    width: int,
    count: int,
    activation: str,
    tolerance: float,
    *,
    biases: bool,
    scales: bool,
    shared: bool,
    residual: bool,
) -> Case:
    """The router has `count` experts, and only ever picks from the first few, which alone have weights."""
    rng, used = np.random.default_rng(0), min(_USED, count)
    tokens, chosen = 2 * layout.tile_size, min(_CHOSEN, count)
    shapes = [(used, width, hidden), (used, width, hidden), (used, hidden, width)]
    matrices = [
        random_matrix(dtype, used * rows, columns, rng)
        for dtype, (_, rows, columns) in zip(dtypes, shapes, strict=True)
    ]
    stacks = [Stack([each.upload(device)], used, shape) for each, shape in zip(matrices, shapes, strict=True)]
    (x, addend, other), weight, logits = normal(3, tokens, hidden), 1 + normal(hidden) / 4, normal(tokens, count)
    logits[:, used:] -= 20
    gate_bias, down_bias, factors, gates = normal(used, width, 2), normal(used, hidden), normal(count), normal(tokens)

    gate, up = (each.product(references.normed(x) * weight).reshape(tokens, used, width) for each in matrices[:2])
    gate, up = gate + biases * gate_bias[..., 0], up + biases * gate_bias[..., 1]
    is_clamped = activation == "clamped_swiglu"
    h = references.clamped_swiglu(gate, up, 1.7, 1.0) if is_clamped else references.ACTIVATIONS[activation](gate) * up
    results = np.einsum("teeh->teh", matrices[2].product(h).reshape(tokens, used, used, hidden)) + biases * down_bias
    shares = references.softmax(np.where(logits >= np.sort(logits)[:, -chosen, None], logits, -np.inf))
    shares = (shares * factors if scales else shares)[:, :used, None]
    expected = 0.5 * ((shares * results).sum(1) + shared * gates[:, None] * other) + residual * addend

    def given(values: Array, is_wanted: bool = True) -> Tensor | None:
        return tensor(values, device=device) if is_wanted else None

    recorder = CommandRecorder(device)
    output = record_experts(
        recorder,
        tensor(x, device=device),
        record_routing(recorder, tensor(logits, device=device), chosen, scales=given(factors, scales)),
        stacks,
        layout,
        norm=Norm(tensor(weight, device=device), 1e-6),
        gating=Epilogue(given(gate_bias, biases), activation, True, None, *((1.7, 1.0) if is_clamped else (1.0, None))),
        down_bias=given(down_bias, biases),
        shared=(tensor(other, device=device), tensor(gates, device=device)) if shared else None,
        scale=0.5,
        residual=given(addend, residual),
    )
    return checked(recorder, [(output, expected)], tolerance)

"""One recurrent layer over a packed batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpuffn.kernels.rnn.layer import Direction, record_final_states, record_layer, record_layer_backward
from gpuffn.kernels.rnn.order import PackedOrder
from gpuffn.ops.common import recorder
from gpuffn.ops.indexing import gather, unpacked
from gpuffn.ops.linear import linear
from gpuffn.ops.shapes import concat, stack
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, as_tensor, zeros
from gpuffn.runtime.weight import WeightBuffer, as_matrix
from gpuffn.verify.families import RECURRENCE
from gpuffn.verify.proof import proven


class Weights(NamedTuple):
    """Of one direction."""

    w_ih: Tensor | WeightBuffer
    w_hh: Tensor | WeightBuffer
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | WeightBuffer | None = None
    """An LSTM's projection of its hidden state."""


def _direction(w_ih: Tensor | WeightBuffer, w_hh: Tensor | WeightBuffer, *biases: Tensor | None) -> Direction:
    device = recorder().device
    b_ih, b_hh = (None if bias is None else as_tensor("bias", bias, device, "f32") for bias in biases)
    return Direction(as_matrix("weight_ih", w_ih, device), as_matrix("weight_hh", w_hh, device), b_ih, b_hh)


def recurrent_layer(
    kind: str,
    order: PackedOrder,
    weights: Sequence[Weights],
    x: Tensor,
    initial: Sequence[Tensor],
    first_step_bias: bool,
) -> list[Tensor]:
    """The packed output, then the final h, and an LSTM's c. States are [directions, batch, size]."""
    if weights[0].w_hr is not None:
        return _projected(order, weights, x, initial, first_step_bias)
    directions, states = [_direction(*each[:4]) for each in weights], list(map(recorder().contiguous, initial))
    with proven(x.device, RECURRENCE[kind]):
        done = record_layer(recorder(), kind, order, directions, recorder().contiguous(x), states, first_step_bias)
    final = [recorder().empty(state.shape) for state in states]
    record_final_states(recorder(), done, final)
    outputs = [done.output(recorder()), *final]

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor | None]:
        given = [
            zeros(output.shape, device=x.device) if grad is None else recorder().contiguous(grad)
            for grad, output in zip(grads, outputs, strict=True)
        ]
        plain = [_direction(unpacked(each.w_ih), unpacked(each.w_hh), each.b_ih, each.b_hh) for each in weights]
        grad_initial = [recorder().empty(state.shape) for state in states]
        with proven(x.device, RECURRENCE[kind]):
            grad_x, by_direction = record_layer_backward(
                recorder(), replace(done, directions=plain), given[0], given[1:], grad_initial
            )
        return [grad_x, *grad_initial, *(grad for each in by_direction for grad in [*each, None, None][:4])]

    inputs = [x, *initial, *(each for direction in weights for each in direction[:4])]
    track(inputs, outputs, rule, [x, *(each for direction in weights for each in direction[:2])])
    return outputs


def _projected(
    order: PackedOrder, weights: Sequence[Weights], x: Tensor, initial: Sequence[Tensor], first_step_bias: bool
) -> list[Tensor]:
    """An LSTM with h = w_hr · m is a plain one in m, whose recurrent matrix is w_hh · w_hr.

    The initial h is no projection of any m. So it comes in as more columns of the input, at each sequence's first step.
    """
    (h, c), columns, plain = initial, [x], []
    projections = [unpacked(each.w_hr) for each in weights if each.w_hr is not None]
    for index, (each, w_hr) in enumerate(zip(weights, projections, strict=True)):
        columns.append(gather(h[index], order.first_steps(reverse=index == 1)))
        w_hh = unpacked(each.w_hh)
        from_initial = [w_hh if other == index else np.zeros(w_hh.shape) for other in range(len(weights))]
        plain.append(Weights(concat([unpacked(each.w_ih), *from_initial], 1), w_hh @ w_hr, each.b_ih, each.b_hh))
    output, m, c = recurrent_layer(
        "lstm", order, plain, concat(columns, 1), [zeros(c.shape, device=x.device), c], first_step_bias
    )
    by_direction = output.reshape(len(output), *m.shape[::2])
    outputs = [linear(by_direction[:, index], w_hr) for index, w_hr in enumerate(projections)]
    return [concat(outputs, 1), stack([linear(m[index], w_hr) for index, w_hr in enumerate(projections)]), c]

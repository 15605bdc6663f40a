"""Ops that PyTorch would take apart before we see them. Each is swapped for ops of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from gpuffn.torch import fast_paths
from gpuffn.torch.own_ops import ops


def _recurrent(
    kind: str,
    input: torch.Tensor,
    state: torch.Tensor | Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    states = [state] if isinstance(state, torch.Tensor) else list(state)
    if train and dropout and num_layers > 1:  # This is refused as any other dropout is.
        input = functional.dropout(input, dropout)
    return tuple(ops.recurrent(kind, input, states, weights, has_biases, num_layers, bidirectional, batch_first))


_RECURRENT_KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_SWAPS: dict[object, Callable[..., Any]] = {
    functional.linear: ops.linear.default,
    functional.scaled_dot_product_attention: ops.attention.default,
    torch._native_multi_head_attention: fast_paths.multi_head_attention,
    torch._transformer_encoder_layer_fwd: fast_paths.encoder_layer,
}


def keep_whole(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target in _SWAPS:
            node.target = _SWAPS[node.target]
        elif node.target in _RECURRENT_KINDS and isinstance(node.args[3], bool):  # A packed sequence has no bool here.
            node.args = (_RECURRENT_KINDS[node.target], *node.args)
            node.target = _recurrent

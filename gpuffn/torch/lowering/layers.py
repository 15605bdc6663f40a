"""Products, attention, the norms and recurrent layers, which reach our kernels whole."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import gpuffn as gf
from gpuffn.torch.lowering.table import Call, aten, lowers
from gpuffn.torch.own_ops import ops
from gpuffn.torch.weights import Weight

Matrix = gf.Tensor | gf.WeightBuffer
Recurrent = gf.nn.LSTM | gf.nn.GRU | gf.nn.RNN


class _RMSNorm(NamedTuple):
    weight: gf.Tensor
    eps: float


@lowers(takes_weights=True)
def packed(call: Call, weight: Weight, transposed: bool, is_quantized: bool = True) -> gf.WeightBuffer:
    return weight.packed(call.device, call.session.options.quantize if is_quantized else None, transposed)


@lowers()
def linear(
    call: Call,
    x: gf.Tensor,
    weight: Matrix,
    bias: gf.Tensor | None,
    *,
    norm: tuple[gf.Tensor, float] | None = None,
    activation: str | None = None,
    residual: gf.Tensor | None = None,
) -> gf.Tensor:
    folded = _RMSNorm(*norm) if norm else None
    precision = call.session.options.precision
    return gf.linear(x, weight, bias, norm=folded, activation=activation, residual=residual, precision=precision)


@lowers()
def fused_ffn(
    call: Call, x: gf.Tensor, gate: Matrix, up: Matrix, *, activation: str, norm: tuple[gf.Tensor, float] | None = None
) -> gf.Tensor:
    folded = _RMSNorm(*norm) if norm else None
    return gf.fused_ffn(x, gate, up, activation=activation, norm=folded, precision=call.session.options.precision)


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(call: Call, x: gf.Tensor, y: gf.Tensor) -> gf.Tensor:
    return x @ y


@lowers(aten.addmm)
def add_product(
    call: Call, addend: gf.Tensor, x: gf.Tensor, y: gf.Tensor, *, beta: float = 1, alpha: float = 1
) -> gf.Tensor:
    product = x @ y * alpha
    return product + addend * beta if beta else product


@lowers(ops.linear)
def unusual_linear(call: Call, x: gf.Tensor, weight: gf.Tensor, bias: gf.Tensor | None = None) -> gf.Tensor:
    """Its weight is a vector or has integers, or its bias is not one row."""
    product = x @ (weight.mT if weight.ndim > 1 else weight)
    return product if bias is None else product + bias


@lowers(ops.attention)
def attention(
    call: Call,
    query: gf.Tensor,
    key: gf.Tensor,
    value: gf.Tensor,
    attn_mask: gf.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> gf.Tensor:
    if dropout_p:
        raise gf.UnsupportedError("it has dropout. Call model.eval() first.")
    queries = query.shape[-2]
    keys = key.shape[-2]
    if not is_causal or queries == keys:
        return gf.attention(query, key, value, causal=is_causal, mask=attn_mask, scale=scale)
    # PyTorch's causal queries are the first of the keys, and ours the last.
    earlier = np.triu(np.full((queries, keys), -np.inf, np.float32), 1)
    mask = gf.tensor(earlier, device=call.device)
    if attn_mask is not None:
        mask = gf.where(attn_mask, mask, -math.inf) if attn_mask.dtype == "bool" else mask + attn_mask
    return gf.attention(query, key, value, mask=mask, scale=scale)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def inner_attention(
    call: Call,
    query: gf.Tensor,
    key: gf.Tensor,
    value: gf.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: gf.Tensor | None = None,
    scale: float | None = None,
) -> tuple[gf.Tensor, None]:
    """PyTorch's own functions, such as that of `MultiheadAttention`, come to this op."""
    return attention(call, query, key, value, attn_mask, dropout_p, is_causal, scale=scale), None


@lowers()
def rms_norm(call: Call, x: gf.Tensor, weight: gf.Tensor, eps: float) -> gf.Tensor:
    return gf.rms_norm(x, weight, eps)


@lowers(aten.native_layer_norm)
def layer_norm(
    call: Call, x: gf.Tensor, shape: Sequence[int], weight: gf.Tensor | None, bias: gf.Tensor | None, eps: float
) -> tuple[gf.Tensor, None, None]:
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    weight = None if weight is None else weight.reshape(-1)
    bias = None if bias is None else bias.reshape(-1)
    return gf.layer_norm(rows, weight, bias, eps).reshape(x.shape), None, None


@lowers(aten.native_group_norm)
def group_norm(
    call: Call, x: gf.Tensor, weight: gf.Tensor | None, bias: gf.Tensor | None, *sizes_and_eps: Any
) -> tuple[gf.Tensor, None, None]:
    *_, groups, eps = sizes_and_eps
    return gf.group_norm(x, groups, weight, bias, eps), None, None


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(
    call: Call,
    x: gf.Tensor,
    weight: gf.Tensor | None,
    bias: gf.Tensor | None,
    mean: gf.Tensor,
    variance: gf.Tensor,
    momentum: float,
    eps: float,
) -> tuple[gf.Tensor, None, None]:
    return gf.batch_norm(x, mean, variance, weight, bias, eps=eps), None, None


@lowers(aten._native_batch_norm_legit.no_stats)
def norm_by_own_statistics(
    call: Call,
    x: gf.Tensor,
    weight: gf.Tensor | None,
    bias: gf.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[gf.Tensor, None, None]:
    """An instance norm comes to this too."""
    return gf.batch_norm(x, None, None, weight, bias, training=True, eps=eps), None, None


@lowers()
def fold_batch_norm(
    call: Call,
    filters: gf.Tensor,
    bias: gf.Tensor | None,
    scale: gf.Tensor | None,
    shift: gf.Tensor | None,
    mean: gf.Tensor,
    variance: gf.Tensor,
    eps: float,
) -> tuple[gf.Tensor, gf.Tensor]:
    """The filters and the bias of a convolution that does the batch norm after it too."""
    factors = (1.0 if scale is None else scale) / gf.sqrt(variance + eps)
    centered = -mean if bias is None else bias - mean
    new_bias = centered * factors + (0.0 if shift is None else shift)
    return filters * factors.reshape(-1, *[1] * (filters.ndim - 1)), new_bias


@lowers()
def recurrent_layer(
    call: Call,
    kind: str,
    weights: Sequence[gf.Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> Recurrent:
    """PyTorch lists a layer's weights in the order of its state dict."""
    gates = {"lstm": 4, "gru": 3}.get(kind, 1)
    input_size = weights[0].shape[1]
    hidden_size = len(weights[0]) // gates
    output_size = weights[1].shape[1]
    options: dict[str, Any] = {
        "num_layers": num_layers,
        "bias": has_biases,
        "batch_first": batch_first,
        "bidirectional": bidirectional,
        "device": call.device,
    }
    layer: Recurrent
    if kind == "lstm":
        layer = gf.nn.LSTM(
            input_size, hidden_size, proj_size=0 if output_size == hidden_size else output_size, **options
        )
    elif kind == "gru":
        layer = gf.nn.GRU(input_size, hidden_size, **options)
    else:
        layer = gf.nn.RNN(input_size, hidden_size, nonlinearity=kind, **options)
    for parameter, values in zip(layer.parameters(), weights, strict=True):
        parameter.write(values)
    return layer.eval()


@lowers()
def recurrent(call: Call, layer: Recurrent, x: gf.Tensor, state: Sequence[gf.Tensor]) -> list[gf.Tensor]:
    if isinstance(layer, gf.nn.LSTM):
        output, (hidden, cell) = layer(x, (state[0], state[1]))
        return [output, hidden, cell]
    return list(layer(x, state[0]))

"""PyTorch's transformer layers take a shortcut when no gradient is wanted. It has no decomposition, so here is one."""

import torch
from torch.nn import functional

from gpuffn.torch.own_ops import ops

_PADDING_MASK = 1


def multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    output_weight: torch.Tensor,
    output_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The shortcut is only taken for self-attention, so `query`, `key` and `value` are one tensor."""
    q, k, v = ops.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    is_seen = None
    if mask is not None:
        is_seen = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if is_seen is None else scores.masked_fill(~is_seen, -torch.inf)).softmax(-1)
        attended = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        attended = ops.attention(q, k, v, is_seen)
    return ops.linear(attended.transpose(1, 2).flatten(2), output_weight, output_bias), weights


def encoder_layer(
    x: torch.Tensor,
    width: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    output_weight: torch.Tensor,
    output_bias: torch.Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: torch.Tensor,
    first_norm_bias: torch.Tensor,
    second_norm_weight: torch.Tensor,
    second_norm_bias: torch.Tensor,
    up_weight: torch.Tensor,
    up_bias: torch.Tensor,
    down_weight: torch.Tensor,
    down_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> torch.Tensor:
    def attend(x: torch.Tensor) -> torch.Tensor:
        weights = qkv_weight, qkv_bias, output_weight, output_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return ops.linear(activation(ops.linear(x, up_weight, up_bias)), down_weight, down_bias)

    sublayers = (attend, first_norm_weight, first_norm_bias), (feed_forward, second_norm_weight, second_norm_bias)
    for sublayer, norm_weight, norm_bias in sublayers:
        if norm_first:
            x = x + sublayer(functional.layer_norm(x, (width,), norm_weight, norm_bias, eps))
        else:
            x = functional.layer_norm(x + sublayer(x), (width,), norm_weight, norm_bias, eps)
    return x

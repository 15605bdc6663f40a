"""The norms of [batch, channels, ...]: over groups of channels, and over the batch."""

import math
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import float_operand, recorder, tensor_op
from gpuffn.ops.spatial import f32_operand
from gpuffn.ops.widening import in_dtype, widened
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor, require_tensor


class _Standardized(NamedTuple):
    values: Tensor
    mean: Tensor
    variance: Tensor


def _standardized(x: Tensor, axes: tuple[int, ...], eps: float) -> _Standardized:
    """Only the values have a gradient. It is one step of the tape, which then keeps no temporaries."""

    def mean_of(values: Tensor) -> Tensor:
        return values.mean(axes, keepdims=True)

    def forward() -> _Standardized:
        mean = mean_of(x)
        centred = x - mean
        variance = mean_of(centred * centred)
        return _Standardized(centred * _inverse_deviation(variance, eps), mean, variance)

    values, _, variance = result = untracked(forward)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        grad = grads[0]
        return [(grad - mean_of(grad) - values * mean_of(grad * values)) * _inverse_deviation(variance, eps)]

    track([x], [values], rule, [values])
    return result


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps) ** -0.5


def _channel_operand(input: Operand) -> Tensor:
    x = float_operand("input", input)
    if x.ndim < 2:
        raise ArgumentError(f"input must be [batch, channels, ...], got shape {x.shape}")
    return x


def _by_channel(x: Tensor) -> tuple[int, int, int]:
    """The shape with its spatial axes as one, so that the same kernels serve any rank."""
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


def _affine(normed: Tensor, x: Tensor, weight: Operand | None, bias: Operand | None) -> Tensor:
    """Scale and shift each channel, and return to the shape and dtype of `x`."""
    result = normed.reshape(_by_channel(x))
    if weight is not None:
        result = result * f32_operand("weight", weight, x.shape[1:2])[:, None]
    if bias is not None:
        result = result + f32_operand("bias", bias, x.shape[1:2])[:, None]
    return in_dtype(result.reshape(x.shape), x.dtype)


@tensor_op
def group_norm(
    input: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each group of each sample's channels in [batch, channels, ...], then scale and shift each channel."""
    x = _channel_operand(input)
    batch, channels, size = _by_channel(x)
    if channels % checks.integer("num_groups", num_groups):
        raise ArgumentError(f"num_groups must divide the input's {channels} channels, got {num_groups}")
    grouped = widened(x).reshape(batch, num_groups, channels // num_groups * size)
    return _affine(_standardized(grouped, (2,), checks.real("eps", eps, 0.0)).values, x, weight, bias)


def _update(name: str, running: object, observed: Tensor, momentum: float | Tensor) -> None:
    held = require_tensor(name, running, observed.device, views=True)
    old = f32_operand(name, held, observed.shape)
    recorder().copy(in_dtype(old + (observed - old) * momentum, held.dtype), held)


@tensor_op
def batch_norm(
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of [batch, channels, ...], then scale and shift it, as in PyTorch.

    With `training` it uses the batch's own statistics, and moves the running ones towards them in place.
    Otherwise it uses the running ones.
    """
    x = _channel_operand(input)
    eps = checks.real("eps", eps, 0.0)
    momentum = momentum if isinstance(momentum, Tensor) else checks.real("momentum", momentum)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ArgumentError("running_mean and running_var must both be given, or in training both be None")
    batch, channels, size = _by_channel(x)
    values = widened(x).reshape(batch, channels, size)
    if not training:
        mean = f32_operand("running_mean", running_mean, (channels,))[:, None]
        variance = f32_operand("running_var", running_var, (channels,))[:, None]
        return _affine((values - mean) * _inverse_deviation(variance, eps), x, weight, bias)

    count = batch * size
    if count == 1:
        raise ArgumentError(f"input must have more than one value for each channel in training, got shape {x.shape}")
    normed, mean, variance = _standardized(values, (0, 2), eps)
    if running_mean is not None and count:
        unbiased = variance * (count / (count - 1))
        untracked(lambda: _update("running_mean", running_mean, mean.reshape(channels), momentum))
        untracked(lambda: _update("running_var", running_var, unbiased.reshape(channels), momentum))
    return _affine(normed, x, weight, bias)

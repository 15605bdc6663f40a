"""The norms of [batch, channels, ...]: over groups of channels, and over the batch."""

import math
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.reduce import Moments, record_dot, record_moments
from gpuffn.ops.common import float_operand, recorder, summed_to, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.ops.spatial import f32_operand
from gpuffn.ops.widening import in_dtype, widened
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor, require_tensor
from gpuffn.verify.families import REDUCTIONS
from gpuffn.verify.proof import proving

_record_moments = proving(record_moments, REDUCTIONS)
_record_dot = proving(record_dot, REDUCTIONS)


class _Normalized(NamedTuple):
    output: Tensor
    moments: Moments


def _affine(normed: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    scaled = normed if scale is None else normed * scale
    return scaled if shift is None else scaled + shift


def _normalized(x: Tensor, axes: list[int], scale: Tensor | None, shift: Tensor | None, eps: float) -> _Normalized:
    """Standardize [batch, groups, channels, size] over some axes, and then scale and shift each channel.

    Only the output has a gradient. It is one step of the tape, which then keeps no temporaries.
    """
    count = max(1, math.prod(x.shape[axis] for axis in axes))
    variance, origin, offset = moments = _record_moments(recorder(), recorder().contiguous(x), axes, count)

    def scaled(values: Tensor) -> Tensor:
        return compute("standardize", "a * inverseSqrt(b + c)", [values, variance, eps])

    normed = scaled(compute("deviations", "(a - b) - c", [x, origin, offset]))
    output = untracked(lambda: _affine(normed, scale, shift))

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        # Each channel's two sums serve all three gradients, so the large tensors are summed only once.
        grad = recorder().contiguous(grads[0])
        products, sums = _record_dot(recorder(), grad, normed, [axis for axis in axes if axis != 2])
        grad_scale = summed_to(products, scale.shape) if scale is not None and wanted[1] else None
        grad_shift = summed_to(sums, shift.shape) if shift is not None and wanted[2] else None
        if not wanted[0]:
            return [None, grad_scale, grad_shift]
        weight = 1.0 if scale is None else scale
        slope, intercept = (
            summed_to(compute("norm_backward", "a * b / c", [each, weight, float(count)]), variance.shape)
            for each in (products, sums)
        )
        fitted = compute("norm_backward", "a * b + c", [normed, slope, intercept])
        return [scaled(compute("norm_backward", "a * b - c", [grad, weight, fitted])), grad_scale, grad_shift]

    track([x, scale, shift], [output], rule, [normed, scale])
    return _Normalized(output, moments)


def _channel_operand(input: Operand) -> Tensor:
    x = float_operand("input", input)
    if x.ndim < 2:
        raise ArgumentError(f"input must be [batch, channels, ...], got shape {x.shape}")
    return x


def _grouped(x: Tensor, groups: int) -> Tensor:
    """As f32 [batch, groups, channels, size], so that the same kernels serve any rank."""
    return widened(x).reshape(x.shape[0], groups, x.shape[1] // groups if groups else 1, math.prod(x.shape[2:]))


def _by_channel(name: str, values: Operand, grouped: Tensor) -> Tensor:
    _, groups, channels, _ = grouped.shape
    return f32_operand(name, values, (groups * channels,)).reshape(groups, channels, 1)


def _parameters(weight: Operand | None, bias: Operand | None, grouped: Tensor) -> tuple[Tensor | None, Tensor | None]:
    scale = None if weight is None else _by_channel("weight", weight, grouped)
    shift = None if bias is None else _by_channel("bias", bias, grouped)
    return scale, shift


def _like(result: Tensor, x: Tensor) -> Tensor:
    return in_dtype(result.reshape(x.shape), x.dtype)


@tensor_op
def group_norm(
    input: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each group of each sample's channels in [batch, channels, ...], then scale and shift each channel."""
    x = _channel_operand(input)
    channels = x.shape[1]
    if channels % checks.integer("num_groups", num_groups):
        raise ArgumentError(f"num_groups must divide the input's {channels} channels, got {num_groups}")
    eps = checks.real("eps", eps, 0.0)
    grouped = _grouped(x, num_groups)
    return _like(_normalized(grouped, [2, 3], *_parameters(weight, bias, grouped), eps).output, x)


def _update(name: str, running: object, observed: Tensor, momentum: float | Tensor) -> None:
    held = require_tensor(name, running, observed.device, views=True)
    old = f32_operand(name, held, observed.shape)
    recorder().copy(compute("running_average", "a + (b - a) * c", [old, observed, momentum], held.dtype), held)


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
    values = _grouped(x, x.shape[1])
    batch, channels, _, size = values.shape
    scale, shift = _parameters(weight, bias, values)
    if running_mean is not None and running_var is not None and not training:
        mean = _by_channel("running_mean", running_mean, values)
        factor = (_by_channel("running_var", running_var, values) + eps) ** -0.5
        return _like(_affine(values - mean, factor if scale is None else factor * scale, shift), x)

    count = batch * size
    if count == 1:
        raise ArgumentError(f"input must have more than one value for each channel in training, got shape {x.shape}")
    output, (variance, origin, offset) = _normalized(values, [0, 2, 3], scale, shift, eps)
    if running_mean is not None and count:
        untracked(lambda: _update("running_mean", running_mean, (origin + offset).reshape(channels), momentum))
        untracked(
            lambda: _update("running_var", running_var, variance.reshape(channels) * (count / (count - 1)), momentum)
        )
    return _like(output, x)

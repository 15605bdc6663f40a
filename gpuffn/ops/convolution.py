"""Convolution. Each of its gradients is another convolution, of the same tensors with their axes in other roles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.convolution import Slide, record_convolution, record_new_convolution
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import recorder, tensor_op
from gpuffn.ops.spatial import Sizes, f32_operand, spatial_operand, spatial_sizes, window_count
from gpuffn.ops.widening import in_dtype, widened
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import CONVOLUTION
from gpuffn.verify.proof import proving

_record_convolution = proving(record_convolution, CONVOLUTION)
_record_new_convolution = proving(record_new_convolution, CONVOLUTION)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """[batch, channels, height, width] as [groups, a group's channels, batch, height, width]."""
    batch, channels, *sizes = x.shape
    image, channel, *strides = x.strides
    share = channels // groups
    return x.restrided((groups, share, batch, *sizes), (share * channel, channel, image, *strides))


def _grouped_features(x: Tensor, groups: int) -> Tensor:
    """A weight or a bias, with its first axis as [groups, a group's features]."""
    share = x.shape[0] // groups
    return x.restrided((groups, share, *x.shape[1:]), (share * x.strides[0], *x.strides))


def _exchanged(x: Tensor) -> Tensor:
    """With the two axes after the groups in each other's place."""
    return x.transpose(0, 2, 1, 3, 4)


def _with_axis(x: Tensor, axis: int) -> Tensor:
    """With a new axis of size 1. The gradient of a reshape needs no copy, and that of an index would."""
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


class _Phase(NamedTuple):
    """Along one axis, the input's values that are a stride apart. The same taps read all of them."""

    values: slice
    taps: slice
    slide: Slide


def _phases(slide: Slide, size: int, kernel: int) -> Iterator[_Phase]:
    stride, dilation, origin = slide
    common = math.gcd(stride, dilation)
    first_taps = {(tap * dilation + origin) % stride: tap for tap in range(min(kernel, stride // common))}
    for first in range(min(size, stride)):
        tap = first_taps.get(first, kernel)
        backwards = Slide(1, -dilation // common, (first - origin - tap * dilation) // stride)
        yield _Phase(slice(first, None, stride), slice(tap, None, stride // common), backwards)


def _input_gradient(grad: Tensor, x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int) -> Tensor:
    """One convolution for each phase of the stride, so that no zero between the results is multiplied."""
    result = recorder().empty(x.shape)
    filters = _exchanged(_grouped_features(weight, groups))
    for rows, columns in itertools.product(*map(_phases, slides, x.shape[2:], weight.shape[2:])):
        _record_convolution(
            recorder(),
            "conv_grad_input",
            _grouped(grad, groups),
            filters[..., rows.taps, columns.taps],
            _grouped(result, groups)[..., rows.values, columns.values],
            [rows.slide, columns.slide],
        )
    return result


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int) -> Tensor:
    """The output's gradient is the filter, and the sum runs over the batch. Stride and dilation change places."""
    result = _record_new_convolution(
        recorder(),
        "conv_grad_weight",
        _exchanged(_grouped(x, groups)),
        _grouped(grad, groups),
        _grouped_features(weight, groups).shape,
        [Slide(dilation, stride, origin) for stride, dilation, origin in slides],
    )
    return result.span(0, *weight.shape)


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, slides: Sequence[Slide], sizes: Sequence[int], groups: int
) -> Tensor:
    output = recorder().empty((x.shape[0], weight.shape[0], *sizes))
    _record_convolution(
        recorder(),
        "conv",
        _grouped(x, groups),
        _grouped_features(weight, groups),
        _grouped(output, groups),
        slides,
        None if bias is None else _grouped_features(bias, groups),
    )

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        return [
            _input_gradient(grads[0], x, weight, slides, groups) if wanted[0] else None,
            _weight_gradient(grads[0], x, weight, slides, groups) if wanted[1] else None,
            grads[0].sum((0, 2, 3)) if wanted[2] else None,
        ]

    track([x, weight, bias], [output], rule, [x, weight])
    return output


def total_padding(
    padding: Sizes | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """Of both ends of each axis together. An odd one out goes at the far end."""
    if not isinstance(padding, str):
        return [2 * each for each in spatial_sizes("padding", padding, len(kernel), 0)]
    if checks.choice("padding", padding, ("same", "valid")) == "valid":
        return [0] * len(kernel)
    if max(stride) > 1:
        raise ArgumentError(f"padding 'same' needs a stride of 1, got {tuple(stride)}")
    return [spacing * (size - 1) for size, spacing in zip(kernel, dilation, strict=True)]


def _require_filters(weight: Tensor, channels: int, groups: int, rank: int) -> None:
    if weight.ndim != rank + 2 or not all(weight.shape[2:]):
        raise ArgumentError(
            f"weight must be [out_channels, in_channels / groups] and then a {rank}-D kernel, got shape {weight.shape}"
        )
    if weight.shape[0] % groups:
        raise ArgumentError(f"groups must divide the weight's {weight.shape[0]} output channels, got {groups}")
    if channels != weight.shape[1] * groups:
        raise ArgumentError(
            f"input must have {weight.shape[1] * groups} channels for a weight of shape {weight.shape} "
            f"and groups={groups}, got {channels}"
        )


def convolution(
    rank: int,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """Over `rank` spatial axes, within a `tensor_op`."""
    x = spatial_operand(input, rank)
    filters = f32_operand("weight", weight)
    groups = checks.integer("groups", groups)
    _require_filters(filters, x.shape[-rank - 1], groups, rank)
    offsets = None if bias is None else f32_operand("bias", bias, filters.shape[:1])

    kernel = filters.shape[2:]
    strides = spatial_sizes("stride", stride, rank)
    dilations = spatial_sizes("dilation", dilation, rank)
    paddings = total_padding(padding, kernel, strides, dilations)
    padded = [size + extra for size, extra in zip(x.shape[-rank:], paddings, strict=True)]
    sizes = list(map(window_count, padded, kernel, strides, dilations))
    slides = list(map(Slide, strides, dilations, [-(extra // 2) for extra in paddings]))
    shape = (*x.shape[: -rank - 1], filters.shape[0], *sizes)

    images = widened(x)
    if x.ndim == rank + 1:
        images = _with_axis(images, 0)
    if rank == 1:  # A signal is an image of one row.
        images = _with_axis(images, 2)
        filters = _with_axis(filters, 2)
        slides = [Slide(1, 1, 0), *slides]
        sizes = [1, *sizes]
    return in_dtype(_convolved(images, filters, offsets, slides, sizes, groups).reshape(shape), x.dtype)


@tensor_op
def conv1d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, channels, length] with a weight of [out_channels, channels / groups, kernel], as PyTorch does.

    The batch axis may be left out. `padding` is a number of zeros, "same" or "valid".
    """
    return convolution(1, input, weight, bias, stride, padding, dilation, groups)


@tensor_op
def conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, channels, height, width] with a weight of [out_channels, channels / groups, height, width].

    It is PyTorch's. The batch axis may be left out. `padding` is a number of zeros, "same" or "valid".
    """
    return convolution(2, input, weight, bias, stride, padding, dilation, groups)

"""The maximum or the mean of each window of an image."""

from typing import NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.resample import Taps
from gpuffn.ops.common import tensor_op
from gpuffn.ops.resampling import resampled
from gpuffn.ops.spatial import Sizes, spatial_operand, spatial_sizes, window_count
from gpuffn.runtime.tensor import Tensor


class Window(NamedTuple):
    """Along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    def rows(self, size: int, ceil_mode: bool) -> Array:
        """[windows, kernel]: what each window reads of an axis of `size`."""
        overhang = self.stride - 1 if ceil_mode else 0
        count = window_count(size + 2 * self.padding, self.kernel, self.stride, self.dilation, overhang)
        starts = np.arange(count) * self.stride - self.padding
        # Rounding up may add a window that starts past the last value, and PyTorch drops that one.
        return np.add.outer(starts[starts < size], np.arange(self.kernel) * self.dilation)


def pooling_windows(kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1) -> list[Window]:
    """The checked arguments, for the height and for the width."""
    kernel = spatial_sizes("kernel_size", kernel_size, 2)
    strides = kernel if stride is None else spatial_sizes("stride", stride, 2)
    paddings = spatial_sizes("padding", padding, 2, 0)
    windows = list(map(Window, kernel, strides, paddings, spatial_sizes("dilation", dilation, 2)))
    if any(2 * window.padding > window.kernel for window in windows):
        raise ArgumentError(f"padding must be at most half of the kernel_size {kernel}, got {padding}")
    return windows


@tensor_op
def max_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of [batch, channels, height, width], as in PyTorch.

    The batch axis may be left out, and `stride` defaults to `kernel_size`. Of equal values, the first has the gradient.
    """
    x = spatial_operand(input, 2)
    taps: list[Taps] = []
    for size, window in zip(x.shape[-2:], pooling_windows(kernel_size, stride, padding, dilation), strict=True):
        rows = window.rows(size, ceil_mode)
        taps.append(Taps(rows, np.ones(rows.shape)))
    return resampled("max", x, taps)


@tensor_op
def avg_pool2d(
    input: Operand,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, channels, height, width], as in PyTorch.

    The batch axis may be left out, and `stride` defaults to `kernel_size`.
    """
    x = spatial_operand(input, 2)
    taps: list[Taps] = []
    for size, window in zip(x.shape[-2:], pooling_windows(kernel_size, stride, padding), strict=True):
        rows = window.rows(size, ceil_mode)
        margin = window.padding if count_include_pad else 0
        divisor = np.sum((rows >= -margin) & (rows < size + margin), axis=1, keepdims=True)
        if divisor_override is not None:  # The two axes' divisors multiply, so only one takes it.
            divisor = 1 if taps else checks.integer("divisor_override", divisor_override)
        taps.append(Taps(rows, np.ones(rows.shape) / divisor))
    return resampled("sum", x, taps)

"""The layers that slide a window: convolution and pooling."""

import math

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward, Initializer
from gpuffn.ops.convolution import convolution, total_padding
from gpuffn.ops.pooling import avg_pool2d, max_pool2d, pooling_windows
from gpuffn.ops.spatial import Sizes, spatial_sizes
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class _Convolution(FeedForward):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.in_channels = checks.integer("in_channels", in_channels)
        self.out_channels = checks.integer("out_channels", out_channels)
        self.kernel_size = spatial_sizes("kernel_size", kernel_size, self._rank)
        self.stride = spatial_sizes("stride", stride, self._rank)
        self.padding = padding
        self.dilation = spatial_sizes("dilation", dilation, self._rank)
        self.groups = checks.integer("groups", groups)
        total_padding(padding, self.kernel_size, self.stride, self.dilation)  # A bad one fails before the first call.
        checks.choice("padding_mode", padding_mode, ["zeros"])
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"groups must divide the {in_channels} and {out_channels} channels, got {groups}")
        super().__init__(device)
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        initial = Initializer(key, self.device)
        self.weight = initial.uniform(shape, fan_in)
        self.bias = initial.uniform(shape[:1], fan_in) if bias else None

    def _forward(self, x: Tensor) -> Tensor:
        return convolution(self._rank, x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


class Conv1d(_Convolution):
    """`gf.conv1d` of [batch, in_channels, length], with its own weight and bias."""

    _rank = 1


class Conv2d(_Convolution):
    """`gf.conv2d` of [batch, in_channels, height, width], with its own weight and bias."""

    _rank = 2


class MaxPool2d(FeedForward):
    """`gf.max_pool2d` as a layer."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
        device: Device | None = None,
    ) -> None:
        pooling_windows(kernel_size, stride, padding, dilation)  # A bad one fails before the first call.
        super().__init__(device)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode

    def _forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


class AvgPool2d(FeedForward):
    """`gf.avg_pool2d` as a layer."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        pooling_windows(kernel_size, stride, padding)  # A bad one fails before the first call.
        super().__init__(device)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def _forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(
            x,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)

"""GroupNorm and the batch norms."""

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward
from gpuffn.nn.module import Parameter
from gpuffn.ops.channel_norms import batch_norm, group_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor


class _ChannelNorm(FeedForward):
    def __init__(self, channels: int, eps: float, affine: bool, device: Device | None) -> None:
        self.eps = checks.real("eps", eps, 0.0)
        super().__init__(device)
        self.weight = Parameter(np.ones(channels), device=self.device) if affine else None
        self.bias = Parameter(np.zeros(channels), device=self.device) if affine else None


class GroupNorm(_ChannelNorm):
    """`gf.group_norm` of [batch, num_channels, ...], with its own weight and bias."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        self.num_groups = checks.integer("num_groups", num_groups)
        self.num_channels = checks.integer("num_channels", num_channels)
        if num_channels % num_groups:
            raise ArgumentError(f"num_groups must divide the {num_channels} channels, got {num_groups}")
        super().__init__(num_channels, eps, affine, device)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, lambda x: group_norm(x, self.num_groups, self.weight, self.bias, self.eps))


class _BatchNorm(_ChannelNorm):
    _ranks: tuple[int, ...]
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        self.num_features = checks.integer("num_features", num_features)
        self.momentum = None if momentum is None else checks.real("momentum", momentum)
        self.track_running_stats = track_running_stats
        super().__init__(num_features, eps, affine, device)
        statistics: dict[str, checks.Array] = {
            "running_mean": np.zeros(num_features),
            "running_var": np.ones(num_features),
            "num_batches_tracked": np.zeros((), np.int32),
        }
        for name, start in statistics.items():
            self.register_buffer(name, tensor(start, device=self.device) if track_running_stats else None)

    def _forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ArgumentError(
                f"input must have {' or '.join(map(str, self._ranks))} axes, and {self.num_features} channels on the "
                f"second, got shape {x.shape}"
            )
        if not self.training and self.running_mean is not None:
            return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if not self.track_running_stats:
            return batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)
        # The count stays on the device, so that a replay moves it on too.
        self.num_batches_tracked = self.num_batches_tracked + 1
        momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        return batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, True, momentum, self.eps)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


class BatchNorm1d(_BatchNorm):
    """`gf.batch_norm` of [batch, num_features] or [batch, num_features, length], with running statistics for `eval()`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`gf.batch_norm` of [batch, num_features, height, width], with running statistics for `eval()`."""

    _ranks = (4,)

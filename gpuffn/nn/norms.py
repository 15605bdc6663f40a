"""RMSNorm and LayerNorm."""

import math
from collections.abc import Callable, Sequence

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward
from gpuffn.nn.module import Parameter
from gpuffn.nn.placeholders import constant
from gpuffn.ops.common import float_operand
from gpuffn.ops.indexing import unpacked
from gpuffn.ops.norms import layer_norm, rms_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor

Norm = Callable[[Tensor], Tensor]
"""What a layer takes as `norm=`. An `RMSNorm` costs no dispatch there, and any other is called first."""


class _Norm(FeedForward):
    """A norm over the last axes, which are those of `normalized_shape`."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float, elementwise_affine: bool, device: Device | None
    ) -> None:
        self.normalized_shape = checks.shape("normalized_shape", normalized_shape)
        if not self.normalized_shape or 0 in self.normalized_shape:
            raise ArgumentError(f"normalized_shape must be sizes of at least 1, got {self.normalized_shape}")
        self.eps = checks.real("eps", eps, 0.0)
        super().__init__(device)
        ones = constant(1.0, *self.normalized_shape)
        self.weight = Parameter(ones, device=self.device) if elementwise_affine else tensor(ones, device=self.device)

    def _rows(self, x: Tensor) -> Tensor:
        """The input, with the axes that are normalized as one."""
        rank = len(self.normalized_shape)
        if rank == 1:
            return x
        checks.same_shape("the last axes of input", x.shape[-rank:], self.normalized_shape)
        return x.reshape(*x.shape[:-rank], math.prod(self.normalized_shape))


def _flat(weight: Tensor) -> Tensor:
    return weight if len(weight.shape) == 1 else unpacked(weight).reshape(-1)


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


class RMSNorm(_Norm):
    """Over the last axes. As in PyTorch, `eps` defaults to f32's machine epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        super().__init__(normalized_shape, 2.0**-23 if eps is None else eps, elementwise_affine, device)

    def __call__(
        self,
        input: Operand,
        *,
        residual: Operand | None = None,
        scale: float = 1.0,
        recorder: CommandRecorder | None = None,
    ) -> Tensor:
        """(norm(input) + residual) · scale, in one dispatch."""

        def forward(x: Tensor) -> Tensor:
            addend = None if residual is None else self._rows(float_operand("residual", residual))
            return _shaped(rms_norm(self._rows(x), _flat(self.weight), self.eps, residual=addend, scale=scale), x.shape)

        return self._apply(input, recorder, forward)


class LayerNorm(_Norm):
    """Over the last axes."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device)
        has_bias = elementwise_affine and bias
        self.bias = Parameter(constant(0.0, *self.normalized_shape), device=self.device) if has_bias else None

    def _forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else _flat(self.bias)
        return _shaped(layer_norm(self._rows(x), _flat(self.weight), bias, self.eps), x.shape)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


def folded(x: Tensor, norm: Norm | None) -> tuple[Tensor, RMSNorm | None]:
    """The input of a product, and the norm to fold into that product. A norm that cannot be folded is applied here."""
    if norm is None or (type(norm) is RMSNorm and len(norm.normalized_shape) == 1):
        return x, norm
    return norm(x), None

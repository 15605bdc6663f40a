"""The uses of RMSNorm and LayerNorm."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.normalize import record_normalize
from gpuffn.kernels.rmsnorm import (
    backward_lanes,
    record_layer_norm_backward,
    record_rmsnorm,
    record_rmsnorm_backward,
)
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked, normal
from gpuffn.verify.use import Use, by_fields, options_on

_EPS = 1e-6


def _centered(x: Array) -> Array:
    return np.asarray(x - x.mean(-1, keepdims=True, dtype=np.float64))


def _gradients(x: Array, weight: Array, grad: Array) -> tuple[Array, Array]:
    """Those of RMSNorm, for its input and its weight."""
    unit = references.normed(x)
    scaled = grad * weight
    rms = np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPS)
    return (scaled - unit * np.mean(scaled * unit, -1, keepdims=True)) / rms, (grad * unit).sum(0)


def rmsnorm(device: Device, rows: int, columns: int, with_residual: bool = False) -> Case:
    x = normal(rows, columns)
    weight = normal(columns)
    residual = x[::-1] if with_residual else None
    expected = references.normed(x) * weight
    if residual is not None:
        expected += residual
    recorder = CommandRecorder(device)
    output = record_rmsnorm(recorder, x, weight, _EPS, residual=residual)
    return checked(recorder, [(output, expected)], nbytes=2 * x.nbytes)


def rmsnorm_backward(device: Device, rows: int, columns: int) -> Case:
    x, grad = normal(2, rows, columns)
    weight = normal(columns)
    recorder = CommandRecorder(device)
    grads = record_rmsnorm_backward(recorder, grad, x, weight, _EPS)
    return checked(recorder, list(zip(grads, _gradients(x, weight, grad), strict=True)), nbytes=3 * x.nbytes)


def _checked_columns(columns: int) -> int:
    """A shorter row has the same shader, but its gradient may be all rounding."""
    return max(columns, 32 + columns % 4)


def _row_geometry(device: Device, columns: int) -> str:
    _, options = row_launch(device, 1, columns)
    return ", ".join([f"{options['constants']['LANES']} lanes", *options_on(ragged=columns % 4)])


@by_fields
class NormUse(Use):
    columns: int
    residual: bool

    def describe(self, device: Device) -> str:
        return ", ".join(["RMSNorm", _row_geometry(device, self.columns), *options_on(residual=self.residual)])

    def check(self, device: Device) -> Case:
        return rmsnorm(device, 9, _checked_columns(self.columns), self.residual)


@by_fields
class LayerNormUse(Use):
    columns: int
    weight: bool
    bias: bool

    def describe(self, device: Device) -> str:
        options = options_on(weight=self.weight, bias=self.bias)
        return ", ".join(["LayerNorm", _row_geometry(device, self.columns), *options])

    def check(self, device: Device) -> Case:
        x = 1 + normal(9, _checked_columns(self.columns))
        weight, bias = normal(2, x.shape[1])
        expected = references.normed(_centered(x))
        if self.weight:
            expected *= weight
        if self.bias:
            expected += bias

        recorder = CommandRecorder(device)
        means = recorder.empty(len(x))
        output = record_normalize(
            recorder,
            "layer_norm",
            tensor(x, device=device),
            recorder.empty(x.shape),
            weight=tensor(weight, device=device) if self.weight else None,
            bias=tensor(bias, device=device) if self.bias else None,
            eps=_EPS,
            means=means,
        )
        return checked(recorder, [(output, expected), (means, x.mean(-1))])


@by_fields
class NormGradientUse(Use):
    columns: int
    centered: bool = False
    """The norm is a LayerNorm."""

    def describe(self, device: Device) -> str:
        name = "LayerNorm" if self.centered else "RMSNorm"
        lanes = backward_lanes(device, self.columns)
        return ", ".join([f"{name} backward, {lanes} lanes", *options_on(ragged=self.columns % 4)])

    def check(self, device: Device) -> Case:
        columns = _checked_columns(self.columns)
        if not self.centered:
            return rmsnorm_backward(device, 19, columns)
        x, grad = 1 + normal(2, 19, columns)
        weight = normal(columns)
        grad_centered, grad_weight = _gradients(_centered(x), weight, grad)
        expected = _centered(grad_centered), grad_weight, grad.sum(0)

        recorder = CommandRecorder(device)
        grads = record_layer_norm_backward(
            recorder,
            grad_output=tensor(grad, device=device),
            input=tensor(x, device=device),
            weight=tensor(weight, device=device),
            means=tensor(x.mean(-1), device=device),
            eps=_EPS,
        )
        return checked(recorder, list(zip(grads, expected, strict=True)))

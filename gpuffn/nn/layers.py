"""Linear, RMSNorm and the gated FFN."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.ffn import ACTIVATIONS, record_fused_ffn, record_fused_ffn_backward
from gpuffn.kernels.linear import record_linear, record_linear_backward
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rmsnorm import record_rmsnorm, record_rmsnorm_backward
from gpuffn.nn.module import Module
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor, tensor


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        shape = checks.integer("out_features", out_features), checks.integer("in_features", in_features)
        super().__init__(key, device)
        self._add_uniform("weight", shape, in_features)
        if bias:
            self._add_uniform("bias", shape[:1], in_features)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        with recording(recorder, self.device, "linear") as active:
            input = as_tensor("input", input, self.device, "f32", "f16")
            output = record_linear(active, input, self.weight, getattr(self, "bias", None))
        self._saved = input
        return output

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        input = self._last_call()
        with recording(recorder, self.device, "linear_backward") as active:
            grad_input, *grads = record_linear_backward(active, grad_output, input, self.weight)
        self.grads = dict(zip(self._parameters, grads, strict=False))
        return grad_input


class RMSNorm(Module):
    """Over the last axis. As in PyTorch, `eps` defaults to f32's machine epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        shape = checks.shape("normalized_shape", normalized_shape)
        if len(shape) != 1 or not shape[0]:
            raise ArgumentError(f"normalized_shape must be one size of at least 1, got {shape}")
        self.eps = 2.0**-23 if eps is None else checks.real("eps", eps, 0.0)
        super().__init__(None, device)
        self._weight = tensor(np.ones(shape), device=self.device)
        if elementwise_affine:
            self._parameters["weight"] = self._weight

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        with recording(recorder, self.device, "rmsnorm") as active:
            input = as_tensor("input", input, self.device, "f32", "f16")
            output = record_rmsnorm(active, input, self._weight, self.eps)
        self._saved = input
        return output

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        input = self._last_call()
        with recording(recorder, self.device, "rmsnorm_backward") as active:
            grad_input, grad_weight = record_rmsnorm_backward(active, grad_output, input, self._weight, self.eps)
        self.grads = dict.fromkeys(self._parameters, grad_weight)
        return grad_input


class FFN(Module):
    """down_proj(act(gate_proj(x)) · up_proj(x)), with no biases, through the fused kernel."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        *,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        shape = checks.integer("intermediate_size", intermediate_size), checks.integer("hidden_size", hidden_size)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        super().__init__(key, device)
        self._add_uniform("gate_proj.weight", shape, hidden_size)
        self._add_uniform("up_proj.weight", shape, hidden_size)
        self._add_uniform("down_proj.weight", shape[::-1], intermediate_size)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        gate, up, down = self._parameters.values()
        with recording(recorder, self.device, "ffn") as active:
            input = as_tensor("input", input, self.device, "f32", "f16")
            hidden = record_fused_ffn(active, input, gate, up, activation=self.activation)
            output = record_linear(active, hidden, down)
        self._saved = input, hidden
        return output

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        (input, hidden), (gate, up, down) = self._last_call(), self.parameters()
        with recording(recorder, self.device, "ffn_backward") as active:
            grad_hidden, grad_down, _ = record_linear_backward(active, grad_output, hidden, down)
            grad_input, *grads = record_fused_ffn_backward(
                active, grad_hidden, input, gate, up, activation=self.activation
            )
        self.grads = dict(zip(self._parameters, [*grads, grad_down], strict=True))
        return grad_input

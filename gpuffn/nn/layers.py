"""Linear, the norms, the gated FFN, Embedding, Dropout and Sequential."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks, random
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.ffn import ACTIVATIONS
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward, Initializer, Layer
from gpuffn.nn.module import Module, Parameter
from gpuffn.ops.dropout import dropout
from gpuffn.ops.indexing import embedding
from gpuffn.ops.linear import fused_ffn, linear
from gpuffn.ops.norms import layer_norm, rms_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor


class Linear(FeedForward):
    """x · weightᵀ + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        key: ArrayLike | Initializer | None = None,
        device: Device | None = None,
    ) -> None:
        shape = checks.integer("out_features", out_features), checks.integer("in_features", in_features)
        super().__init__(device)
        initial = key if isinstance(key, Initializer) else Initializer(key, self.device)
        self.weight = initial.uniform(shape, in_features)
        self.bias = initial.uniform(shape[:1], in_features) if bias else None

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, lambda x: linear(x, self.weight, self.bias))


def _last_axis(normalized_shape: int | Sequence[int]) -> int:
    shape = checks.shape("normalized_shape", normalized_shape)
    if len(shape) != 1 or not shape[0]:
        raise ArgumentError(f"normalized_shape must be one size of at least 1, got {shape}")
    return shape[0]


class RMSNorm(FeedForward):
    """Over the last axis. As in PyTorch, `eps` defaults to f32's machine epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        ones = np.ones(_last_axis(normalized_shape))
        self.eps = 2.0**-23 if eps is None else checks.real("eps", eps, 0.0)
        super().__init__(device)
        self.weight = Parameter(ones, device=self.device) if elementwise_affine else tensor(ones, device=self.device)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, lambda x: rms_norm(x, self.weight, self.eps))


class LayerNorm(FeedForward):
    """Over the last axis."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        device: Device | None = None,
    ) -> None:
        ones = np.ones(_last_axis(normalized_shape))
        self.eps = checks.real("eps", eps, 0.0)
        super().__init__(device)
        self.weight = Parameter(ones, device=self.device) if elementwise_affine else tensor(ones, device=self.device)
        self.bias = Parameter(0 * ones, device=self.device) if elementwise_affine and bias else None

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, lambda x: layer_norm(x, self.weight, self.bias, self.eps))


class FFN(FeedForward):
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
        sizes = checks.integer("hidden_size", hidden_size), checks.integer("intermediate_size", intermediate_size)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        super().__init__(device)
        initial = Initializer(key, self.device)
        self.gate_proj, self.up_proj, self.down_proj = (
            Linear(inputs, outputs, False, key=initial, device=self.device)
            for inputs, outputs in (sizes, sizes, sizes[::-1])
        )

    def _forward(self, x: Tensor) -> Tensor:
        return linear(
            fused_ffn(x, self.gate_proj.weight, self.up_proj.weight, activation=self.activation), self.down_proj.weight
        )

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


class Embedding(Layer):
    """A row of `weight` for each id."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, key: ArrayLike | None = None, device: Device | None = None
    ) -> None:
        shape = checks.integer("num_embeddings", num_embeddings), checks.integer("embedding_dim", embedding_dim)
        super().__init__(device)
        self.weight = Initializer(key, self.device).normal(shape)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return recording(
            recorder, self.device, "embedding", lambda _: self._taped([], lambda: [embedding(input, self.weight)])[0]
        )

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> None:
        """The weight's gradient for the last call goes into `grads`. Ids have none."""
        self._backward({"grad_output": grad_output}, recorder)


class Dropout(FeedForward):
    """Zeroes each element with probability `p`, and scales up the rest. After `eval()` it changes nothing.

    Each call, and each replay of one, draws a new mask from the layer's own key. A call that is given a `key` uses that.
    """

    def __init__(self, p: float = 0.5, *, key: ArrayLike | None = None, device: Device | None = None) -> None:
        self.p = checks.real("p", p, 0.0, 1.0)
        super().__init__(device)
        self._key = tensor(random.key(secrets.randbits(64)) if key is None else key, "u32", device=self.device)

    def __call__(
        self, input: Operand, *, key: Operand | None = None, recorder: CommandRecorder | None = None
    ) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            return (
                dropout(x, self.p, self._key if key is None else key, advances=key is None)
                if self.training and self.p
                else x
            )

        return self._apply(input, recorder, forward)


class Sequential(Module):
    """Calls its modules in order. They are named "0", "1" and so on."""

    def __init__(self, *modules: Module) -> None:
        for index, module in enumerate(modules):
            if not callable(module):
                raise ArgumentTypeError(f"Sequential takes modules or functions, got {module!r:.60}")
            setattr(self, str(index), module)
        self._count = len(modules)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, str(index)) for index in range(self._count))

    def __getitem__(self, index: int) -> Module:
        return list(self)[index]

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        def forward(_: CommandRecorder) -> Tensor:
            x: Any = input
            for module in self:
                x = cast(Callable[[Any], Any], module)(x)
            return cast(Tensor, x)

        devices = (module.device for _, module in self.named_modules() if isinstance(module, Layer))
        return recording(recorder, next(devices, None) or device_of([input, self.parameters()]), "sequential", forward)

"""Linear, the norms, the gated FFN, Embedding, Dropout and Sequential."""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks, random
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.kernels.ffn import ACTIVATIONS
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward, Initializer, Layer
from gpuffn.nn.module import DropoutKey, Module, Parameter
from gpuffn.ops.common import operand
from gpuffn.ops.dropout import dropout
from gpuffn.ops.elementwise import where
from gpuffn.ops.indexing import embedding, unpacked
from gpuffn.ops.linear import fused_ffn, linear
from gpuffn.ops.norms import layer_norm, rms_norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping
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
        ones = np.ones(self.normalized_shape)
        self.weight = Parameter(ones, device=self.device) if elementwise_affine else tensor(ones, device=self.device)

    def _normed(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Over the last axis."""
        raise NotImplementedError

    def _forward(self, x: Tensor) -> Tensor:
        bias = vars(self).get("bias")
        rank = len(self.normalized_shape)
        if rank == 1:
            return self._normed(x, self.weight, bias)
        checks.same_shape("the last axes of input", x.shape[-rank:], self.normalized_shape)
        rows = x.reshape(*x.shape[:-rank], math.prod(self.normalized_shape))
        weight = unpacked(self.weight).reshape(-1)
        return self._normed(rows, weight, None if bias is None else unpacked(bias).reshape(-1)).reshape(x.shape)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return self._apply(input, recorder, self._forward)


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

    def _normed(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return rms_norm(x, weight, self.eps)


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
        self.bias = Parameter(np.zeros(self.normalized_shape), device=self.device) if has_bias else None

    def _normed(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return layer_norm(x, weight, bias, self.eps)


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
    """A row of `weight` for each id. The row `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        rows = checks.integer("num_embeddings", num_embeddings)
        columns = checks.integer("embedding_dim", embedding_dim)
        if max_norm is not None or scale_grad_by_freq:
            raise UnsupportedError("Embedding has neither max_norm nor scale_grad_by_freq")
        self.padding_idx = (
            None if padding_idx is None else checks.integer("padding_idx", padding_idx, -rows, rows - 1) % rows
        )
        super().__init__(device)
        self.weight = Initializer(key, self.device).normal((rows, columns))
        if self.padding_idx is not None:
            self.weight.span(self.padding_idx * columns, columns).write(np.zeros(columns))

    def _forward(self, ids: Operand) -> Tensor:
        rows = embedding(ids, self.weight)
        if self.padding_idx is None or not is_taping():
            return rows
        return where((operand("ids", ids) == self.padding_idx)[..., None], rows.detach(), rows)

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        return recording(
            recorder, self.device, "embedding", lambda _: self._taped([], lambda: [self._forward(input)])[0]
        )

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> None:
        """The weight's gradient for the last call goes into `grads`. Ids have none."""
        self._backward({"grad_output": grad_output}, recorder)


class Dropout(FeedForward):
    """Zeroes each element with probability `p`, and scales up the rest. After `eval()` it changes nothing.

    Each call, and each replay of one, draws a new mask from the layer's own key. A call that is given a `key` uses that.
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, key: ArrayLike | None = None, device: Device | None = None
    ) -> None:
        """`inplace` is PyTorch's way to save memory, and changes nothing here."""
        self.p = checks.real("p", p, 0.0, 1.0)
        super().__init__(device)
        self.dropout_key = DropoutKey(random.key(secrets.randbits(64)) if key is None else key, self.device)

    def __call__(
        self, input: Operand, *, key: Operand | None = None, recorder: CommandRecorder | None = None
    ) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            if not (self.training and self.p):
                return x
            return dropout(x, self.p, self.dropout_key.used() if key is None else key, advances=key is None)

        return self._apply(input, recorder, forward)


class Sequential(Module):
    """Calls its modules in order. They are named "0", "1" and so on, or by the keys of one dict of them."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        self._names: list[str] = []
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._add(checks.text("a module's name", name), module)
        else:
            for each in modules:
                self.append(each)

    def _add(self, name: str, module: object) -> None:
        if not callable(module):
            raise ArgumentTypeError(f"Sequential takes modules or functions, got {module!r:.60}")
        if not name or "." in name or hasattr(self, name):
            raise ArgumentError(f"a module's name must be a new one with no dot, got {name!r}")
        setattr(self, name, module)
        self._names.append(name)

    def append(self, module: object) -> Self:
        """Add a module at the end."""
        self._add(str(len(self)), module)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return list(self)[index]

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        def forward(_: CommandRecorder) -> Tensor:
            x: Any = input
            for module in self:
                x = cast(Callable[[Any], Any], module)(x)
            return cast(Tensor, x)

        devices = (module.device for _, module in self.named_modules() if isinstance(module, Layer))
        return recording(recorder, next(devices, None) or device_of([input, self.parameters()]), "sequential", forward)

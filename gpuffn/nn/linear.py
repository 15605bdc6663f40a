"""The linear layer, and the gated FFN."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.ffn import ACTIVATIONS
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward, Initializer
from gpuffn.nn.norms import Norm, folded
from gpuffn.nn.placeholders import Kind, Scope, Source, stored_as
from gpuffn.ops.linear import fused_ffn, linear
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class Linear(FeedForward):
    """x · weightᵀ + bias.

    `label` names it in a profile. An `exact` layer is never quantized, and `gf.load` never rounds its input.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        label: str = "linear",
        exact: bool = False,
        key: ArrayLike | Initializer | None = None,
        device: Device | None = None,
    ) -> None:
        self.out_features = checks.integer("out_features", out_features)
        self.in_features = checks.integer("in_features", in_features)
        self.label = checks.text("label", label)
        self.exact = exact
        self.keeps_floats = exact
        super().__init__(device)
        initial = key if isinstance(key, Initializer) else Initializer(key, self.device)
        weight = initial.uniform((self.out_features, self.in_features), in_features)
        self.weight = stored_as(weight, kind=Kind.MATRIX, exact=exact)
        self.bias = initial.uniform((self.out_features,), in_features) if bias else None

    def __call__(
        self,
        input: Operand,
        *,
        norm: Norm | None = None,
        bias: Operand | None = None,
        activation: str | None = None,
        multiplier: Operand | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: Operand | None = None,
        output_buffer: Tensor | None = None,
        recorder: CommandRecorder | None = None,
    ) -> Tensor:
        """The options are those of `gf.linear`, which fuses them into the product. `bias` replaces the layer's own."""

        def forward(x: Tensor) -> Tensor:
            x, rms_norm = folded(x, norm)
            return linear(
                x,
                self.weight,
                self.bias if bias is None else bias,
                norm=rms_norm,
                activation=activation,
                multiplier=multiplier,
                scale=scale,
                softcap=softcap,
                residual=residual,
                precision=self.precision,
                output_buffer=output_buffer,
                label=self.label,
            )

        return self._apply(input, recorder, forward)


class Rows(NamedTuple):
    """`count` rows, from row `first`, of a checkpoint's projection that has `total` rows."""

    name: str
    total: int
    first: int
    count: int  # type: ignore[assignment]


class JoinedLinear(Linear):
    """Several projections of one input as one product, with their outputs side by side.

    `projections` has the name and the width of each, or a list of `Rows`. A checkpoint has them beside this layer: the
    layer "attention.qkv_proj" is filled from "attention.q_proj.weight" and so on. The options are those of `Linear`.
    """

    def __init__(
        self, in_features: int, projections: Mapping[str, int] | Sequence[Rows], bias: bool = True, **options: Any
    ) -> None:
        if isinstance(projections, Mapping):
            projections = [Rows(name, width, 0, width) for name, width in projections.items()]
        self.projections = list(projections)
        super().__init__(in_features, sum(each.count for each in self.projections), bias, **options)
        weights = []
        biases = []
        for name, total, first, count in self.projections:
            rows = None if count == total else range(first, first + count)
            weights.append(Source(f"{name}.weight", (total, in_features), rows))
            biases.append(Source(f"{name}.bias", (total,), rows, default=0.0))
        stored_as(self.weight, sources=weights, scope=Scope.PARENT)
        stored_as(self.bias, sources=biases, scope=Scope.PARENT)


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
        hidden = checks.integer("hidden_size", hidden_size)
        width = checks.integer("intermediate_size", intermediate_size)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        super().__init__(device)
        initial = Initializer(key, self.device)
        self.gate_proj = Linear(hidden, width, False, label="gate", key=initial, device=self.device)
        self.up_proj = Linear(hidden, width, False, label="up", key=initial, device=self.device)
        self.down_proj = Linear(width, hidden, False, label="ffn_down", key=initial, device=self.device)

    def _gated(self, x: Tensor, norm: Norm | None, bias: Operand | None) -> Tensor:
        gate = self.gate_proj
        up = self.up_proj
        if _is_plain(gate) and _is_plain(up):
            x, rms_norm = folded(x, norm)
            return fused_ffn(
                x,
                gate.weight,
                up.weight,
                bias=bias,
                norm=rms_norm,
                activation=self.activation,
                precision=self.precision,
            )
        # Another layer, such as a LoRA, stands in for a projection, so each takes a product of its own.
        if bias is not None:
            raise ArgumentError("bias needs a gate_proj and an up_proj that are plain linear layers")
        normed = norm(x) if norm else x
        return up(normed, multiplier=gate(normed, activation=self.activation))

    def __call__(
        self,
        input: Operand,
        *,
        norm: Norm | None = None,
        bias: Operand | None = None,
        scale: float = 1.0,
        residual: Operand | None = None,
        recorder: CommandRecorder | None = None,
    ) -> Tensor:
        """ffn(norm(input)) · scale + residual, in two dispatches. `bias` is that of `gf.fused_ffn`."""

        def forward(x: Tensor) -> Tensor:
            return self.down_proj(self._gated(x, norm, bias), scale=scale, residual=residual)

        return self._apply(input, recorder, forward)


def _is_plain(layer: Linear) -> bool:
    is_linear = isinstance(layer, Linear) and type(layer).__call__ is Linear.__call__
    return is_linear and layer.bias is None and not isinstance(layer.weight, tuple)

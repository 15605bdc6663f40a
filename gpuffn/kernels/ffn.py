"""The fused FFN is the matrix product with a gated epilogue. These are its options, and the form of its result."""

from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.matmul import Epilogue, require_columns
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Matrix, WeightBuffer

ACTIVATIONS = ("silu", "gelu")


class Sizes(NamedTuple):
    """What the caller expects of the operands' shapes. None stands for any size."""

    batch_size: int | None = None
    hidden_size: int | None = None
    intermediate_size: int | None = None


def gating(activation: str, alpha: float, swiglu_limit: float | None, bias: Tensor | None = None) -> Epilogue:
    """The fused FFN's options, checked."""
    checks.choice("activation", activation, ACTIVATIONS)
    if swiglu_limit is not None:
        swiglu_limit = checks.positive("swiglu_limit", swiglu_limit)
        if activation != "silu":
            raise ArgumentError(f"swiglu_limit needs the activation 'silu', got {activation!r}")
    return Epilogue(bias, activation, gated=True, alpha=checks.real("alpha", alpha), limit=swiglu_limit)


def output_shape(input: Tensor, gate: Matrix | Tensor, up: Matrix | Tensor, sizes: Sizes) -> tuple[int, ...]:
    """Raises unless the operands fit one another and `sizes`."""
    require_columns("w_gate", gate, input)
    checks.same_shape("w_up", up.shape, gate.shape)
    intermediate, hidden = gate.shape
    actual = Sizes(input.size // hidden, hidden, intermediate)
    for name, size, given in zip(Sizes._fields, actual, sizes, strict=True):
        if given is not None and checks.integer(name, given, 0) != size:
            raise ArgumentError(f"{name} must be {size}, as the operands' shapes have it, got {given}")
    return *input.shape[:-1], intermediate


def output_dtype(input: Tensor, gate: Matrix | Tensor, up: Matrix | Tensor) -> str:
    """It is f16 where the input is, and both weights are packed so."""
    are_packed = isinstance(gate, WeightBuffer) and isinstance(up, WeightBuffer)
    return "f16" if are_packed and input.dtype == gate.dtype == up.dtype == "f16" else "f32"

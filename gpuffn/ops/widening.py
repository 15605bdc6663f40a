"""Operands in the dtypes that the kernels for networks read."""

from gpuffn.ops.common import float_operand
from gpuffn.runtime.tensor import Tensor


def in_dtype(x: Tensor, dtype: str) -> Tensor:
    """Unlike `astype`, it copies only where the dtype changes."""
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Tensor) -> Tensor:
    return in_dtype(x, "f32")


def f32_or_f16(name: str, value: object) -> Tensor:
    """`float_operand`, for a kernel that lacks bf16."""
    x = float_operand(name, value)
    return widened(x) if x.dtype == "bf16" else x

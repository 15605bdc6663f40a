"""Operands in the dtypes that the kernels for networks read."""

from gpuffn.ops.common import float_operand
from gpuffn.runtime.tensor import Tensor


def widened(x: Tensor) -> Tensor:
    """The tensor itself if it is f32, and otherwise a copy that is."""
    return x if x.dtype == "f32" else x.astype("f32")


def f32_or_f16(name: str, value: object) -> Tensor:
    """`float_operand`, for a kernel that lacks bf16."""
    x = float_operand(name, value)
    return widened(x) if x.dtype == "bf16" else x

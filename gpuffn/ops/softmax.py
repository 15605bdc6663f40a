"""Softmax and its logarithm."""

from typing import Any

from gpuffn.kernels.normalize import record_normalize, suits_a_workgroup_a_row
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.reduce import record_dot, record_exponentials, record_reduce
from gpuffn.ops.common import checked_axis, float_operand, recorder, tensor_op
from gpuffn.ops.elementwise import compute
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.families import REDUCTIONS, SOFTMAX
from gpuffn.verify.proof import proving

_record_normalize = proving(record_normalize, SOFTMAX)
_record_exponentials = proving(record_exponentials, REDUCTIONS)
_record_dot = proving(record_dot, REDUCTIONS)
_record_reduce = proving(record_reduce, REDUCTIONS)


def _softmax_in_two_steps(kind: str, x: Tensor, axis: int) -> Tensor:
    """For an axis that is not the last, or whose rows must each be shared among workgroups."""
    largest, total = _record_exponentials(recorder(), x, [axis])
    expression = "exponential(a - b) / c" if kind == "softmax" else "(a - b) - logarithm(c)"
    return compute(kind, f"select(nan(), {expression}, c > 0.0 && is_finite(c))", [x, largest, total], x.dtype)


def _softmax(kind: str, x: Tensor, axis: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    if not x.size:
        return x.astype(x.dtype)
    values = recorder().contiguous(x)
    if axis < x.ndim - 1 or not suits_a_workgroup_a_row(x):
        output = _softmax_in_two_steps(kind, values, axis)
    else:
        output = _record_normalize(recorder(), kind, values, recorder().empty(x.shape, x.dtype))

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        grad = recorder().contiguous(grads[0])
        if kind == "softmax":
            total = _record_dot(recorder(), grad, output, [axis])[0]
        else:
            total = _record_reduce(recorder(), "sum", grad, [axis])
        expression = "b * (a - c)" if kind == "softmax" else "a - exponential(b) * c"
        return [compute(f"{kind}_backward", expression, [grad, output, total])]

    track([x], [output], rule, [output])
    return output


@tensor_op
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return _softmax("softmax", float_operand("x", x), axis)


@tensor_op
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax("log_softmax", float_operand("x", x), axis)

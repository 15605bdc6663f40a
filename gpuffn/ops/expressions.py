"""From a row of WGSL expressions to an op, with its dtype, its broadcasting and its gradient."""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import broadcast, broadcast_shape, operand, recorder, summed_to, tensor_op
from gpuffn.runtime.elementwise import Number, record_elementwise
from gpuffn.runtime.tape import is_taping, track
from gpuffn.runtime.tensor import FLOATS, Tensor, host_dtype
from gpuffn.verify.families import ELEMENTWISE
from gpuffn.verify.proof import prove

Value = Tensor | Number
_NAMES = "abc"


class Row(NamedTuple):
    """An op as WGSL in its operands, `a` and `b`."""

    name: str
    floats: str | Mapping[str, str] | None
    """In f32, and perhaps one for each float dtype. With None, floats are refused."""
    slopes: Sequence[str] = ()
    """One for each operand, in f32."""
    integers: str | None = None
    """Each operand is in its own type, i32 or u32. With None, integers are taken as floats."""
    keeps_bool: bool = False
    """Whether bools give a bool. Otherwise they count as 0 and 1."""
    is_test: bool = False
    """Whether every dtype gives a bool."""


ROWS: list[Row] = []
"""Every op's row, so that tests can give each expression to each compiler."""


def as_value(name: str, value: object) -> Value:
    """A number stays one. As in NumPy, it takes the dtype of the tensor beside it."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, float | np.floating):
        return _rounded(float(value), "f32")
    if isinstance(value, int | np.integer):
        if abs(int(value)) > sys.float_info.max:
            raise ArgumentError(f"{name} must fit a float, got an integer of {int(value).bit_length()} bits")
        return int(value) if -(2**31) <= value < 2**32 else _rounded(float(value), "f32")
    return operand(name, value)


def _rounded(number: Number, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(host_dtype(dtype).type(float(number)))


def result_dtype(values: Iterable[Value], is_float: bool = False) -> str:
    """NumPy's, with f32 and i32 for its 64-bit results. A bool is a signed 0 or 1, so `2 * mask - 1` does not wrap."""
    values = list(values)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.dtype != "bool"}
    if dtypes in ({"f16"}, {"bf16"}):
        return dtypes.pop()
    if is_float or dtypes & set(FLOATS) or any(isinstance(value, float) for value in values):
        return "f32"
    return "u32" if dtypes == {"u32"} and all(isinstance(value, Tensor) or value >= 0 for value in values) else "i32"


def common_dtype(values: Sequence[Value]) -> str:
    """The dtype that holds the values of them all, with no arithmetic."""
    are_bools = all(each.dtype == "bool" if isinstance(each, Tensor) else isinstance(each, bool) for each in values)
    return "bool" if are_bools else result_dtype(values)


def compute(
    label: str, expression: str, values: Sequence[Value], dtype: str = "f32", compute_type: str | None = "f32"
) -> Tensor:
    """The kernel alone, with broadcasting and with no gradient."""
    active = recorder()
    prove(active.device, [ELEMENTWISE])  # It has one schedule, so there is no choice to make.
    shape = broadcast_shape(*[value.shape if isinstance(value, Tensor) else () for value in values])
    views = [broadcast(value, shape) if isinstance(value, Tensor) else value for value in values]
    return record_elementwise(active, label, expression, views, active.empty(shape, dtype), compute_type)


def _apply(row: Row, values: Sequence[Value]) -> Tensor:
    dtype = common_dtype(values) if row.keeps_bool else result_dtype(values, is_float=row.integers is None)
    output_dtype = "bool" if row.is_test else dtype
    if row.integers is not None and dtype not in FLOATS:
        return compute(row.name, row.integers, values, output_dtype, None)
    if row.floats is None:
        given = " and ".join(each.dtype if isinstance(each, Tensor) else repr(each) for each in values)
        raise ArgumentTypeError(f"{row.name} needs bools or integers of 32 bits, got {given}")
    if dtype != "f32" and (row.is_test or not isinstance(row.floats, str)):
        # An f16 that was made from 0.1 must equal 0.1.
        values = [each if isinstance(each, Tensor) else _rounded(each, dtype) for each in values]
    expression = row.floats if isinstance(row.floats, str) else row.floats[dtype]
    output = compute(row.name, expression, values, output_dtype)
    if is_taping() and not row.is_test:
        track(values, [output], functools.partial(_gradients, row, values), _read_by_slopes(row, values))
    return output


def _read_by_slopes(row: Row, values: Sequence[Value]) -> list[Value]:
    """Only these must keep their values until the backward pass, so `x` may change after `x * 2`."""
    slopes = [
        slope for slope, each in zip(row.slopes, values, strict=True) if isinstance(each, Tensor) and each.is_float
    ]
    words = re.findall(r"\w+", " ".join(slopes))
    return [each for name, each in zip(_NAMES, values, strict=False) if name in words]


def _gradients(row: Row, values: Sequence[Value], grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
    def gradient(slope: str, shape: tuple[int, ...]) -> Tensor | None:
        if slope == "0.0":
            return None
        if slope == "1.0":
            return summed_to(grads[0], shape)
        if slope == "-1.0":
            return -summed_to(grads[0], shape)
        product = f"{_NAMES[len(values)]} * ({slope})"
        return summed_to(compute(f"{row.name}_backward", product, [*values, grads[0]]), shape)

    return [
        gradient(slope, value.shape) if wants and isinstance(value, Tensor) else None
        for value, slope, wants in zip(values, row.slopes, wanted, strict=True)
    ]


def _register(row: Row, function: Callable[..., Tensor], summary: str) -> Callable[..., Tensor]:
    ROWS.append(row)
    function.__name__ = row.name
    function.__qualname__ = row.name
    function.__doc__ = summary
    return tensor_op(function, is_one_formula=True)


def unary(
    name: str, summary: str, floats: str | None, *slopes: str, integers: str | None = None, **flags: bool
) -> Callable[[Operand], Tensor]:
    """The op of one operand for a `Row`."""
    row = Row(name, floats, slopes, integers, **flags)

    def function(x: Operand) -> Tensor:
        return _apply(row, [as_value("x", x)])

    return _register(row, function, f"{summary}, for each element.")


def binary(
    name: str,
    summary: str,
    floats: str | Mapping[str, str] | None,
    *slopes: str,
    integers: str | None = None,
    **flags: bool,
) -> Callable[[Operand, Operand], Tensor]:
    """The op of two operands for a `Row`."""
    row = Row(name, floats, slopes, integers, **flags)

    def function(x1: Operand, x2: Operand) -> Tensor:
        return _apply(row, [as_value("x1", x1), as_value("x2", x2)])

    return _register(row, function, f"{summary}, for each pair of elements, with broadcasting.")

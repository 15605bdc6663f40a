"""Elementwise ops. Each is a line of WGSL in `a`, `b` and `c`, with a line for each of its slopes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import broadcast, broadcast_shape, operand, recorder, summed_to, tensor_op
from gpuffn.runtime.elementwise import WGSL_TYPES, Number, record_elementwise
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import DTYPES, FLOATS, Tensor

Value = Tensor | Number


def _value(name: str, value: object) -> Value:
    """A number stays one. As in NumPy, it takes the dtype of the tensor beside it."""
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if isinstance(value, int | np.integer | np.bool_):
        return int(value) if -(2**31) <= value < 2**32 else _value(name, float(value))
    return operand(name, value)


def result_dtype(values: Iterable[Value], is_float: bool = False) -> str:
    """NumPy's, with f32 and i32 for its 64-bit results. A bool counts as a signed 0 or 1, so `2 * mask - 1` does not wrap."""
    values = list(values)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.dtype != "bool"}
    if dtypes in ({"f16"}, {"bf16"}):
        return dtypes.pop()
    if is_float or dtypes & set(FLOATS) or any(isinstance(value, float) for value in values):
        return "f32"
    return "u32" if dtypes == {"u32"} and all(isinstance(value, Tensor) or value >= 0 for value in values) else "i32"


def common_dtype(tensors: Sequence[Tensor]) -> str:
    """The dtype that holds the values of them all, with no arithmetic."""
    return "bool" if all(each.dtype == "bool" for each in tensors) else result_dtype(tensors)


def compute(
    label: str, expression: str, values: Sequence[Value], dtype: str = "f32", compute_type: str | None = "f32"
) -> Tensor:
    """The kernel alone, with broadcasting and with no gradient."""
    shape = broadcast_shape(*(value.shape if isinstance(value, Tensor) else () for value in values))
    views = [broadcast(value, shape) if isinstance(value, Tensor) else value for value in values]
    return record_elementwise(recorder(), label, expression, views, recorder().empty(shape, dtype), compute_type)


def _differentiable(label: str, expression: str, slopes: Sequence[str], values: Sequence[Value], dtype: str) -> Tensor:
    output = compute(label, expression, values, dtype, WGSL_TYPES[dtype])
    reads_values = any(slope not in ("1.0", "-1.0") for slope in slopes)

    def gradient(grad: Tensor, slope: str, shape: tuple[int, ...]) -> Tensor:
        if slope in ("1.0", "-1.0"):
            return summed_to(grad, shape) if slope == "1.0" else -summed_to(grad, shape)
        return summed_to(compute(f"{label}_backward", f"{'abc'[len(values)]} * ({slope})", [*values, grad]), shape)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        return [
            gradient(grads[0], slope, value.shape) if wants and isinstance(value, Tensor) else None
            for value, slope, wants in zip(values, slopes, wanted, strict=True)
        ]

    track(values, [output], rule, values if reads_values else ())
    return output


def _named(function: Any, name: str, summary: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return tensor_op(function)


def _unary(
    name: str, summary: str, expression: str, slope: str, of_integers: str | None = None
) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        values = [_value("x", x)]
        dtype = result_dtype(values, of_integers is None)
        return _differentiable(name, expression if dtype in FLOATS else of_integers or "", [slope], values, dtype)

    return _named(function, name, f"{summary}, for each element.")  # type: ignore[no-any-return]


def _binary(
    name: str, summary: str, expression: str, slopes: tuple[str, str], of_integers: str | None
) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand) -> Tensor:
        values = [_value("x1", x1), _value("x2", x2)]
        dtype = result_dtype(values, of_integers is None)
        return _differentiable(name, expression if dtype in FLOATS else of_integers or "", slopes, values, dtype)

    return _named(function, name, f"{summary}, for each pair of elements, with broadcasting.")  # type: ignore[no-any-return]


def _comparison(name: str, operator: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand) -> Tensor:
        values = [_value("x1", x1), _value("x2", x2)]
        if (dtype := result_dtype(values)) in FLOATS:
            if dtype != "f32":
                with np.errstate(over="ignore"):
                    values = [value if isinstance(value, Tensor) else float(DTYPES[dtype].type(value)) for value in values]
            expression = f"select({str(operator == '!=').lower()}, a {operator} b, are_ordered(a, b))"
            mask = compute(name, expression, values, "bool")
        else:
            signed = [value.dtype == "i32" if isinstance(value, Tensor) else value < 2**31 for value in values]
            mixed = "mixed_order(a, b)" if signed[0] else "-mixed_order(b, a)"
            mask = compute(
                name, f"(a {operator} b)" if signed[0] == signed[1] else f"({mixed} {operator} 0)", values, "bool", None
            )
        return mask

    return _named(function, name, f"Whether x1 {operator} x2.")  # type: ignore[no-any-return]


exp = _unary("exp", "e to the power x", "exponential(a)", "exponential(a)")
log = _unary("log", "The natural logarithm", "logarithm(a)", "1.0 / a")
sqrt = _unary("sqrt", "The square root", "square_root(a)", "0.5 / square_root(a)")
sin = _unary("sin", "The sine", "sine(a)", "cosine(a)")
cos = _unary("cos", "The cosine", "cosine(a)", "-sine(a)")
tanh = _unary("tanh", "The hyperbolic tangent", "safe_tanh(a)", "4.0 * sigmoid(2.0 * a) * sigmoid(-2.0 * a)")
sigmoid = _unary("sigmoid", "1 / (1 + exp(−x))", "sigmoid(a)", "sigmoid(a) * sigmoid(-a)")
silu = _unary("silu", "x · sigmoid(x)", "silu(a)", "silu_slope(a)")
relu = _unary("relu", "The larger of x and 0", "maximum(a, 0.0)", "f32(a > 0.0)", "max(a, 0)")
abs = _unary("abs", "The absolute value", "abs(a)", "sign(a)", "abs(a)")
negative = _unary("negative", "−x", "-a", "-1.0", "0 - a")
_GELUS = {
    "none": _unary("gelu", "GELU", "a * normal_distribution(a)", "normal_distribution(a) + a * normal_density(a)"),
    "tanh": _unary("gelu", "GELU", "gelu(a)", "gelu_slope(a)"),
}

add = _binary("add", "x1 + x2", "a + b", ("1.0", "1.0"), "a + b")
subtract = _binary("subtract", "x1 − x2", "a - b", ("1.0", "-1.0"), "a - b")
multiply = _binary("multiply", "x1 · x2", "a * b", ("b", "a"), "a * b")
divide = _binary("divide", "x1 / x2", "a / b", ("1.0 / b", "-a / b / b"), None)
# As in PyTorch, a tie shares the gradient, except at the bounds of `clip`.
_LARGER, _SMALLER = "select(f32(a > b), 0.5, a == b)", "select(f32(a < b), 0.5, a == b)"
maximum = _binary("maximum", "The larger, or NaN", "maximum(a, b)", (_LARGER, _SMALLER), "max(a, b)")
minimum = _binary("minimum", "The smaller, or NaN", "minimum(a, b)", (_SMALLER, _LARGER), "min(a, b)")
_at_least = _binary("clip", "", "maximum(a, b)", ("f32(a >= b)", "f32(a < b)"), "max(a, b)")
_at_most = _binary("clip", "", "minimum(a, b)", ("f32(a <= b)", "f32(a > b)"), "min(a, b)")
_POWER_SLOPES = (
    "select(0.0, b * power(a, b - 1.0), is_true(b))",
    "select(0.0, power(a, b) * logarithm(a), is_true(a) || b < 0.0)",
)
_power = _binary("power", "", "power(a, b)", _POWER_SLOPES, "integer_power(u32(a), u32(b))")
_EXACT_POWERS = {
    2: _unary("square", "", "a * a", "2.0 * a"),
    3: _unary("cube", "", "a * a * a", "3.0 * a * a"),
    0.5: sqrt,
}

less, less_equal = _comparison("less", "<"), _comparison("less_equal", "<=")
equal, not_equal = _comparison("equal", "=="), _comparison("not_equal", "!=")


def power(x1: Operand, x2: Operand) -> Tensor:
    if isinstance(x1, Tensor) and isinstance(x2, int | float):
        if x1.is_float and x2 in _EXACT_POWERS:
            return _EXACT_POWERS[x2](x1)
        if not x1.is_float and isinstance(x2, int) and x2 < 0:
            raise ArgumentError(f"an integer's power must not be negative, got {x2}")
    return _power(x1, x2)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """x · Φ(x), for each element. `approximate="tanh"` gives the form that GPT-2 and Gemma use."""
    return _GELUS[checks.choice("approximate", approximate, _GELUS)](x)


@tensor_op
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """x, kept between `min` and `max`. Either may be None."""
    raised = operand("x", x) if min is None else _at_least(x, min)
    return raised if max is None else _at_most(raised, max)


@tensor_op
def where(condition: Operand, x1: Operand, x2: Operand) -> Tensor:
    """x1 where the condition is not 0, and x2 elsewhere, with broadcasting."""
    chooser, values = operand("condition", condition), [_value("x1", x1), _value("x2", x2)]
    test, dtype = "is_true(a)" if chooser.is_float else "a != 0", result_dtype(values)
    kind = WGSL_TYPES[dtype]
    output = compute("where", f"select({kind}(c), {kind}(b), {test})", [chooser, *values], dtype, None)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        return [
            summed_to(where(chooser, *branches), value.shape) if wants and isinstance(value, Tensor) else None
            for value, wants, branches in zip(values, wanted, [(grads[0], 0.0), (0.0, grads[0])], strict=True)
        ]

    track(values, [output], rule, [chooser])
    return output


@tensor_op
def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    dtype = checks.dtype("dtype", dtype, DTYPES)
    expression = "is_true(a)" if dtype == "bool" and x.is_float else "a"
    output = compute("astype", expression, [operand("x", x)], dtype, None)
    track([x], [output], lambda grads, _: grads)
    return output


@tensor_op
def detach(x: Tensor) -> Tensor:
    return compute("copy", "a", [operand("x", x)], x.dtype, None)

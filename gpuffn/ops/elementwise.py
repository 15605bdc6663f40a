"""Elementwise ops. Each row has a name, a summary, WGSL in the operands `a` and `b`, and a slope for each operand."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import operand, summed_to, tensor_op
from gpuffn.ops.expressions import as_value, binary, unary
from gpuffn.ops.expressions import common_dtype as common_dtype
from gpuffn.ops.expressions import compute as compute
from gpuffn.ops.expressions import result_dtype as result_dtype
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import DTYPES, Tensor

# Both operands as lib/integers.wgsl takes them, whether each is signed or not.
_INTEGERS = "Integer(u32(a), (a < 0)), Integer(u32(b), (b < 0))"
_ORDER = f"integer_order({_INTEGERS})"

# Arithmetic

add = binary("add", "x1 + x2", "a + b", "1.0", "1.0", integers="u32(a) + u32(b)")
subtract = binary("subtract", "x1 − x2", "a - b", "1.0", "-1.0", integers="u32(a) - u32(b)")
multiply = binary("multiply", "x1 · x2", "a * b", "b", "a", integers="u32(a) * u32(b)", keeps_bool=True)
divide = binary("divide", "x1 / x2", "a / b", "1.0 / b", "-a / b / b")
floor_divide = binary(
    "floor_divide", "x1 // x2", "floored_quotient(a, b)", "0.0", "0.0", integers=f"integer_quotient({_INTEGERS})"
)
remainder = binary(
    "remainder",
    "x1 % x2, which has the sign of x2",
    "floored_remainder(a, b)",
    "1.0",
    "-floored_quotient(a, b)",
    integers=f"integer_remainder({_INTEGERS})",
)
positive = unary("positive", "A copy of x", "a", "1.0", integers="a")
negative = unary("negative", "−x", "with_sign(a, !sign_bit(a))", "-1.0", integers="0u - u32(a)")
reciprocal = unary("reciprocal", "1 / x", "1.0 / a", "-1.0 / a / a")
square = unary("square", "x²", "a * a", "2.0 * a", integers="u32(a) * u32(a)")
sqrt = unary("sqrt", "The square root", "square_root(a)", "0.5 / square_root(a)")
hypot = binary("hypot", "√(x1² + x2²)", "hypotenuse(a, b)", "a / hypotenuse(a, b)", "b / hypotenuse(a, b)")
real = unary("real", "The real part, which is x", "a", "1.0", integers="a", keeps_bool=True)
imag = unary("imag", "The imaginary part, which is 0", "0.0", "0.0", integers="0", keeps_bool=True)
conj = unary("conj", "The complex conjugate, which is x", "a", "1.0", integers="a", keeps_bool=True)

# Signs and rounding

# Through OpenGL, WGSL's `abs` takes a u32 as signed.
abs = unary("abs", "The absolute value", "abs(a)", "sign(a)", integers="negated_if(u32(a), (a < 0))")
sign = unary("sign", "−1, 0 or 1", "select(sign(a), a, is_nan(a))", "0.0", integers="i32(a > 0) - i32(a < 0)")
copysign = binary(
    "copysign", "x1 with the sign of x2", "with_sign(a, sign_bit(b))", "sign(a) * with_sign(1.0, sign_bit(b))", "0.0"
)
floor = unary("floor", "x rounded down", "signed_like(floor(a), a)", "0.0", integers="a")
ceil = unary("ceil", "x rounded up", "signed_like(ceil(a), a)", "0.0", integers="a")
trunc = unary("trunc", "x rounded towards 0", "signed_like(trunc(a), a)", "0.0", integers="a")
round = unary("round", "The nearest integer, or the even one of two", "signed_like(round(a), a)", "0.0", integers="a")
nextafter = binary(
    "nextafter",
    "The float next to x1 on the side of x2",
    {
        "f32": "bitcast<f32>(next_bits(bitcast<u32>(a), 0x80000000u, a, b))",
        "f16": "unpack2x16float(next_bits(half_bits(a), 0x8000u, a, b)).x",
        "bf16": "bitcast<f32>(next_bits(bitcast<u32>(a) >> 16u, 0x8000u, a, b) << 16u)",
    },
    "f32(a != b)",
    "0.0",
)

# Exponentials and logarithms

exp = unary("exp", "e to the power x", "exponential(a)", "exponential(a)")
expm1 = unary("expm1", "exp(x) − 1, accurate near 0", "exponential_minus_one(a)", "exponential(a)")
log = unary("log", "The natural logarithm", "logarithm(a)", "1.0 / a")
log1p = unary("log1p", "log(1 + x), accurate near 0", "logarithm_of_one_plus(a)", "1.0 / (1.0 + a)")
log2 = unary("log2", "The logarithm to base 2", "binary_logarithm(a)", "1.442695041 / a")
log10 = unary("log10", "The logarithm to base 10", "decimal_logarithm(a)", "0.4342944819 / a")
logaddexp = binary("logaddexp", "log(exp(x1) + exp(x2))", "logarithm_of_sum(a, b)", "sigmoid(a - b)", "sigmoid(b - a)")
_power = binary(
    "power",
    "x1 to the power x2",
    "power(a, b)",
    "select(0.0, b * power(a, b - 1.0), is_true(b))",
    "select(0.0, power(a, b) * logarithm(a), is_true(a) || b < 0.0)",
    integers=f"integer_power({_INTEGERS})",
)
_SHORT_POWERS = {
    -1: reciprocal,
    0.5: sqrt,
    1: positive,
    2: square,
    3: unary("cube", "x³", "a * a * a", "3.0 * a * a"),
}

# Trigonometric and hyperbolic functions

sin = unary("sin", "The sine", "sine(a)", "cosine(a)")
cos = unary("cos", "The cosine", "cosine(a)", "-sine(a)")
tan = unary("tan", "The tangent", "tangent(a)", "1.0 + tangent(a) * tangent(a)")
asin = unary("asin", "The inverse sine", "arcsine(a)", "1.0 / square_root(one_minus_square(a))")
acos = unary("acos", "The inverse cosine", "arccosine(a)", "-1.0 / square_root(one_minus_square(a))")
atan = unary("atan", "The inverse tangent", "arctangent(a, 1.0)", "1.0 / (1.0 + a * a)")
atan2 = binary(
    "atan2",
    "The angle of the point (x2, x1)",
    "arctangent(a, b)",
    "select(0.0, b / hypotenuse(a, b) / hypotenuse(a, b), is_true(b))",
    "select(0.0, -a / hypotenuse(a, b) / hypotenuse(a, b), is_true(a))",
)
sinh = unary("sinh", "The hyperbolic sine", "hyperbolic_sine(a)", "hyperbolic_cosine(a)")
cosh = unary("cosh", "The hyperbolic cosine", "hyperbolic_cosine(a)", "hyperbolic_sine(a)")
tanh = unary("tanh", "The hyperbolic tangent", "hyperbolic_tangent(a)", "4.0 * sigmoid(2.0 * a) * sigmoid(-2.0 * a)")
asinh = unary("asinh", "The inverse of sinh", "hyperbolic_arcsine(a)", "1.0 / hypotenuse(a, 1.0)")
acosh = unary("acosh", "The inverse of cosh", "hyperbolic_arccosine(a)", "1.0 / abs(square_root(-one_minus_square(a)))")
atanh = unary("atanh", "The inverse of tanh", "hyperbolic_arctangent(a)", "1.0 / one_minus_square(a)")

# Activations

sigmoid = unary("sigmoid", "1 / (1 + exp(−x))", "sigmoid(a)", "sigmoid(a) * sigmoid(-a)")
silu = unary("silu", "x · sigmoid(x)", "silu(a)", "silu_slope(a)")
relu = unary("relu", "The larger of x and 0", "maximum(a, 0.0)", "f32(a > 0.0)", integers="max(a, 0)")
_GELUS = {
    "none": unary("gelu", "GELU", "a * normal_distribution(a)", "normal_distribution(a) + a * normal_density(a)"),
    "tanh": unary("gelu", "GELU", "gelu(a)", "gelu_slope(a)"),
}

# Extremes. As in PyTorch, a tie shares the gradient, except at the bounds of `clip`.

_IF_LARGER = "select(f32(a > b), 0.5, a == b)"
_IF_SMALLER = "select(f32(a < b), 0.5, a == b)"
_LARGER = f"select(u32(a), u32(b), {_ORDER} == -1)"
_SMALLER = f"select(u32(a), u32(b), {_ORDER} == 1)"
maximum = binary(
    "maximum", "The larger, or NaN", "maximum(a, b)", _IF_LARGER, _IF_SMALLER, integers=_LARGER, keeps_bool=True
)
minimum = binary(
    "minimum", "The smaller, or NaN", "minimum(a, b)", _IF_SMALLER, _IF_LARGER, integers=_SMALLER, keeps_bool=True
)
_at_least = binary("clip", "", "maximum(a, b)", "f32(a >= b)", "f32(a < b)", integers=_LARGER, keeps_bool=True)
_at_most = binary("clip", "", "minimum(a, b)", "f32(a <= b)", "f32(a > b)", integers=_SMALLER, keeps_bool=True)

# Bits

bitwise_and = binary("bitwise_and", "x1 & x2", None, integers="u32(a) & u32(b)", keeps_bool=True)
bitwise_or = binary("bitwise_or", "x1 | x2", None, integers="u32(a) | u32(b)", keeps_bool=True)
bitwise_xor = binary("bitwise_xor", "x1 ^ x2", None, integers="u32(a) ^ u32(b)", keeps_bool=True)
bitwise_left_shift = binary("bitwise_left_shift", "x1 << x2", None, integers=f"shifted_left({_INTEGERS})")
bitwise_right_shift = binary("bitwise_right_shift", "x1 >> x2", None, integers=f"shifted_right({_INTEGERS})")
_invert = unary("bitwise_invert", "~x", None, integers="~a")

# Tests, which give bools


def _comparison(name: str, operator: str) -> Callable[[Operand, Operand], Tensor]:
    if_unordered = "true" if operator == "!=" else "false"
    floats = f"select({if_unordered}, (a {operator} b), are_ordered(a, b))"
    return binary(name, f"Whether x1 {operator} x2", floats, integers=f"({_ORDER} {operator} 0)", is_test=True)


equal = _comparison("equal", "==")
not_equal = _comparison("not_equal", "!=")
less = _comparison("less", "<")
less_equal = _comparison("less_equal", "<=")
greater = _comparison("greater", ">")
greater_equal = _comparison("greater_equal", ">=")
isnan = unary("isnan", "Whether x is NaN", "is_nan(a)", is_test=True)
isinf = unary("isinf", "Whether x is infinite", "is_infinite(a)", is_test=True)
isfinite = unary("isfinite", "Whether x is neither infinite nor NaN", "is_finite(a)", is_test=True)
signbit = unary("signbit", "Whether the sign bit is set, as it is in −0", "sign_bit(a)", is_test=True)
logical_not = unary("logical_not", "Whether x is 0", "!is_true(a)", integers="a == 0", is_test=True)


def _logical(name: str, summary: str, operator: str) -> Callable[[Operand, Operand], Tensor]:
    floats = f"is_true(a) {operator} is_true(b)"
    return binary(name, summary, floats, integers=f"(a != 0) {operator} (b != 0)", is_test=True)


logical_and = _logical("logical_and", "Whether both are true", "&&")
logical_or = _logical("logical_or", "Whether either is true", "||")
logical_xor = _logical("logical_xor", "Whether just one is true", "!=")

# Ops that choose among rows, or have more operands


@tensor_op
def pow(x1: Operand, x2: Operand) -> Tensor:
    """x1 to the power x2, for each pair of elements, with broadcasting."""
    base = as_value("x1", x1)
    exponent = as_value("x2", x2)
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        if base.is_float and exponent in _SHORT_POWERS:
            return _SHORT_POWERS[exponent](base)
        if not base.is_float and isinstance(exponent, int) and exponent < 0:
            raise ArgumentError(f"an integer's power must not be negative, got {exponent}")
    return _power(base, exponent)


@tensor_op
def bitwise_invert(x: Operand) -> Tensor:
    """~x, for each element. That of a bool is its opposite."""
    value = as_value("x", x)
    return logical_not(value) if common_dtype([value]) == "bool" else _invert(value)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """x · Φ(x), for each element. `approximate="tanh"` gives the form that GPT-2 and Gemma use."""
    return _GELUS[checks.choice("approximate", approximate, _GELUS)](x)


@tensor_op
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """x, kept between `min` and `max`. Either may be None."""
    if min is None:
        return real(x) if max is None else _at_most(x, max)
    raised = _at_least(x, min)
    return raised if max is None else _at_most(raised, max)


@tensor_op
def where(condition: Operand, x1: Operand, x2: Operand) -> Tensor:
    """x1 where the condition is not 0, and x2 elsewhere, with broadcasting."""
    chooser = operand("condition", condition)
    values = [as_value("x1", x1), as_value("x2", x2)]
    test = "is_true(a)" if chooser.is_float else "a != 0"
    dtype = common_dtype(values)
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

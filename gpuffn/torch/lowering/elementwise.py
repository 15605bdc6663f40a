"""Elementwise ops."""

import math
from collections.abc import Callable
from typing import Any

import torch

import gpuffn as gf
from gpuffn.torch.lowering.table import Call, aten, cast, lowers, prims


def _erf(x: gf.Tensor) -> gf.Tensor:
    """GELU is z · (1 + erf(z / √2)) / 2. Near 0, where that would cancel, the series serves."""
    z = gf.clip(x, -6.0, 6.0) * math.sqrt(2)
    series = x * (2 / math.sqrt(math.pi)) * (1 - x * x * (1 / 3 - x * x / 10))
    return gf.where(gf.abs(x) < 0.1, series, 2 * gf.gelu(z) / z - 1)


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _add(x: Any, y: Any, alpha: float = 1) -> gf.Tensor:
    return gf.add(x, _scaled(y, alpha))


def _subtract(x: Any, y: Any, alpha: float = 1) -> gf.Tensor:
    return gf.subtract(x, _scaled(y, alpha))


def _fmod(x: gf.Tensor, y: Any) -> gf.Tensor:
    """The remainder with the sign of x."""
    size = gf.remainder(gf.abs(x), abs(y))
    return gf.where(x < 0, -size, size)


def _divide(x: gf.Tensor, y: Any, *, rounding_mode: str | None = None) -> gf.Tensor:
    if rounding_mode is None:
        return gf.divide(x, y)
    if rounding_mode == "floor":
        return gf.floor_divide(x, y)
    return gf.trunc(x / y) if x.is_float else (x - _fmod(x, y)) // y


def _clamp(x: gf.Tensor, min: Any = None, max: Any = None) -> gf.Tensor:
    """Where the bounds cross, the upper one wins."""
    x = x if min is None else gf.maximum(x, min)
    return x if max is None else gf.minimum(x, max)


def _shifted_left(x: gf.Tensor, places: Any) -> gf.Tensor:
    """A product, since that is defined for floats too, in which an overflow is looked for."""
    factor = gf.pow(2, places) if isinstance(places, gf.Tensor) else 2**places
    return gf.multiply(x, factor)


def _round(x: gf.Tensor, *, decimals: int = 0) -> gf.Tensor:
    return gf.round(x * 10.0**decimals) / 10.0**decimals if decimals else gf.round(x)


_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor bitwise_right_shift ceil copysign cos cosh
    exp expm1 floor floor_divide gelu hypot log log10 log1p log2 logaddexp maximum minimum reciprocal relu remainder sigmoid
    silu sin sinh sqrt tan tanh trunc
"""
# The operands of these are first converted to the dtype of the result.
_ARITHMETIC: dict[Any, Callable[..., gf.Tensor]] = {
    **{getattr(aten, name): getattr(gf, name) for name in _SAME_NAMES.split()},
    aten.bitwise_not: gf.bitwise_invert,
    aten.__rshift__: gf.bitwise_right_shift,
    aten.clamp: _clamp,
    aten.div: _divide,
    aten.erf: _erf,
    aten.exp2: lambda x: gf.pow(2.0, x),
    aten.fmod: _fmod,
    aten.neg: gf.negative,
    aten.round: _round,
    aten.sign: lambda x: (x > 0).astype("i32") - (x < 0).astype("i32"),  # That of NaN is 0.
    aten.rsqrt: lambda x: 1 / gf.sqrt(x),
}
# These too, and where PyTorch has 64 bits for the result, it is checked against the same in floats.
_GROWING: dict[Any, Callable[..., gf.Tensor]] = {
    aten.add: _add,
    aten.sub: _subtract,
    aten.mul: gf.multiply,
    aten.pow: gf.pow,
    aten.bitwise_left_shift: _shifted_left,
    aten.__lshift__: _shifted_left,
}
# These read their operands as they are.
_TESTS: dict[Any, Callable[..., gf.Tensor]] = {
    aten.eq: gf.equal,
    aten.ne: gf.not_equal,
    aten.lt: gf.less,
    aten.le: gf.less_equal,
    aten.gt: gf.greater,
    aten.ge: gf.greater_equal,
    aten.isinf: gf.isinf,
    aten.isnan: gf.isnan,
    aten.signbit: gf.signbit,
    aten.logical_not: lambda x: x == 0,
    aten.logical_and: lambda x, y: cast(x, "bool") & cast(y, "bool"),
    aten.logical_or: lambda x, y: cast(x, "bool") | cast(y, "bool"),
    aten.logical_xor: lambda x, y: cast(x, "bool") ^ cast(y, "bool"),
}


def _in(
    dtype: str, function: Callable[..., gf.Tensor], operands: tuple[Any, ...], options: dict[str, Any]
) -> gf.Tensor:
    return function(*(cast(each, dtype) for each in operands), **options)


def _add_arithmetic(op: Any, function: Callable[..., gf.Tensor], can_overflow: bool) -> None:
    @lowers(op)
    def lowering(call: Call, *operands: Any, **options: Any) -> gf.Tensor:
        result = _in(call.dtype, function, operands, options)
        if can_overflow and call.node.meta["val"].dtype == torch.int64:
            # Wrapping moves a value by 2³² or more.
            call.require_32_bits(gf.abs(_in("f32", function, operands, options) - result) < 2.0**31)
        return result


def _add_test(op: Any, function: Callable[..., gf.Tensor]) -> None:
    lowers(op)(lambda call, *operands: function(*operands))


for _op, _function in (_ARITHMETIC | _GROWING).items():
    _add_arithmetic(_op, _function, can_overflow=_op in _GROWING)
for _op, _function in _TESTS.items():
    _add_test(_op, _function)


@lowers(aten.where.self)
def where(call: Call, condition: gf.Tensor, x: gf.Tensor, y: gf.Tensor) -> gf.Tensor:
    return gf.where(condition, cast(x, call.dtype), cast(y, call.dtype))


@lowers(aten._to_copy, prims.convert_element_type)
def convert(call: Call, x: gf.Tensor, *_: object) -> gf.Tensor:
    """Every lowering's result is converted to its node's dtype, so this only checks that it can be."""
    if x.is_float and call.node.meta["val"].dtype == torch.int64:
        call.require_32_bits(~gf.isfinite(x) | (gf.abs(x) < 2.0**31))
    return x


@lowers(aten._assert_async)
def assert_true(call: Call, condition: gf.Tensor, message: str = "An assertion of the model failed") -> None:
    call.session.require(cast(condition, "bool"), gf.ArgumentError, message)


@lowers(aten._assert_scalar)
def assert_size(call: Call, condition: bool, message: str) -> None:
    if not condition:
        raise gf.ArgumentError(message)

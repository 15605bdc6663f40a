"""Checks of plain arguments. Each message names the argument, what it needs and what it got."""

import math
import numbers
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuffn.data_types import DType
from gpuffn.errors import ArgumentError, ArgumentTypeError, Error

Array = NDArray[Any]
F32_MAX = float(np.finfo(np.float32).max)
_INTEGERS = int, np.integer


def integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= int(value) <= maximum:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ArgumentError(f"{name} must be {bounds}, got {value}")
    return int(value)


def real(name: str, value: object, minimum: float = -F32_MAX, maximum: float = F32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not abs(number) <= F32_MAX:
        raise ArgumentError(f"{name} must be finite in f32, got {value}")
    if not minimum <= number <= maximum:
        bounds = f"at least {minimum:g}" if maximum == F32_MAX else f"from {minimum:g} to {maximum:g}"
        raise ArgumentError(f"{name} must be {bounds}, got {value}")
    return number


def positive(name: str, value: object) -> float:
    number = real(name, value)
    if number <= 0:
        raise ArgumentError(f"{name} must be above 0, got {value}")
    return number


def byte_count(name: str, value: object) -> int:
    """A number of bytes, or a text in which GB is 10⁹ bytes and GiB 2³⁰."""
    if not isinstance(value, str):
        return int(real(name, value, 1, 2.0**62))
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", value, re.IGNORECASE)
    if not match:
        raise ArgumentError(f"{name} must be a size such as 8GB, 1.5GiB or 512MB, got {value!r}")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def shape(name: str, value: object) -> tuple[int, ...]:
    if type(value) is tuple and {*map(type, value)} <= {int} and min(value, default=0) >= 0:  # Every op has one.
        return value
    sizes = value if isinstance(value, Iterable) else (value,)
    return tuple([integer(f"each size in {name}", size, 0) for size in sizes])


def same_shape(name: str, got: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if got != needed:
        raise ArgumentError(f"{name} must have shape {needed}, got {got}")


def dtype(name: str, value: object, options: Collection[str]) -> str:
    """In any letter case, in full as "float32", or as NumPy's or PyTorch's own."""
    if isinstance(value, DType):
        value = value.stored_as
    if isinstance(value, str) and value in options:
        return value
    if value is bool or value is int or value is float:
        value = {bool: "bool", int: "i32", float: "f32"}[value]
    text = np.dtype(value).name if isinstance(value, type) and issubclass(value, np.generic) else str(value)
    spelled = text.lower().removeprefix("torch.").replace("float", "f").replace("uint", "u").replace("int", "i")
    return choice(name, spelled if spelled in options else value, options)


def _from_torch(tensor: Any) -> Any:
    """NumPy cannot read one that needs a gradient, is on a GPU, or is bf16."""
    plain = tensor.detach().cpu()
    if str(plain.dtype) != "torch.bfloat16":
        return plain
    import ml_dtypes

    return plain.float().numpy().astype(ml_dtypes.bfloat16)


def array(name: str, value: object) -> Array:
    """`value` as a NumPy array of real numbers."""
    try:
        result = np.asarray(_from_torch(value) if hasattr(value, "requires_grad") else value)
    except Error:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} must be an array of numbers, got {type(value).__name__}: {error}") from error
    if result.dtype.kind not in "fiub" and result.dtype.name != "bfloat16":
        raise ArgumentTypeError(
            f"{name} must be an array of real numbers, got {type(value).__name__} of {result.dtype}"
        )
    return result


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be text, got {type(value).__name__}")
    try:
        value.encode()
    except UnicodeError as error:
        raise ArgumentError(f"{name} must be valid Unicode, got a lone surrogate at index {error.args[2]}") from None
    return value

"""The dtypes, and what the array API standard asks about them and about devices."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpuffn import checks
from gpuffn.data_types import BOOL, BY_NAME, FLOAT32, INT32, UINT32
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.runtime.device import Device, default_device
from gpuffn.runtime.tensor import DTYPES, FLOATS, Tensor, host_dtype

_STANDARD = (BOOL, INT32, UINT32, FLOAT32)
_KINDS = {
    "bool": ("bool",),
    "signed integer": ("i32",),
    "unsigned integer": ("u32",),
    "integral": ("i32", "u32"),
    "real floating": FLOATS,
    "complex floating": (),
    "numeric": ("i32", "u32", *FLOATS),
}
_MOST_AXES = 64  # Shapes are worked out by NumPy, which has this limit.


def _dtype(name: str, value: object) -> str:
    return value.dtype if isinstance(value, Tensor) else BY_NAME[checks.dtype(name, value, DTYPES)]


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether a dtype is a given one, is of a kind such as "integral" or "real floating", or is any in a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    members = _KINDS[kind] if isinstance(kind, str) and kind in _KINDS else (checks.dtype("kind", kind, DTYPES),)
    return checks.dtype("dtype", dtype, DTYPES) in members


def result_type(*arrays_and_dtypes: Any) -> str:
    """The dtype that holds the values of all these tensors, dtypes and Python numbers."""
    numbers = [each for each in arrays_and_dtypes if isinstance(each, int | float)]
    dtypes = {_dtype("each argument", each) for each in arrays_and_dtypes if not isinstance(each, int | float)}
    if not dtypes:
        raise ArgumentError("result_type needs a tensor or a dtype, got none")
    floats = dtypes & set(FLOATS)
    if dtypes - {"bool"} in ({"f16"}, {"bf16"}):
        return floats.pop()
    if floats or any(isinstance(each, float) for each in numbers):
        return FLOAT32
    if dtypes == {"bool"} and all(isinstance(each, bool) for each in numbers):
        return BOOL
    return UINT32 if dtypes - {"bool"} == {"u32"} and all(each >= 0 for each in numbers) else INT32


def can_cast(from_: Any, to: DTypeLike, /) -> bool:
    """Whether promotion leads from one dtype to another of its kind, so that every value is kept."""
    source = _dtype("from_", from_)
    target = checks.dtype("to", to, DTYPES)
    return source == target or (source in FLOATS and target == "f32")


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: str


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: str


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of a tensor's."""
    if (dtype := _dtype("type", type)) not in FLOATS:
        raise ArgumentTypeError(f"type must be a float dtype, got {dtype}")
    import ml_dtypes  # It is slow to import.

    info = ml_dtypes.finfo(host_dtype(dtype))  # type: ignore[no-untyped-call]
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of a tensor's."""
    if not isdtype(dtype := _dtype("type", type), "integral"):
        raise ArgumentTypeError(f"type must be an integer dtype, got {dtype}")
    info = np.iinfo(DTYPES[dtype])
    return IntegerInfo(info.bits, info.max, info.min, dtype)


class NamespaceInfo:
    """What this namespace of the array API standard has."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MOST_AXES}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> tuple[Device, ...]:
        """Only the default one is listed, since any other has to be opened first."""
        return (default_device(),)

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, str | None]:
        return {"real floating": FLOAT32, "complex floating": None, "integral": INT32, "indexing": INT32}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, str]:
        return {dtype.long_name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}

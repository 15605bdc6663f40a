"""PyTorch's dtypes on a device that has 32 bits: every float is f32, and every integer i32."""

import numpy as np
import torch

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.runtime.tensor import Tensor

_DEVICE_DTYPES = {
    **dict.fromkeys([torch.float64, torch.float32, torch.float16, torch.bfloat16], "f32"),
    **dict.fromkeys([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], "i32"),
    torch.bool: "bool",
}
_NARROW_INTEGERS = (torch.int16, torch.int8, torch.uint8)
_INT32 = np.iinfo(np.int32)


def device_dtype(dtype: torch.dtype) -> str:
    if dtype not in _DEVICE_DTYPES:
        raise UnsupportedError(f"gpuffn has no tensors of {dtype}")
    return _DEVICE_DTYPES[dtype]


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Give a result the values that it would have in PyTorch's `dtype`. A float keeps the precision of f32."""
    if x.dtype != device_dtype(dtype):
        x = x.astype(device_dtype(dtype))
    if dtype in _NARROW_INTEGERS:
        limits = torch.iinfo(dtype)
        x = ((x - limits.min) & (limits.max - limits.min)) + limits.min
    return x


def is_double(value: object) -> bool:
    """A tensor with no axis does not count, since that is how PyTorch passes a Python float."""
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64 and value.ndim > 0


def host_values(value: torch.Tensor) -> Array:
    """A tensor's values in the dtype that the device gets. They may share its memory."""
    if value.device.type != "cpu":
        raise ArgumentError(f"The gpuffn back end takes tensors on the CPU, got one on {value.device}")
    if is_double(value):
        raise UnsupportedError("gpuffn has no float64. Convert the model and its inputs with .float().")
    if device_dtype(value.dtype) == "f32":
        value = value.float()
    values: Array = value.detach().numpy()
    if values.dtype == np.int64 and values.size and not _INT32.min <= values.min() <= values.max() <= _INT32.max:
        raise ArgumentError(f"gpuffn's integers have 32 bits, got values from {values.min()} to {values.max()}")
    return values.astype(np.int32) if values.dtype.kind in "iu" else values

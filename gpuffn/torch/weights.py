"""A model's parameters and buffers on the device. Each is uploaded once, and again after it has changed."""

import itertools
import weakref
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gpuffn.checks import Array
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.runtime.weight import WeightBuffer, weight
from gpuffn.torch.dtypes import host_values

_SAMPLES = 61
_WHOLLY_COMPARED = 4096
_serials = itertools.count()
_by_identity: dict[int, "Weight"] = {}


def _state(value: torch.Tensor) -> tuple[object, ...]:
    """What PyTorch itself notes of a change. A write through `.data` or NumPy changes none of it."""
    return value.const_data_ptr(), value.stride(), value.shape, 0 if value.is_inference() else value._version


def _mark(value: torch.Tensor) -> bool:
    """Have PyTorch mark a tensor's memory as copy-on-write. Any write clears that mark, and with no copy alive costs nothing.

    It cannot mark memory that it does not own, such as a mapped file's. Nor would a mark tell which of several
    tensors in one memory was written.
    """
    if value.untyped_storage().nbytes() != value.nbytes:
        return False
    try:
        torch._lazy_clone(value.detach())
    except RuntimeError:
        return False
    return True


def _sample(value: torch.Tensor) -> Array:
    """A view of all the values of a small tensor, or of a few from all over a large one."""
    bits = value.detach().view(torch.int16) if value.dtype == torch.bfloat16 else value.detach()
    values: Array = bits.numpy()
    if values.size <= _WHOLLY_COMPARED or not values.flags.forc:
        return values
    return values.ravel("K")[:: values.size // _SAMPLES | 1]


class Weight:
    """One version of a PyTorch tensor, with each form of it that a device holds. It lives as long as that tensor."""

    def __init__(self, value: torch.Tensor) -> None:
        identity = id(value)
        self.serial = next(_serials)
        self.dependents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What was made from it, and should be freed with it."""
        self._value = weakref.ref(value, lambda _: _by_identity.pop(identity, None))
        self._state = _state(value)
        self._forms: dict[object, Any] = {}
        self._sample = None if _mark(value) else _sample(value)
        self._sampled_bytes = b"" if self._sample is None else self._sample.tobytes()

    def is_current(self, value: torch.Tensor) -> bool:
        if _state(value) != self._state:
            return False
        if self._sample is None:
            return bool(torch._C._is_cow_tensor(value))
        return self._sample.tobytes() == self._sampled_bytes

    def _copy(self) -> torch.Tensor:
        """Handing the tensor itself to NumPy would clear its mark."""
        value = self._value()
        assert value is not None
        return value.detach().clone()

    def as_tensor(self, device: Device) -> Tensor:
        if device not in self._forms:
            self._forms[device] = tensor(host_values(self._copy()), device=device)
        uploaded: Tensor = self._forms[device]
        return uploaded

    def packed(self, device: Device, dtype: str | None, transposed: bool) -> WeightBuffer:
        """With no `dtype`, a matrix of 16-bit floats stays so."""
        key = device, dtype, transposed
        if key not in self._forms:
            value = self._copy()
            if value.dtype == torch.bfloat16:
                values = value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            else:
                values = value.numpy() if value.dtype == torch.float16 else host_values(value)
            self._forms[key] = weight(np.transpose(values) if transposed else values, dtype, device=device)
        uploaded: WeightBuffer = self._forms[key]
        return uploaded


def current_weights(values: list[torch.Tensor]) -> list[Weight]:
    # All are checked first, since marking one would hide a write to another in the same memory.
    for value in values:
        known = _by_identity.get(id(value))
        if known and not known.is_current(value):
            del _by_identity[id(value)]
    weights = []
    for value in values:
        if id(value) not in _by_identity:
            _by_identity[id(value)] = Weight(value)
        weights.append(_by_identity[id(value)])
    return weights

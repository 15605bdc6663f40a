"""A model's parameters and buffers on the device. Each is uploaded once, and again after it has changed."""

import functools
import itertools
import weakref
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.runtime.weight import WeightBuffer, weight
from gpuffn.torch.dtypes import host_values

_SAMPLES = 61
_WHOLLY_COMPARED = 4096
_serials = itertools.count()
_by_identity: dict[int, "Weight"] = {}
_marks: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Mark]" = weakref.WeakKeyDictionary()


class _Mark:
    """PyTorch's mark that some memory is copy-on-write. Any write clears it, and with no copy alive costs nothing."""

    def __init__(self, value: torch.Tensor) -> None:
        torch._lazy_clone(value.detach())
        self.is_replaced = False
        """The memory was written, and then marked again for another tensor that lies in it."""

    def holds(self, value: torch.Tensor) -> bool:
        return not self.is_replaced and bool(torch._C._is_cow_tensor(value))


class _Sample:
    """All the values of a small tensor, or a few from all over a large one."""

    def __init__(self, value: torch.Tensor) -> None:
        bits = value.detach().view(torch.int16) if value.dtype == torch.bfloat16 else value.detach()
        view = bits.numpy()
        if view.size > _WHOLLY_COMPARED and view.flags.forc:
            view = view.ravel("K")[:: view.size // _SAMPLES | 1]
        self._view = view
        self._bytes: bytes = view.tobytes()

    def holds(self, value: torch.Tensor) -> bool:
        return bool(self._view.tobytes() == self._bytes)


def _witness(value: torch.Tensor) -> _Mark | _Sample:
    """What shows a write that PyTorch does not count, as one through `.data` or NumPy."""
    memory = value.untyped_storage()
    if memory in _marks:
        if _marks[memory].holds(value):
            return _marks[memory]
        _marks.pop(memory).is_replaced = True
    try:
        _marks[memory] = _Mark(value)
    except RuntimeError:
        # PyTorch cannot mark memory that it does not own, such as a mapped file's.
        return _Sample(value)
    return _marks[memory]


class Weight:
    """One version of a PyTorch tensor, with each form of it that a device holds. It lives as long as that tensor."""

    def __init__(self, value: torch.Tensor) -> None:
        self.serial = next(_serials)
        self.dependents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What was made from it, and should be freed with it."""
        # The callback may run as Python exits, when this module's names are gone.
        self._value = weakref.ref(value, functools.partial(_by_identity.pop, id(value)))
        self._has_version = not value.is_inference()
        self._state = self._state_of(value)
        self._witness = _witness(value)
        self._forms: dict[object, Any] = {}

    def _state_of(self, value: torch.Tensor) -> tuple[object, ...]:
        return value.const_data_ptr(), value.stride(), value.shape, self._has_version and value._version

    def is_current(self, value: torch.Tensor) -> bool:
        return self._state_of(value) == self._state and self._witness.holds(value)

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


def current_weight(value: torch.Tensor) -> Weight:
    known = _by_identity.get(id(value))
    if known is None or not known.is_current(value):
        known = _by_identity[id(value)] = Weight(value)
    return known

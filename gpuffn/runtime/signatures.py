"""All that a call's commands can depend on: the layouts of its tensors, and its plain values."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpuffn.data_types import DType
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer

_MOST_NUMBERS = 16  # A longer list of numbers is an array's values.
_MOST_PARTS = 1 << 14


class NoSignatureError(Exception):
    """An argument is an array, or something else whose effect on the commands is unknown."""


class Signature:
    """Two calls whose keys are equal record the same commands, each on its own `memories`."""

    __slots__ = ("device", "is_eager", "key", "memories", "number", "parts", "tensors", "trace")

    def __init__(self, device: Device | None, is_eager: bool) -> None:
        """With no device, the signature takes that of the first tensor."""
        self.device = device
        self.is_eager = is_eager
        """Whether the call is a whole recording."""
        self.parts: list[object] = []
        self.key: tuple[object, ...] = ()
        """The parts, with the function and the settings of the device."""
        self.number = b""
        """The bits of a number that is left out of the key. It is the first parameter of each dispatch."""
        self.trace: Any = None
        """The trace of an earlier call with the same key."""
        self.tensors: list[Tensor] = []
        self.memories: dict[Memory, int] = {}
        """The operands' memories, each with its number. Operands that share a memory have the same number in `parts`."""

    @property
    def is_ready(self) -> bool:
        """Whether no operand waits for a recording."""
        return not any(map(Memory.awaited, self.memories))

    def add(self, values: Iterable[Any]) -> None:
        parts = self.parts
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                parts += kind, value
            elif isinstance(value, Tensor):
                self.tensors.append(value)
                memory = value.memory
                parts += self._number(memory), memory.nbytes, value.dtype, value.shape, value.start, value.own_strides
            else:
                parts.append(kind)
                add_value = _ADDERS.get(kind) or _adder(kind)
                add_value(self, value)

    def _number(self, memory: Memory) -> int:
        self.device = self.device or memory.device
        if memory.device is not self.device or memory.overflow is not None:
            raise NoSignatureError
        return self.memories.setdefault(memory, len(self.memories))

    def _add_float(self, value: float) -> None:
        self.parts.append(value.hex())  # 0.0 equals -0.0, and NaN equals nothing.

    def _add_scalar(self, value: np.generic) -> None:
        self.parts.append(value.tobytes())

    def _add_itself(self, value: object) -> None:
        self.parts.append(value)

    def _add_sequence(self, values: list[Any] | tuple[Any, ...]) -> None:
        is_array = len(values) > _MOST_NUMBERS and isinstance(values[0], int | float)
        if is_array or len(self.parts) + len(values) > _MOST_PARTS:
            raise NoSignatureError
        self.parts.append(len(values))
        self.add(values)

    def add_mapping(self, values: Mapping[str, object]) -> None:
        self.parts.append(tuple(values))
        self.add(values.values())

    def _add_slice(self, value: slice) -> None:
        self.add((value.start, value.stop, value.step))

    def _add_fields(self, value: object) -> None:
        self.add(vars(value).values())

    def _add_weight(self, weight: WeightBuffer) -> None:
        self.parts += weight.dtype, weight.shape, *map(self._number, weight.parts)
        if weight.on_host:
            self.parts.append(tuple((self._number(slot), slot.nbytes) for slot in weight.staging))

    def _add_function(self, function: Any) -> None:
        if not getattr(function, "is_tensor_op", False):
            raise NoSignatureError
        self.parts.append(function)

    def _refuse(self, value: object) -> None:
        raise NoSignatureError


_PLAIN = frozenset({type(None), bool, int, str, DType, type(...), range, type})
_ADDERS: dict[type, Callable[[Signature, Any], None]] = {
    float: Signature._add_float,
    list: Signature._add_sequence,
    dict: Signature.add_mapping,
    slice: Signature._add_slice,
    type(lambda: None): Signature._add_function,
    WeightBuffer: Signature._add_weight,
}


def _adder(kind: type) -> Callable[[Signature, Any], None]:
    """Choose how to add a type that is met for the first time. Only gpuffn's own frozen dataclasses are looked into."""
    is_record = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    if issubclass(kind, tuple):
        _ADDERS[kind] = Signature._add_sequence
    elif issubclass(kind, np.number | np.bool_):
        _ADDERS[kind] = Signature._add_scalar
    elif issubclass(kind, enum.Enum):
        _ADDERS[kind] = Signature._add_itself
    elif is_record and kind.__module__.startswith("gpuffn."):
        _ADDERS[kind] = Signature._add_fields
    else:
        _ADDERS[kind] = Signature._refuse
    return _ADDERS[kind]

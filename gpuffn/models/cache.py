"""What a model keeps between steps. Its modules declare that as specs, and the engine allocates it as a `Cache`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, Literal, TypeVar

from gpuffn.kernels.attention import Heads, KVCache
from gpuffn.kernels.delta_net import DeltaRule, RecurrentState
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder

State = TypeVar("State")


class CacheSpec(ABC, Generic[State]):
    """Memory that depends on the number of sequences or on their length. Layers that hold one spec share its state."""

    kind: Literal["full", "windowed", "recurrent", "table"]
    long_after: int | None = None
    """A sequence that grows past this length must be computed again, as under LongRoPE."""

    @abstractmethod
    def allocate(self, device: Device, slots: int, capacity: int) -> State:
        """For `slots` sequences of up to `capacity` tokens."""

    def sequence_bytes(self, state: State) -> int:
        """The size of what belongs to the sequences."""
        return 0

    def record_snapshot(self, state: State, recorder: CommandRecorder, slot: int, restore: bool) -> None:
        """Copy aside, or back, whatever of a sequence cannot be wound back."""
        return

    def has_overflowed(self, state: State, slot: int, length: int) -> bool:
        """Whether a value of a sequence was too large to be stored."""
        return False


class KVSpec(CacheSpec[KVCache]):
    """One attention layer's keys and values."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self.kind = heads, "windowed" if heads.window else "full"

    def allocate(self, device: Device, slots: int, capacity: int) -> KVCache:
        return KVCache(device, self.heads, slots, capacity)

    def sequence_bytes(self, state: KVCache) -> int:
        return state.nbytes

    def has_overflowed(self, state: KVCache, slot: int, length: int) -> bool:
        return state.has_overflowed(slot, length)


class RecurrentSpec(CacheSpec[RecurrentState]):
    """One Gated DeltaNet layer's state, whose size does not depend on the length."""

    kind = "recurrent"

    def __init__(self, rule: DeltaRule) -> None:
        self.rule = rule

    def allocate(self, device: Device, slots: int, capacity: int) -> RecurrentState:
        return RecurrentState(device, self.rule, slots)

    def sequence_bytes(self, state: RecurrentState) -> int:
        return state.nbytes

    def record_snapshot(self, state: RecurrentState, recorder: CommandRecorder, slot: int, restore: bool) -> None:
        state.record_snapshot(recorder, slot, restore)


class Cache:
    """`cache[spec]` is the state of each of a model's specs."""

    def __init__(self, specs: Iterable[CacheSpec[Any]], device: Device, slots: int, capacity: int) -> None:
        self._states = {spec: spec.allocate(device, slots, capacity) for spec in specs}
        self.nbytes = sum(spec.sequence_bytes(state) for spec, state in self._states.items())
        self.is_recurrent = any(spec.kind == "recurrent" for spec in self._states)
        self.long_after = next((spec.long_after for spec in self._states if spec.long_after), None)

    def __getitem__(self, spec: CacheSpec[State]) -> State:
        state: State = self._states[spec]
        return state

    def record_snapshot(self, recorder: CommandRecorder, slot: int, restore: bool) -> None:
        for spec, state in self._states.items():
            spec.record_snapshot(state, recorder, slot, restore)

    def has_overflowed(self, slot: int, length: int) -> bool:
        return any(spec.has_overflowed(state, slot, length) for spec, state in self._states.items())

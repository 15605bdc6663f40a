"""What a model keeps between steps. Its modules declare that as specs, and the engine allocates it as a `Cache`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from gpuffn.kernels.delta_net import DeltaRule, RecurrentState
from gpuffn.kernels.kv_cache import Heads, KVCache
from gpuffn.kernels.pages import Pages
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder

State = TypeVar("State")


class Group(NamedTuple):
    """Layers that keep the same positions, and so number their blocks together."""

    kind: Literal["full", "windowed", "recurrent", "table"]
    window: int | None = None

    def first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window) if self.window else 0


RECURRENT = Group("recurrent")


class CacheSpec(ABC, Generic[State]):
    """Memory that depends on the number of sequences or on their length. Layers that hold one spec share its state."""

    group: Group
    long_after: int | None = None
    """A sequence that grows past this length must be computed again, as under LongRoPE."""

    @abstractmethod
    def allocate(self, device: Device, context: int, dtype: str) -> State:
        """With no blocks yet."""

    def pages(self, state: State) -> list[Pages]:
        """Where its blocks are."""
        return []


class KVSpec(CacheSpec[KVCache]):
    """One attention layer's keys and values."""

    is_shared = False
    """A later layer reads them too."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self.group = heads, Group("windowed" if heads.window else "full", heads.window)

    def allocate(self, device: Device, context: int, dtype: str) -> KVCache:
        return KVCache(device, self.heads, dtype)

    def pages(self, state: KVCache) -> list[Pages]:
        return [state.pages]


class RecurrentSpec(CacheSpec[RecurrentState]):
    """One Gated DeltaNet layer's state. A block is the whole state of a sequence, whatever its length."""

    group = RECURRENT

    def __init__(self, rule: DeltaRule) -> None:
        self.rule = rule

    def allocate(self, device: Device, context: int, dtype: str) -> RecurrentState:
        return RecurrentState(device, self.rule)

    def pages(self, state: RecurrentState) -> list[Pages]:
        return state.pages


class Cache:
    """`cache[spec]` is the state of each of a model's specs."""

    def __init__(self, specs: Iterable[CacheSpec[Any]], device: Device, context: int, dtype: str) -> None:
        self._states = {spec: spec.allocate(device, context, dtype) for spec in specs}
        self._pages: dict[Group, list[Pages]] = {}
        for spec, state in self._states.items():
            for pages in spec.pages(state):
                self._pages.setdefault(spec.group, []).append(pages)
        for layers in self._pages.values():  # so that a block is in the same part of every layer
            per_part = min(pages.per_part for pages in layers)
            for pages in layers:
                pages.per_part = per_part
        self.block_bytes = {group: sum(4 * pages.size for pages in each) for group, each in self._pages.items()}
        self.sizes = dict.fromkeys(self._pages, 0)
        """The blocks that each group has memory for."""
        self.long_after = next((spec.long_after for spec in self._states if spec.long_after), None)

    def __getitem__(self, spec: CacheSpec[State]) -> State:
        state: State = self._states[spec]
        return state

    @property
    def nbytes(self) -> int:
        return sum(pages.nbytes for layers in self._pages.values() for pages in layers)

    def grow(self, group: Group, size: int) -> None:
        for pages in self._pages[group]:
            pages.grow(size)
        self.sizes[group] = size

    def free(self) -> None:
        self.sizes = dict.fromkeys(self._pages, 0)
        for layers in self._pages.values():
            for pages in layers:
                pages.parts = []

    def parts(self, group: Group, tables: Iterable[Sequence[int]]) -> tuple[int, ...]:
        """Those that hold these blocks."""
        per_part = self._pages[group][0].per_part
        if self.sizes[group] <= per_part:
            return (0,)
        return tuple(sorted({block // per_part for table in tables for block in table}))

    def record_copy(self, recorder: CommandRecorder, group: Group, source: int, destination: int) -> None:
        for pages in self._pages[group]:
            recorder.move(pages.block(source), pages.block(destination))

    def has_overflowed(self, tables: Mapping[Group, Sequence[int]], positions: range) -> bool:
        """Whether a key or a value that these positions see was too large to be stored."""
        return any(
            state.has_overflowed(tables[spec.group], range(spec.group.first_visible(positions.start), positions.stop))
            for spec, state in self._states.items()
            if isinstance(spec, KVSpec)
        )

"""What a model keeps between steps. Its layers declare that as specs, and a `Cache` allocates it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.kv_cache import CACHE_DTYPES, Heads, KVCache
from gpuffn.kernels.pages import Pages
from gpuffn.nn.layer import Layer
from gpuffn.nn.module import Module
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
        """Make its state, which has no blocks yet."""

    def pages(self, state: State) -> list[Pages]:
        """The memory in which the state keeps its blocks."""
        return []


class KVSpec(CacheSpec[KVCache]):
    """One attention layer's keys and values."""

    is_shared = False
    """A later layer reads them too."""

    def __init__(self, heads: Heads) -> None:
        self.heads = heads
        self.group = Group("windowed" if heads.window else "full", heads.window)

    def allocate(self, device: Device, context: int, dtype: str) -> KVCache:
        return KVCache(device, self.heads, dtype)

    def pages(self, state: KVCache) -> list[Pages]:
        return [state.pages]


def cache_specs(model: Module) -> list[CacheSpec[Any]]:
    """The specs that are attributes of a model's modules, each once, in the order of the layers."""
    attributes = (value for _, module in model.named_modules() for value in vars(module).values())
    return list(dict.fromkeys(value for value in attributes if isinstance(value, CacheSpec)))


class Cache:
    """The keys, values and recurrent states of a model's layers, for sequences of up to `context` tokens.

    It grows in blocks of 16 positions. `dtype` is that of the keys and values: "f16" or "q8_0".
    """

    def __init__(self, model: Module, context: int, dtype: str = "f16") -> None:
        self.context = checks.integer("context", context)
        dtype = checks.dtype("dtype", dtype, CACHE_DTYPES)
        layers = (module for _, module in model.named_modules() if isinstance(module, Layer))
        first = next(layers, None)
        if first is None:
            raise ArgumentError("model must have a layer of gf.nn")
        self.device = first.device
        self._states = {spec: spec.allocate(self.device, context, dtype) for spec in cache_specs(model)}
        self._pages: dict[Group, list[Pages]] = {}
        for spec, state in self._states.items():
            for pages in spec.pages(state):
                self._pages.setdefault(spec.group, []).append(pages)
        # A block must be in the same part of every layer of its group.
        for group_pages in self._pages.values():
            per_part = min(pages.per_part for pages in group_pages)
            for pages in group_pages:
                pages.per_part = per_part
        self.block_bytes = {group: sum(4 * pages.size for pages in each) for group, each in self._pages.items()}
        self.sizes = dict.fromkeys(self._pages, 0)
        """The number of blocks that each group has memory for."""
        self.lengths: dict[int, int] = {}
        """The number of tokens that `PagedBatch.of` has given to each sequence."""
        self.long_after = next((spec.long_after for spec in self._states if spec.long_after), None)

    def __getitem__(self, spec: CacheSpec[State]) -> State:
        if spec not in self._states:
            raise ArgumentError("batch must have the cache of this layer's model, got that of another")
        state: State = self._states[spec]
        return state

    @property
    def nbytes(self) -> int:
        """The size of its blocks on the device."""
        return sum(pages.nbytes for layers in self._pages.values() for pages in layers)

    def grow(self, group: Group, size: int) -> None:
        """Make room for `size` blocks. Graphs that were recorded on the old memory refuse to run."""
        for pages in self._pages[group]:
            pages.grow(size)
        self.sizes[group] = size

    def free(self) -> None:
        """Give up all of its blocks."""
        self.sizes = dict.fromkeys(self._pages, 0)
        self.lengths = {}
        for layers in self._pages.values():
            for pages in layers:
                pages.parts = []

    def parts(self, group: Group, tables: Iterable[Sequence[int]]) -> tuple[int, ...]:
        """The parts of a group's memory that hold the blocks of these tables. Each part fits one binding."""
        per_part = self._pages[group][0].per_part
        if self.sizes[group] <= per_part:
            return (0,)
        return tuple(sorted({block // per_part for table in tables for block in table}))

    def record_copy(self, recorder: CommandRecorder, group: Group, source: int, destination: int) -> None:
        """Copy one block to another, in every layer of a group."""
        for pages in self._pages[group]:
            recorder.move(pages.block(source), pages.block(destination))

    def has_overflowed(self, tables: Mapping[Group, Sequence[int]], positions: range) -> bool:
        """Whether a key or a value that these positions see was too large to be stored."""
        return any(
            state.has_overflowed(tables[spec.group], range(spec.group.first_visible(positions.start), positions.stop))
            for spec, state in self._states.items()
            if isinstance(spec, KVSpec)
        )

"""Hands a checkpoint's tensors to an architecture, checked, and uploads the matrices once all has been found right."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import Checkpoint, StoredTensor
from gpuffn.io.mix import target_format
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.operands import MAX_COLUMNS, chunks
from gpuffn.progress import progress_bar
from gpuffn.runtime.device import Device
from gpuffn.runtime.weight import WeightBuffer, repacks_on_device
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import RepackUse

_CACHED_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class Loader:
    """The tensors under one prefix. `loader["mlp"]` goes a level down."""

    checkpoint: Checkpoint
    device: Device
    quantize: Format | None
    precision: str
    prefix: str = ""
    # All levels share these three.
    targets: dict[str, Format] = field(default_factory=dict)
    """The dtype of each tensor that the model takes, for a file of it. What is never quantized is f32."""
    _used: set[str] = field(default_factory=set)
    _uploads: list[tuple[WeightBuffer, Sequence[StoredTensor]]] = field(default_factory=list)

    def __getitem__(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def ignore(self, *names: str) -> None:
        self._used.update(self.prefix + name for name in names)

    def stored(self, name: str, *shape: int | None) -> StoredTensor:
        """A tensor of this shape, in which None is any size."""
        origin = self.checkpoint.name
        if not self.has(name):
            raise FileError(f"{origin} lacks the tensor {self.prefix}{name}")
        found = self.checkpoint.tensors[self.prefix + name]
        if found.dtype not in FORMATS:
            raise UnsupportedError(
                f"{origin}: {found.name} has the dtype {found.dtype}, not one of {', '.join(FORMATS)}"
            )
        needed = tuple(got if size is None else size for size, got in itertools.zip_longest(shape, found.shape))
        if needed != found.shape or len(shape) != len(needed) or 0 in needed:
            raise FileError(f"{origin}: {found.name} has shape {found.shape}, and the settings call for {shape}")
        if needed[-1] > MAX_COLUMNS:
            raise UnsupportedError(
                f"{origin}: {found.name} has rows of {needed[-1]:,}, over the limit of {MAX_COLUMNS:,}"
            )
        self.ignore(name)
        return replace(found, role=self.prefix + name)

    def values(self, name: str, *shape: int) -> Array:
        """A small tensor as float32. A plan reads no data, and gets ones."""
        found = self.stored(name, *shape)
        self.targets[found.role] = FORMATS["f32"]
        return np.ones(shape, np.float32) if self.device.plans_only else found.floats().reshape(shape)

    def are_equal(self, *names: str) -> bool:
        """Of two matrices. A plan goes by their last rows alone, which is where a fine-tune's new tokens are."""
        first = self.stored(names[0], None, None)
        second, (rows, columns) = self.stored(names[1], *first.shape), first.shape
        step = min(rows, max(1, _CACHED_WEIGHTS // columns))
        for start, count in [(rows - step, step)] if self.device.plans_only else chunks(rows, step):
            if not np.array_equal(first.floats(start, start + count), second.floats(start, start + count)):
                return False
        return True

    def matrices(
        self, sources: Sequence[StoredTensor], is_head: bool = False, exact: bool = False
    ) -> list[WeightBuffer]:
        """Matrices whose outputs lie side by side, empty until `upload`. Neighbours of one dtype become one matrix."""
        weights = []
        for target, group in itertools.groupby(sources, lambda source: self._target(source, is_head, exact)):
            members = list(group)
            shape = sum(member.shape[0] for member in members), members[0].shape[1]
            weights.append(WeightBuffer(self.device, target, shape))
            self._uploads.append((weights[-1], members))
        return weights

    def matrix(
        self, name: str, rows: int | None, columns: int, is_head: bool = False, exact: bool = False
    ) -> WeightBuffer:
        return self.matrices([self.stored(f"{name}.weight", rows, columns)], is_head, exact)[0]

    def stacks(self, names: Sequence[str], shape: tuple[int, int, int]) -> list[Stack]:
        """Experts' weights that one kernel reads together, empty until `upload`."""
        sources = [self.stored(f"{name}.weight", *shape) for name in names]
        stacks = Stack.empty(self.device, [self._target(source) for source in sources], shape)
        for source, stack in zip(sources, stacks, strict=True):
            for index, buffer in enumerate(stack.buffers):
                self._uploads.append((buffer, [source.rows(index * stack.per_buffer * shape[1], buffer.shape[0])]))
        return stacks

    def sources(self) -> dict[WeightBuffer, Sequence[StoredTensor]]:
        """Whose rows each matrix has."""
        return dict(self._uploads)

    def _target(self, source: StoredTensor, is_head: bool = False, exact: bool = False) -> Format:
        target = FORMATS[source.dtype]
        if self.quantize and not exact:
            layers = self.checkpoint.settings.integer("num_hidden_layers", 32)
            target = target_format(self.quantize, target, source.role, source.shape[-1], layers, is_head)
        self.targets[source.role] = FORMATS["f32"] if exact else target
        return target

    def upload(self, progress: bool) -> None:
        """Fill the matrices, unless the checkpoint has a tensor that nothing asked for."""
        tensors = self.checkpoint.tensors
        if unused := [
            each.name for name, each in tensors.items() if name not in self._used and "rotary_emb" not in name
        ]:
            raise UnsupportedError(
                f"{self.checkpoint.name} has {len(unused)} tensors that its architecture does not implement, "
                f"such as {', '.join(unused[:3])}"
            )
        if self.device.plans_only:
            return
        title = f"Quantizing to {self.quantize.name}" if self.quantize else "Loading"
        with progress_bar(title, sum(math.prod(weight.shape) for weight, _ in self._uploads), progress) as advance:
            for weight, sources in self._uploads:
                is_repacked = repacks_on_device(self.device, weight.nbytes)
                with proven(self.device, RepackUse(weight.dtype)) if is_repacked else contextlib.nullcontext():
                    self._fill(weight, sources, advance)

    def _fill(self, weight: WeightBuffer, sources: Sequence[StoredTensor], advance: Callable[[int], object]) -> None:
        first = 0
        for source in sources:
            for rows in weight.fill(self._reader(source, weight.format), source.shape[0], first):
                advance(rows * weight.shape[1])
            first += source.shape[0]

    def _reader(self, source: StoredTensor, target: Format) -> Callable[[int, int], Array]:
        def read(start: int, stop: int) -> Array:
            try:
                if target.name == source.dtype:
                    return source.read_as(target, start, stop)
                # A slice for the GPU is far larger than the cache, in which quantizing is fastest.
                pieces = chunks(stop - start, max(1, _CACHED_WEIGHTS // source.shape[-1]))
                return np.concatenate([source.read_as(target, start + at, start + at + n) for at, n in pieces])
            except ArgumentError as error:
                raise FileError(f"{self.checkpoint.name}: {error}") from error

        return read

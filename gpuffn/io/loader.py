"""Fills a model that was built from its sizes with a checkpoint's tensors."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats.format import Format
from gpuffn.io.checkpoint import blaming
from gpuffn.io.matching import Match, Matching
from gpuffn.io.tensors import StoredTensor
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.operands import chunks
from gpuffn.nn.layer import Layer
from gpuffn.nn.module import Module, Parameter
from gpuffn.nn.placeholders import Kind, Placeholder, constant
from gpuffn.nn.trees import rebuilt
from gpuffn.progress import progress_bar
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.runtime.weight import WeightBuffer, repacks_on_device
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import RepackUse

M = TypeVar("M", bound=Module)
_CACHED_WEIGHTS = 1 << 19


class Placement(NamedTuple):
    """Which packed weights lie in the host's memory."""

    on_host: frozenset[str] = frozenset()
    staging: tuple[int, ...] = ()
    """The sizes of the buffers on the GPU through which a prompt reads them. They are all equal."""


_Stagings = Mapping[str, tuple[Memory, ...]]
"""The `staging` of each weight in the host's memory, by its name."""


class _Upload(NamedTuple):
    weight: WeightBuffer
    sources: Sequence[StoredTensor]
    """Their rows lie one after another in the weight."""


def _stored_values(match: Match) -> Array:
    return match.placeholder.combine([part.values() for part in match.parts])


def _stand_in_values(match: Match) -> Array:
    return constant(1.0, *match.placeholder.shape)


def _matrix(
    match: Match, device: Device, stagings: _Stagings, uploads: list[_Upload]
) -> WeightBuffer | tuple[WeightBuffer, ...]:
    """Neighbouring parts of one dtype become one packed weight."""
    weights = []
    for target, group in itertools.groupby(match.parts, lambda part: part.target):
        sources = [part.taken for part in group]
        shape = sum(source.shape[0] for source in sources), sources[0].shape[1]
        weights.append(WeightBuffer(device, target, shape, stagings.get(match.name)))
        uploads.append(_Upload(weights[-1], sources))
    return weights[0] if len(weights) == 1 else tuple(weights)


def _stacks(matches: Sequence[Match], device: Device, stagings: _Stagings, uploads: list[_Upload]) -> dict[str, Stack]:
    """One kernel reads a layer's stacks of one shape together, so they are cut between the same experts."""
    count, rows, columns = matches[0].placeholder.shape
    formats = [match.parts[0].target for match in matches]
    stacks = Stack.empty(device, formats, (count, rows, columns), [stagings.get(match.name) for match in matches])
    for match, stack in zip(matches, stacks, strict=True):
        for index, buffer in enumerate(stack.buffers):
            source = match.parts[0].taken.rows(index * stack.per_buffer * rows, buffer.shape[0])
            uploads.append(_Upload(buffer, [source]))
    return {match.name: stack for match, stack in zip(matches, stacks, strict=True)}


def _allocate(
    matches: Sequence[Match], device: Device, values: Callable[[Match], Array], placement: Placement
) -> tuple[dict[str, Any], list[_Upload]]:
    """Each weight by its name, and what must still be uploaded into the packed ones."""
    staging = tuple(Memory(device, device.allocate(size), size) for size in placement.staging)
    stagings = dict.fromkeys(placement.on_host, staging)
    weights: dict[str, Any] = {}
    uploads: list[_Upload] = []
    experts: dict[object, list[Match]] = {}
    for match in matches:
        kind = match.placeholder.kind
        if kind is Kind.PARAMETER:
            weights[match.name] = Parameter(values(match), device=device)
        elif kind is Kind.HOST_ARRAY:
            weights[match.name] = values(match)
        elif kind is Kind.EXPERTS:
            layer = match.name.rpartition(".")[0]
            experts.setdefault((layer, match.placeholder.shape), []).append(match)
        else:
            weights[match.name] = _matrix(match, device, stagings, uploads)
    for group in experts.values():
        weights |= _stacks(group, device, stagings, uploads)
    return weights, uploads


def _packed(weight: object) -> Sequence[WeightBuffer]:
    if isinstance(weight, Stack):
        return weight.buffers
    if isinstance(weight, WeightBuffer):
        return [weight]
    return weight if isinstance(weight, tuple) else []


def _read_as(source: StoredTensor, target: Format, start: int, stop: int) -> Array:
    if target.name == source.dtype:
        return source.read_as(target, start, stop)
    # A slice for the GPU is far larger than the processor's cache, in which quantizing is fastest.
    pieces = chunks(stop - start, max(1, _CACHED_WEIGHTS // source.shape[-1]))
    return np.concatenate([source.read_as(target, start + first, start + first + count) for first, count in pieces])


def _upload(upload: _Upload, advance: Callable[[int], object]) -> None:
    weight = upload.weight
    first = 0
    for source in upload.sources:
        for rows in weight.fill(functools.partial(_read_as, source, weight.format), source.shape[0], first):
            advance(rows * weight.shape[1])
        first += source.shape[0]


class Loader(Generic[M]):
    """It puts copies of a model on devices. Making one checks every tensor's name, shape and dtype, from the headers."""

    def __init__(self, sized: M, match: Callable[[Collection[str]], Matching], precision: str) -> None:
        """`match` takes the names of tied weights that must be kept apart."""
        self.sized = sized
        self._match = match
        self._precision = precision
        self.matching = match(())
        self.placement = Placement()

    def _placed(self, matching: Matching, weights: Mapping[str, Any], device: Device) -> M:
        def place(name: str, value: Any) -> Any:
            if isinstance(value, Placeholder):
                return weights[matching.owner(name)]
            if isinstance(value, Tensor):  # A constant that a constructor made is on the default device.
                return tensor(value.numpy(), value.dtype, device=device)
            if isinstance(value, Module):
                vars(value)["training"] = False
            if isinstance(value, Layer):
                vars(value).update(device=device, precision="exact" if value.exact else self._precision)
            return value

        return rebuilt(self.sized, place)

    def unfilled(self, device: Device) -> M:
        """The model with all of its memory and none of its values, for a device that only counts."""
        weights, _ = _allocate(self.matching.matches, device, _stand_in_values, self.placement)
        return self._placed(self.matching, weights, device)

    def buffer_sizes(self, device: Device) -> dict[str, list[int]]:
        """The bytes of each packed weight's buffers, in the order in which they are made. `device` only counts."""
        weights, _ = _allocate(self.matching.matches, device, _stand_in_values, Placement())
        sizes = {
            name: [part.storage.nbytes for each in _packed(weight) for part in each.parts]
            for name, weight in weights.items()
        }
        return {name: own for name, own in sizes.items() if own}

    def checked_matching(self) -> Matching:
        """The matching, once each stored copy of a tied weight has been compared with it in full."""
        differing = self.matching.differing_copies()
        return self._match(differing) if differing else self.matching

    def filled(self, device: Device, progress: bool) -> M:
        """The model with the checkpoint's values."""
        matching = self.checked_matching()
        title = f"Quantizing to {matching.quantize.name}" if matching.quantize else "Loading"
        with blaming(matching.origin):
            weights, uploads = _allocate(matching.matches, device, _stored_values, self.placement)
            with progress_bar(title, sum(math.prod(each.weight.shape) for each in uploads), progress) as advance:
                for upload in uploads:
                    with _repacking(upload.weight):
                        _upload(upload, advance)
        return self._placed(matching, weights, device)


def _repacking(weight: WeightBuffer) -> contextlib.AbstractContextManager[None]:
    if repacks_on_device(weight.device, weight.nbytes):
        return proven(weight.device, RepackUse(weight.dtype))
    return contextlib.nullcontext()

"""The norm of many gradients taken together, and scaling them down by it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuffn.kernels.operands import chunks, groups
from gpuffn.kernels.optim.slots import (
    aligned,
    most_slots,
    most_values,
    slots_for,
    workgroup_constants,
)
from gpuffn.runtime.bindings import Binding, Read, Write
from gpuffn.runtime.device import ALIGNMENT, Device
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.pipelines import free_bindings
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

TILE = 2048
_UNIT = ALIGNMENT // 4  # Each copy in a pack starts where a binding can.
_MOST_PACKED = 1 << 22  # Beside a larger gradient, two dispatches of its own cost less than a copy.

NORM = builtin("optim/norm.wgsl", {"partials": Read(), "norm": Write()}, {"count": "u32"}, checked=False)
SCALE = builtin(
    "optim/scale.wgsl",
    {"input": Read("float", optional=True), "output": Write(), "norm": Read()},
    {"count": "u32", "max_norm": "f32"},
    checked=False,
)


class _Batch(NamedTuple):
    """Gradients of one dtype that fit a dispatch, and the part of a pack that gets their copies."""

    grads: Sequence[Tensor]
    copies: Tensor | None

    @property
    def tiles(self) -> int:
        return sum([groups(grad.size, TILE) for grad in self.grads])


@functools.cache
def squares_kernel(slots: int) -> Kernel:
    bindings: dict[str, Binding] = {"partials": Write(), "copies": Write(optional=True)}
    bindings |= {f"grad{slot}": Read("float") for slot in range(slots)}
    params = ["tiles", *(f"size{slot}" for slot in range(slots))]
    return builtin("optim/squares.wgsl", bindings, dict.fromkeys(params, "u32"), checked=False)


@traced
def record_clip(recorder: CommandRecorder, grads: Sequence[Tensor], max_norm: float) -> list[Tensor]:
    """The norm, and then the clipped gradients in f32.

    The pass that takes the norm also copies the smaller gradients side by side into a pack, of which their results are
    views. Then one dispatch scales them all, and an optimizer reads them through one binding.
    """
    device = recorder.device
    results: dict[int, Tensor] = {}
    batches: list[_Batch] = []
    scalings: list[tuple[Tensor, Tensor]] = []
    for bundle in _bundles(device, grads):
        members = [grads[index] for index in bundle]
        if len(members) == 1:
            pack = None
            results[bundle[0]] = output = recorder.empty(members[0].shape)
            scalings.append((members[0], output))
        else:
            *starts, end = itertools.accumulate([aligned(grad.size, _UNIT) for grad in members], initial=0)
            pack = recorder.empty(end)
            results |= {
                index: pack.span(start, *grads[index].shape) for index, start in zip(bundle, starts, strict=True)
            }
            scalings.append((pack, pack))
        batches += _batches(device, members, pack)
    norm = _record_norm(recorder, batches)
    for input, output in scalings:
        record_scale(recorder, input, output, norm, max_norm)
    return [norm, *[results[index] for index in range(len(grads))]]


def record_norm(recorder: CommandRecorder, grads: Sequence[Tensor]) -> Tensor:
    """The norm alone, for those who then scale their gradients in place."""
    batches = []
    for bundle in _bundles(recorder.device, grads):
        batches += _batches(recorder.device, [grads[index] for index in bundle], None)
    return _record_norm(recorder, batches)


def record_scale(recorder: CommandRecorder, input: Tensor, output: Tensor, norm: Tensor, max_norm: float) -> None:
    """Scale `input` by what brings `norm` down to `max_norm`. It may be the output itself."""
    for first, count in chunks(output.size, most_values(recorder.device)):
        SCALE.record(
            recorder,
            groups(count, TILE),
            label="clip",
            constants=workgroup_constants(recorder.device),
            input=None if input is output else input.span(first, count),
            output=output.span(first, count),
            norm=norm,
            count=count,
            max_norm=max_norm,
        )


def _bundles(device: Device, grads: Sequence[Tensor]) -> list[list[int]]:
    """The indices of gradients that fit one pack. A large gradient is a bundle by itself."""
    bundles: list[list[int]] = []
    capacity = most_values(device)
    left = -1
    for size, index in sorted([(grad.size, index) for index, grad in enumerate(grads)]):
        needed = aligned(size, _UNIT)
        if needed > left or size > _MOST_PACKED:
            bundles.append([])
            left = capacity
        bundles[-1].append(index)
        left -= needed
    # Neighbours of one dtype can share a dispatch.
    return [sorted(bundle, key=lambda index: grads[index].dtype) for bundle in bundles]


def _most_slots(device: Device, copies: bool) -> int:
    # The other parameters are the number of tiles, the grid's width and the starts of the two results.
    return most_slots(free_bindings(device) - (2 if copies else 1), 4)


def _batches(device: Device, bundle: Sequence[Tensor], pack: Tensor | None) -> list[_Batch]:
    if len(bundle) == 1:
        return [_Batch([bundle[0].span(*chunk)], None) for chunk in chunks(bundle[0].size, most_values(device))]
    batches = []
    start = 0
    for _, same in itertools.groupby(bundle, lambda grad: grad.dtype):
        grads = list(same)
        for first, count in chunks(len(grads), _most_slots(device, pack is not None)):
            taken = grads[first : first + count]
            size = sum([aligned(grad.size, _UNIT) for grad in taken])
            batches.append(_Batch(taken, None if pack is None else pack.span(start, size)))
            start += size
    return batches


def _record_norm(recorder: CommandRecorder, batches: Sequence[_Batch]) -> Tensor:
    device = recorder.device
    constants = workgroup_constants(device)
    *starts, end = itertools.accumulate([batch.tiles for batch in batches], initial=0)
    partials = recorder.empty(end)
    for batch, start in zip(batches, starts, strict=True):
        slots = slots_for(len(batch.grads), _most_slots(device, batch.copies is not None))
        grads = [*batch.grads, *[batch.grads[0].span(0, 0)] * (slots - len(batch.grads))]
        arguments: dict[str, Any] = {f"grad{slot}": grad for slot, grad in enumerate(grads)}
        arguments |= {f"size{slot}": grad.size for slot, grad in enumerate(grads)}
        tiles = batch.tiles
        squares_kernel(slots).record(
            recorder,
            tiles,
            label="grad_squares",
            constants=constants,
            template={"slots": slots},
            partials=partials.span(start, tiles),
            copies=batch.copies,
            tiles=tiles,
            **arguments,
        )
    norm = recorder.empty(())
    NORM.record(recorder, 1, label="grad_norm", partials=partials, norm=norm, count=end)
    return norm

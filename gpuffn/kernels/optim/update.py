"""One step of an optimizer over many parameters, in place."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuffn.kernels.optim.slots import most_slots, most_values, slots_for, workgroup_constants
from gpuffn.kernels.optim.state import Piece, Shard, shards_for
from gpuffn.runtime.bindings import Binding, Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.pipelines import free_bindings
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

STATE_ARRAYS = {"adamw": 2, "rprop": 2, "sgd": 1}
"""For each rule in shaders/optim, how many arrays it keeps for a parameter."""
_PARAMS = ("first_tile", "tiles", "first_piece", "taken")
_MASK_BITS = 32
_VALUE_COST = 128  # In multiply-adds. By default a dispatch would be charged for the whole of its shard.


class _Update(NamedTuple):
    """Of one piece, which is its shard's `number`-th."""

    number: int
    piece: Piece
    values: Tensor
    grad: Tensor


@functools.cache
def update_kernel(slots: int, packed: bool) -> Kernel:
    """With `packed` the gradients lie in one buffer, and need no binding each."""
    bindings: dict[str, Binding] = {"state": Write("u32")} | {f"values{slot}": Write() for slot in range(slots)}
    params = list(_PARAMS)
    if packed:
        bindings["grads"] = Read("float")
        params += [f"offset{slot}" for slot in range(slots)]
    else:
        bindings |= {f"grad{slot}": Read("float") for slot in range(slots)}
    return builtin("optim/update.wgsl", bindings, dict.fromkeys(params, "u32"), checked=False)


def state_shards(device: Device, rule: str, params: Sequence[Tensor]) -> tuple[Shard, ...]:
    return shards_for(tuple([param.size for param in params]), STATE_ARRAYS[rule], most_values(device))


@traced
def record_update(
    recorder: CommandRecorder,
    rule: str,
    params: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    states: Sequence[Tensor],
) -> None:
    """`states` has a tensor for each of the `state_shards`. No gradient may share memory with a parameter."""
    for shard, state in zip(state_shards(recorder.device, rule, params), states, strict=True):
        by_dtype: dict[str, list[_Update]] = {}
        for number, piece in enumerate(shard.pieces):
            values = params[piece.param]
            if (grad := grads[piece.param]) is None:
                continue
            if piece.size < values.size:
                values = values.span(piece.first, piece.size)
                grad = grad.span(piece.first, piece.size)
            by_dtype.setdefault(grad.dtype, []).append(_Update(number, piece, values, grad))
        for updates in by_dtype.values():
            while updates:
                done = _record_first_few(recorder, rule, updates, state)
                del updates[:done]


def _most_slots(device: Device, packed: bool) -> int:
    bindings = free_bindings(device) - 1  # One is the state's.
    others = len(_PARAMS) + 2  # These are the state's start and the grid's width.
    return most_slots(bindings - 1, others + 1) if packed else most_slots(bindings // 2, others)


def _covering(updates: Sequence[_Update]) -> Tensor:
    """A view that includes all their gradients, which share their memory."""
    start = min([each.grad.start for each in updates])
    end = max([each.grad.start + each.grad.size for each in updates])
    return Tensor(updates[0].grad.memory, (end - start,), updates[0].grad.dtype, start)


def _record_first_few(recorder: CommandRecorder, rule: str, updates: Sequence[_Update], state: Tensor) -> int:
    """Record as many as fit one dispatch, and return their number."""
    device = recorder.device
    first = updates[0]
    near = [each for each in updates[:_MASK_BITS] if each.number - first.number < _MASK_BITS]
    separate = near[: _most_slots(device, packed=False)]
    sharing = list(itertools.takewhile(lambda each: each.grad.memory is first.grad.memory, near))
    sharing = sharing[: _most_slots(device, packed=True)]
    packed = len(sharing) > len(separate) and _covering(sharing).nbytes <= device.span_bytes
    taken = sharing if packed else separate
    slots = slots_for(len(taken), _most_slots(device, packed))

    empty_slots = slots - len(taken)
    values = [each.values for each in taken] + [recorder.empty(0) for _ in range(empty_slots)]
    grads = [each.grad for each in taken] + [first.grad] * empty_slots
    arguments: dict[str, Any] = {f"values{slot}": each for slot, each in enumerate(values)}
    if packed:
        arguments["grads"] = covering = _covering(taken)
        arguments |= {f"offset{slot}": grad.start - covering.start for slot, grad in enumerate(grads)}
    else:
        arguments |= {f"grad{slot}": grad for slot, grad in enumerate(grads)}
    tiles = taken[-1].piece.tiles.stop - first.piece.tiles.start
    update_kernel(slots, packed).record(
        recorder,
        tiles,
        label=rule,
        constants=workgroup_constants(device),
        template={"rule": rule, "arrays": STATE_ARRAYS[rule], "slots": slots, "packed": packed},
        cost=sum([each.piece.size for each in taken]) * _VALUE_COST,
        state=state,
        first_tile=first.piece.tiles.start,
        tiles=tiles,
        first_piece=first.number,
        taken=sum([1 << (each.number - first.number) for each in taken]),
        **arguments,
    )
    return len(taken)

"""Gated DeltaNet's recurrence: a short convolution, then the delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpuffn.kernels.operands import groups, row_chunks, row_span
from gpuffn.kernels.positions import Positions
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, zeros

_SHARED = {"projections": Read(), "positions": Read("u32", quads=True), "output": Write()}
_PARAMS = dict.fromkeys(["tokens", "sequence_tokens", "channels", "stride", "first_unit", "units"], "u32")
CONVOLUTION = builtin("delta_net/convolution.wgsl", _SHARED | {"weights": Read(), "state": Write()}, _PARAMS)
RULE = builtin(
    "delta_net/rule.wgsl",
    _SHARED | {"mixed": Read(quads=True), "rates": Read(), "state": Write(quads=True)},
    _PARAMS | dict.fromkeys(["key_heads", "value_heads", "value_size"], "u32"),
)


@dataclass(frozen=True)
class DeltaRule:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled_heads: bool
    """Value heads use key heads 0, 1, 0, 1 and not 0, 0, 1, 1."""
    convolution: Tensor
    """[channels, taps], where the channels are Q, K and V."""
    rates: Tensor
    """[2, value heads]: A, which is negative, and the step size's bias."""


class RecurrentState:
    """Unlike a cache it cannot be wound back, so each slot also keeps one earlier copy."""

    def __init__(self, device: Device, rule: DeltaRule, slots: int) -> None:
        channels, taps = rule.convolution.shape
        shapes = (slots, channels, taps - 1), (slots, rule.value_heads, rule.key_size * rule.value_size)
        self.arrays = [zeros(shape, device=device) for shape in shapes]
        self._snapshots = [zeros(shape, device=device) for shape in shapes]
        self.nbytes = 2 * sum(array.nbytes for array in self.arrays)

    def record_snapshot(self, recorder: CommandRecorder, slot: int, restore: bool) -> None:
        for pair in zip(self.arrays, self._snapshots, strict=True):
            live, kept = (row_span(array, slot, 1, array.size // array.shape[0]) for array in pair)
            recorder.copy(*((kept, live) if restore else (live, kept)))


def _parts(array: Tensor, slots: range) -> Iterator[dict[str, Any]]:
    _, per_slot, size = array.shape
    for first, count in row_chunks(array.device, len(slots) * per_slot, size):
        unit = slots.start * per_slot + first
        yield {"state": row_span(array, unit, count, size), "first_unit": unit, "units": count}


def record_delta_net(
    recorder: CommandRecorder, projections: Tensor, positions: Positions, rule: DeltaRule, state: RecurrentState
) -> Tensor:
    """A row of `projections` is Q, K, V, and each value head's β and step size. Gives [tokens, heads, value size]."""
    channels, taps = rule.convolution.shape
    mixed, output = (
        recorder.empty((positions.tokens, channels)),
        recorder.empty((positions.tokens, rule.value_heads, rule.value_size)),
    )
    shared: dict[str, Any] = {"projections": projections, "positions": positions.table, "stride": projections.shape[-1]}
    shared |= {"tokens": positions.tokens, "sequence_tokens": positions.sequence_tokens, "channels": channels}
    for part in _parts(state.arrays[0], positions.slots):
        workgroups = groups(positions.sequences * channels, 64)
        CONVOLUTION.record(
            recorder, workgroups, template={"taps": taps}, **shared, **part, weights=rule.convolution, output=mixed
        )
    for part in _parts(state.arrays[1], positions.slots):
        RULE.record(
            recorder,
            positions.sequences * rule.value_heads * groups(rule.value_size, 32),
            label="delta_rule",
            cost=6 * output.size * rule.key_size,
            template={"key_size": rule.key_size, "tiled_heads": rule.tiled_heads},
            **shared,
            **part,
            mixed=mixed,
            rates=rule.rates,
            output=output,
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            value_size=rule.value_size,
        )
    return output

"""Gated DeltaNet's recurrence: a short convolution, then the delta rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import chunks, groups, power_of_two, row_span
from gpuffn.kernels.pages import Pages
from gpuffn.kernels.positions import Positions
from gpuffn.kernels.schedules import can_shuffle
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

_SHARED = {"projections": Read(), "sequences": Read("u32", quads=True), "output": Write()}
_PARAMS = dict.fromkeys(["sequence_count", "channels", "stride", "first_unit", "units"], "u32")
CONVOLUTION = builtin("delta_net/convolution.wgsl", _SHARED | {"weights": Read(), "state": Write()}, _PARAMS)
RULE = builtin(
    "delta_net/rule.wgsl",
    _SHARED | {"mixed": Read(quads=True), "rates": Read(), "state": Write(quads=True)},
    _PARAMS | dict.fromkeys(["key_heads", "value_heads", "value_size"], "u32"),
)
_LANE_KEYS = 32  # of a column of the state, that a GPU's invocation keeps in registers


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
    """The convolution's last inputs, and the delta rule's matrices. A block of each is the state of one sequence."""

    def __init__(self, device: Device, convolution_size: int, matrices_size: int) -> None:
        self.pages = [Pages(device, convolution_size, "f32"), Pages(device, matrices_size, "f32")]


def _parts(pages: Pages, unit_size: int) -> Iterator[dict[str, Any]]:
    """A unit is one channel or one head of one state."""
    for index, part in enumerate(pages.parts):
        start = index * pages.per_part * pages.size // unit_size
        for first, count in chunks(part.size // unit_size, pages.device.span_bytes // (4 * unit_size)):
            yield {"state": row_span(part, first, count, unit_size), "first_unit": start + first, "units": count}


def record_delta_net(
    recorder: CommandRecorder, projections: Tensor, positions: Positions, rule: DeltaRule, state: RecurrentState
) -> Tensor:
    """A row of `projections` is Q, K, V, and each value head's β and step size. Gives [tokens, heads, value size]."""
    (channels, taps), (tokens, stride) = rule.convolution.shape, projections.shape
    mixed, output = recorder.empty((tokens, channels)), recorder.empty((tokens, rule.value_heads, rule.value_size))
    sequences = positions.sequences.shape[0]
    shared: dict[str, Any] = {"projections": projections, "stride": stride, "channels": channels}
    shared |= {"sequences": positions.sequences, "sequence_count": sequences}
    is_cooperative = family_of(recorder.device).cooperative
    template = {"taps": taps, "loads": 8 if is_cooperative else 1}
    for part in _parts(state.pages[0], taps - 1):
        workgroups = groups(sequences * channels, 64)
        CONVOLUTION.record(
            recorder, workgroups, template=template, **shared, **part, weights=rule.convolution, output=mixed
        )
    lanes = power_of_two(groups(rule.key_size, _LANE_KEYS)) if is_cooperative else 1
    template = {"key_size": rule.key_size, "tiled_heads": rule.tiled_heads, "lanes": lanes}
    template["subgroups"] = lanes > 1 and can_shuffle(recorder.device)
    for part in _parts(state.pages[1], rule.key_size * rule.value_size):
        RULE.record(
            recorder,
            sequences * rule.value_heads * groups(rule.value_size, 32),
            label="delta_rule",
            cost=6 * output.size * rule.key_size,
            template=template,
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

"""The forward pass of a mixture of experts, and the choice of its schedules.

Few pairs of a token and an expert are multiplied one by one, so that only the chosen experts are read. Many are sorted by
expert first, so that a tile of them shares one reading of the weights.
"""

from typing import NamedTuple

from gpuffn.formats.format import RUN
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.experts import Stack, record_stack_product
from gpuffn.kernels.experts_routing import (
    most_routed_tokens,
    record_grouping,
    record_mix,
    record_routing,
    record_sorted_rows,
)
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.operands import groups
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_PADDED_ROW = 2 * RUN  # A row of rounded activations takes at most the room of a multiple of this many values.


class Mixture(NamedTuple):
    """A layer's weights and options, which are the same for every token."""

    gate: Stack
    up: Stack
    down: Stack
    chosen: int
    gating: Epilogue
    """It ends the gate and up projections. Its bias is [experts, width, 2]."""
    renormalize: bool = True
    norm: Norm | None = None
    down_bias: Tensor | None = None
    scales: Tensor | None = None
    """A factor for each expert."""
    scale: float = 1.0
    """A factor for the whole sum."""


class Layout(NamedTuple):
    """All that the shaders of the forward pass depend on, beside the mixture's options."""

    gate_up: Schedule
    down: Schedule
    tile_size: int
    """It is 1 where the pairs are not sorted."""


def most_tokens(device: Device, mixture: Mixture) -> int:
    """The most tokens for which every tensor of a pass fits a binding."""
    experts, width, hidden = mixture.gate.shape
    row_bytes = 4 * _PADDED_ROW * groups(max(width, hidden), _PADDED_ROW)
    fitting = device.span_bytes // (mixture.chosen * row_bytes)
    return max(1, min(fitting, most_routed_tokens(device, experts, mixture.chosen)))


def routed_schedule(device: Device, problem: Problem, busy_experts: int) -> Schedule:
    """`problem` has the rows of one expert. A sum with routes is never split."""
    return choose_schedule(device, problem._replace(rows=busy_experts * problem.rows))._replace(splits=1)


def choose_layout(device: Device, problem: Problem, experts: int, chosen: int) -> Layout:
    """`problem` is that of one expert's gate and up projections over all the tokens, with the down one's dtype last."""
    gate_dtype, up_dtype, down_dtype = problem.dtypes
    pairs = problem.tokens * chosen
    expert_tokens = pairs // experts
    busy_experts = min(experts, pairs)
    widening = problem._replace(dtypes=(gate_dtype, up_dtype), expert_tokens=expert_tokens)
    narrowing = widening._replace(rows=problem.columns, columns=problem.rows, dtypes=(down_dtype,), gated=False)
    gate_up = routed_schedule(device, widening, busy_experts)
    down = routed_schedule(device, narrowing, busy_experts)
    is_sorted = expert_tokens > 1 or problem.stage is Stage.PROMPT
    if not is_sorted:
        return Layout(gate_up, down, tile_size=1)
    if down.shader == "vector" and FORMATS[down_dtype].bits > 8:
        down = down._replace(rows=2)  # Four rows of such runs leave Intel no registers for the route.
    return Layout(gate_up, down, tile_size=min(gate_up.group_tokens, down.group_tokens))


@traced
def record_experts(
    recorder: CommandRecorder,
    x: Tensor,
    logits: Tensor,
    mixture: Mixture,
    layout: Layout,
    *,
    shared_output: Tensor | None = None,
    shared_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + scale · (Σ weight · expert(norm(x)) + shared_gate · shared_output), for up to `most_tokens`."""
    experts, width, hidden = mixture.gate.shape
    pairs = len(x) * mixture.chosen
    input = recorder.contiguous(x)
    routing = record_routing(recorder, logits, mixture.chosen, mixture.renormalize, mixture.scales)
    tiles = routing.choices
    grouping = None
    if layout.tile_size > 1:
        grouping = record_grouping(recorder, routing, experts, layout.tile_size)
        tiles = grouping.tiles
        input = record_sorted_rows(recorder, input, grouping)
    gated = record_stack_product(
        recorder,
        input,
        [mixture.gate, mixture.up],
        tiles,
        recorder.empty((pairs, width)),
        label="experts_ffn",
        schedule=layout.gate_up,
        epilogue=mixture.gating,
        norm=mixture.norm,
    )
    del input  # Its memory can hold the results.
    results = record_stack_product(
        recorder,
        gated,
        [mixture.down],
        tiles,
        recorder.empty((pairs, hidden)),
        label="experts_down",
        schedule=layout.down,
        epilogue=Epilogue(mixture.down_bias),
    )
    return record_mix(
        recorder,
        results,
        routing,
        grouping,
        mixture.scale,
        shared_output=shared_output,
        shared_gate=shared_gate,
        residual=residual,
    )

"""The backward pass of a mixture of experts whose weights are frozen.

It keeps nothing of the forward pass. It routes and sorts the tokens again, and works out the gate and up projections again.
Each pair's gradient is that for a weight of 1, until the sum over a token's pairs applies the weights.
"""

from typing import NamedTuple

from gpuffn.kernels.experts import Stack, record_stack_product, record_transposed_stack_product
from gpuffn.kernels.experts_forward import Mixture, routed_schedule
from gpuffn.kernels.experts_routing import (
    record_grouping,
    record_mix,
    record_routing,
    record_routing_backward,
    record_sorted_rows,
)
from gpuffn.kernels.matmul import Epilogue
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.transposed import routed_tile_tokens
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_LEAST_TILE = 32  # No transposed schedule on a GPU has fewer tokens, and all the products share their tiles.
GATING_BACKWARD = builtin(
    "experts/gating_backward.wgsl",
    {"tiles": Read("u32", quads=True), "grad_gated": Read(), "gate": Write(), "up": Write(), "grad_weights": Write()}
    | dict.fromkeys(["gate_up_bias", "down_bias", "grad_output"], Read(optional=True)),
    dict.fromkeys(["tile_count", "tile_size", "width", "hidden"], "u32") | {"alpha": "f32", "limit": "f32"},
)


class BackwardLayout(NamedTuple):
    """All that the shaders of the backward pass depend on, beside the mixture's options."""

    gate: Schedule
    up: Schedule
    transposed_gate: Schedule
    transposed_up: Schedule
    transposed_down: Schedule
    tile_size: int

    @property
    def schedules(self) -> list[Schedule]:
        return [self.gate, self.up, self.transposed_gate, self.transposed_up, self.transposed_down]


class Gradients(NamedTuple):
    input: Tensor
    logits: Tensor


def choose_backward_layout(device: Device, problem: Problem, experts: int, chosen: int) -> BackwardLayout:
    """The arguments are those of `choose_layout`. Only matrix units round a gradient, as in the other products."""
    gate_dtype, up_dtype, down_dtype = problem.dtypes
    width = problem.rows
    hidden = problem.columns
    pairs = problem.tokens * chosen
    precision = problem.precision if device.capabilities.prefers_matrices else "exact"

    def schedule(rows: int, columns: int, dtype: str, transposed: bool) -> Schedule:
        own = Problem(
            problem.tokens,
            rows,
            columns,
            (dtype,),
            gated=False,
            precision=precision,
            expert_tokens=max(_LEAST_TILE, pairs // experts),
            transposed=transposed,
        )
        return routed_schedule(device, own, busy_experts=min(experts, pairs))

    gate = schedule(width, hidden, gate_dtype, transposed=False)
    up = schedule(width, hidden, up_dtype, transposed=False)
    transposed_gate = schedule(hidden, width, gate_dtype, transposed=True)
    transposed_up = schedule(hidden, width, up_dtype, transposed=True)
    transposed_down = schedule(width, hidden, down_dtype, transposed=True)
    sizes = [routed_tile_tokens(device, each) for each in (transposed_gate, transposed_up, transposed_down)]
    tile_size = min(gate.group_tokens, up.group_tokens, *sizes)
    return BackwardLayout(gate, up, transposed_gate, transposed_up, transposed_down, tile_size)


def _record_gating_backward(
    recorder: CommandRecorder,
    mixture: Mixture,
    tiles: Tensor,
    tile_size: int,
    *,
    grad_output: Tensor,
    grad_gated: Tensor,
    gate: Tensor,
    up: Tensor,
) -> Tensor:
    """Replace `gate` and `up` by their gradients, and return that of each place's weight. All the rows are sorted."""
    pairs, width = gate.shape
    grad_weights = recorder.empty(pairs)
    GATING_BACKWARD.record(
        recorder,
        len(tiles) * tile_size,
        label="experts_gating_backward",
        cost=16 * gate.size,
        template={"activation": mixture.gating.activation},
        tiles=tiles,
        grad_gated=grad_gated,
        gate=gate,
        up=up,
        grad_weights=grad_weights,
        gate_up_bias=mixture.gating.bias,
        down_bias=mixture.down_bias,
        grad_output=None if mixture.down_bias is None else grad_output,
        tile_count=len(tiles),
        tile_size=tile_size,
        width=width,
        hidden=grad_output.shape[1],
        alpha=mixture.gating.alpha,
        limit=mixture.gating.limit or 0.0,
    )
    return grad_weights


@traced
def record_experts_backward(
    recorder: CommandRecorder,
    grad_output: Tensor,
    input: Tensor,
    logits: Tensor,
    mixture: Mixture,
    layout: BackwardLayout,
) -> Gradients:
    """The gradients of scale · Σ weight · expert(input). The norm is the caller's: `input` has been through it."""
    experts, width, hidden = mixture.gate.shape
    pairs = len(input) * mixture.chosen
    routing = record_routing(recorder, logits, mixture.chosen, mixture.renormalize, mixture.scales)
    grouping = record_grouping(recorder, routing, experts, layout.tile_size)
    tiles = grouping.tiles

    def project(rows: Tensor, stack: Stack, schedule: Schedule) -> Tensor:
        output = recorder.empty((pairs, width))
        return record_stack_product(
            recorder, rows, [stack], tiles, output, label="experts_gate_up", schedule=schedule, epilogue=Epilogue()
        )

    sorted_input = record_sorted_rows(recorder, recorder.contiguous(input), grouping)
    gate = project(sorted_input, mixture.gate, layout.gate)
    up = project(sorted_input, mixture.up, layout.up)
    del sorted_input  # Its memory can hold the next tensor of its size, as can that of those below.

    sorted_grad = record_sorted_rows(recorder, recorder.contiguous(grad_output), grouping)
    grad_gated = recorder.empty((pairs, width))
    record_transposed_stack_product(recorder, sorted_grad, mixture.down, tiles, grad_gated, layout.transposed_down)
    grad_weights = _record_gating_backward(
        recorder, mixture, tiles, layout.tile_size, grad_output=sorted_grad, grad_gated=grad_gated, gate=gate, up=up
    )
    del sorted_grad, grad_gated

    grad_pairs = recorder.empty((pairs, hidden))
    record_transposed_stack_product(recorder, gate, mixture.gate, tiles, grad_pairs, layout.transposed_gate)
    record_transposed_stack_product(recorder, up, mixture.up, tiles, grad_pairs, layout.transposed_up, accumulate=True)
    return Gradients(
        input=record_mix(recorder, grad_pairs, routing, grouping, mixture.scale),
        logits=record_routing_backward(
            recorder, grad_weights, logits, routing, grouping, renormalize=mixture.renormalize, scale=mixture.scale
        ),
    )

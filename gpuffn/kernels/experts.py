"""A mixture of experts: choosing them, the products with their weights, and the weighted sum.

A *pair* is a token with one of its experts. Few pairs are multiplied one by one, so that only the chosen experts are
read. Many are sorted by expert first, so that a *tile* of them shares one reading of the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.families import family_of
from gpuffn.kernels.gather import record_gather
from gpuffn.kernels.matmul import Epilogue, Norm, ending_settings, segments
from gpuffn.kernels.matmul_kernels import Activations, Ending, Routes, record_dispatches, record_rounding
from gpuffn.kernels.operands import chunks, groups, power_of_two
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.rmsnorm import record_rmsnorm_stats
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided, WeightBuffer, rows_in_a_binding

MAX_EXPERTS = 1024
_TILES = Write("u32", quads=True)
ROUTE = builtin(
    "experts/route.wgsl",
    {"logits": Read(), "scales": Read(optional=True), "tiles": _TILES, "weights": Write()},
    dict.fromkeys(["tokens", "count", "chosen", "summed"], "u32"),
)
GROUP = builtin(
    "experts/group.wgsl",
    {"choices": Read("u32", quads=True), "places": Write("u32"), "tokens": Write("u32"), "tiles": _TILES},
    dict.fromkeys(["pairs", "chosen", "tile_size"], "u32"),
)
MIX = builtin(
    "experts/mix.wgsl",
    {"results": Read(), "weights": Read(), "places": Read("u32", optional=True), "output": Write()}
    | dict.fromkeys(["shared_output", "shared_gate", "residual"], Read(optional=True)),
    dict.fromkeys(["tokens", "columns", "chosen"], "u32") | {"scale": "f32"},
)


@dataclass(frozen=True)
class Stack:
    """Weights of [experts, out, in]. Each buffer has the rows of `per_buffer` experts, one expert after another."""

    buffers: Sequence[WeightBuffer]
    per_buffer: int
    shape: tuple[int, int, int]

    @property
    def dtype(self) -> str:
        return self.buffers[0].dtype

    @classmethod
    def empty(cls, device: Device, formats: Sequence[Format], shape: tuple[int, int, int]) -> list["Stack"]:
        """One for each format, all cut between the same experts. A buffer that is over a binding has only one."""
        experts, rows, columns = shape
        most = max(1, min(rows_in_a_binding(device, format, columns) for format in formats) // rows)
        counts = [count for _, count in chunks(experts, most)]
        return [cls([WeightBuffer(device, each, (n * rows, columns)) for n in counts], most, shape) for each in formats]


class Routing(NamedTuple):
    choices: Tensor
    """u32 [pairs, 4]: a tile for each pair, of its expert, its index, and the index after that."""
    weights: Tensor
    """[tokens, chosen]"""


class Layout(NamedTuple):
    """All that the shaders of a layer's experts depend on, beside its options."""

    gate_up: Schedule
    down: Schedule
    tile_size: int
    """1 where the pairs are not sorted."""


def choose_layout(device: Device, problem: Problem, experts: int, chosen: int) -> Layout:
    """`problem` is that of one expert's gate and up projections over all the tokens, with the down one's dtype last."""
    share = problem.tokens * chosen // experts
    busy = min(experts, problem.tokens * chosen)
    gate_up = problem._replace(rows=busy * problem.rows, dtypes=problem.dtypes[:2], expert_tokens=share)
    down = gate_up._replace(rows=busy * problem.columns, columns=problem.rows, dtypes=problem.dtypes[2:], gated=False)
    first, second = (choose_schedule(device, each)._replace(splits=1) for each in (gate_up, down))
    is_sorted = share > 1 or problem.stage is Stage.PROMPT
    if second.shader == "vector" and is_sorted and FORMATS[problem.dtypes[2]].bits > 8:
        second = second._replace(rows=2)  # four rows of such runs leave Intel no registers for the route
    return Layout(first, second, min(first.group_tokens, second.group_tokens) if is_sorted else 1)


def record_routing(
    recorder: CommandRecorder, logits: Tensor, chosen: int, renormalize: bool = True, scales: Tensor | None = None
) -> Routing:
    """With `renormalize` the softmax is over the chosen experts, and otherwise over all. `scales` has one for each."""
    tokens, count = logits.shape
    routing = Routing(recorder.empty((tokens * chosen, 4), "u32"), recorder.empty((tokens, chosen)))
    ROUTE.record(
        recorder,
        tokens,
        label="experts_route",
        cost=8 * tokens * count * count,
        template={"experts": power_of_two(count), "size": 128 if family_of(recorder.device).cooperative else 32},
        logits=logits,
        scales=scales,
        tiles=routing.choices,
        weights=routing.weights,
        tokens=tokens,
        count=count,
        chosen=chosen,
        summed=chosen if renormalize else count,
    )
    return routing


def _record_grouping(recorder: CommandRecorder, routing: Routing, experts: int, size: int) -> list[Tensor]:
    """The tiles, each pair's place in the sorted order, and the token at each place."""
    pairs = routing.weights.size
    tiles = recorder.empty(((pairs + experts * (size - 1)) // size, 4), "u32")
    places, tokens = recorder.empty(pairs, "u32"), recorder.empty(pairs, "u32")
    GROUP.record(
        recorder,
        experts,
        label="experts_group",
        choices=routing.choices,
        places=places,
        tokens=tokens,
        tiles=tiles,
        pairs=pairs,
        chosen=routing.weights.shape[1],
        tile_size=size,
    )
    return [tiles, places, tokens]


def _record_product(
    recorder: CommandRecorder,
    label: str,
    schedule: Schedule,
    input: Tensor,
    stacks: Sequence[Stack],
    tiles: Tensor,
    pairs: int,
    epilogue: Epilogue,
    norm: Norm | None = None,
) -> Tensor:
    """[pairs, out]. `input` has a row for each pair, or for each token."""
    (_, rows, columns), per_buffer = stacks[0].shape, stacks[0].per_buffer
    output, inv_rms = recorder.empty((pairs, rows)), None
    if norm and not schedule.sums_squares:
        inv_rms = record_rmsnorm_stats(recorder, input, eps=norm.eps).inv_rms
    activations = Activations(Strided.of(input), norm.weight if norm else None, False)
    activations, inv_rms = record_rounding(recorder, label, schedule, activations, norm.eps if norm else 0.0, inv_rms)
    for index, weights in enumerate(zip(*(stack.buffers for stack in stacks), strict=True)):
        experts, column = weights[0].shape[0] // rows, 0
        for parts, (part_rows,) in segments(weights, epilogue.gated):
            width = part_rows // experts
            tensors = {"inv_rms": inv_rms, "output": output.span(column, output.size - column)}
            if epilogue.bias is not None:
                tensors["bias"] = epilogue.bias.span(len(stacks) * column, epilogue.bias.size - len(stacks) * column)
            ending = Ending(*ending_settings(epilogue, norm, rows), tensors)
            most = max(
                1, recorder.device.work_budget // (len(stacks) * width * columns * max(8, schedule.group_tokens))
            )
            for first, count in chunks(len(tiles), most):
                routes = Routes(tiles.span(4 * first, count, 4), index * per_buffer, experts, pairs // len(input))
                record_dispatches(recorder, label, schedule, activations, parts, [width], ending, routes)
            column += width
    return output


def record_experts(
    recorder: CommandRecorder,
    x: Tensor,
    routing: Routing,
    stacks: Sequence[Stack],
    layout: Layout,
    *,
    norm: Norm,
    gating: Epilogue,
    down_bias: Tensor | None = None,
    shared: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + scale · Σ weight · expert(norm(x)). `stacks` are the gate, up and down projections.

    `gating` ends the first two; its bias is [experts, width, 2]. `shared` is another expert's output, and its weight.
    Every tensor must fit a binding.
    """
    (tokens, chosen), pairs, tiles, places, input = (
        routing.weights.shape,
        routing.weights.size,
        routing.choices,
        None,
        x,
    )
    if layout.tile_size > 1:
        tiles, places, sources = _record_grouping(recorder, routing, stacks[0].shape[0], layout.tile_size)
        input = record_gather(recorder, x, sources, recorder.empty((pairs, x.shape[1])))
    h = _record_product(recorder, "experts_ffn", layout.gate_up, input, stacks[:2], tiles, pairs, gating, norm)
    del input  # its memory can hold the results
    results = _record_product(recorder, "experts_down", layout.down, h, stacks[2:], tiles, pairs, Epilogue(down_bias))
    output = recorder.empty(x.shape)
    MIX.record(
        recorder,
        groups(x.size, 64),
        label="experts_mix",
        results=results,
        weights=routing.weights,
        places=places,
        shared_output=shared and shared[0],
        shared_gate=shared and shared[1],
        residual=residual,
        output=output,
        tokens=tokens,
        columns=x.shape[1],
        chosen=chosen,
        scale=scale,
    )
    return output

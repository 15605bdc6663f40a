"""Stacks of experts' weights, and the products in which each tile of rows meets its own expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from gpuffn.formats.format import Format
from gpuffn.kernels.matmul import Epilogue, Norm, ending_settings, segments
from gpuffn.kernels.matmul_kernels import Activations, Ending, Routes, record_dispatches, record_rounding
from gpuffn.kernels.operands import chunks
from gpuffn.kernels.problem import VECTOR_BATCH, Schedule
from gpuffn.kernels.rmsnorm import record_rmsnorm_stats
from gpuffn.kernels.staging import Part, staged_pieces
from gpuffn.kernels.transposed import record_routed_transposed
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided, WeightBuffer, rows_in_a_binding

MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Stack:
    """Weights of [experts, out, in]. Each buffer has the rows of `per_buffer` experts, one expert after another."""

    buffers: Sequence[WeightBuffer]
    per_buffer: int
    shape: tuple[int, int, int]

    @property
    def dtype(self) -> str:
        return self.buffers[0].dtype

    @property
    def device(self) -> Device:
        return self.buffers[0].device

    @classmethod
    def empty(
        cls,
        device: Device,
        formats: Sequence[Format],
        shape: tuple[int, int, int],
        stagings: Sequence[tuple[Memory, ...] | None] = (),
    ) -> list["Stack"]:
        """A stack for each format, all cut between the same experts. An expert over a binding has its own buffer.

        `stagings` has the `staging` of each stack's buffers.
        """
        experts, rows, columns = shape
        fitting_rows = min(rows_in_a_binding(device, format, columns) for format in formats)
        per_buffer = max(1, fitting_rows // rows)
        stacks = []
        for format, staging in zip_longest(formats, stagings):
            buffers = [
                WeightBuffer(device, format, (count * rows, columns), staging)
                for _, count in chunks(experts, per_buffer)
            ]
            stacks.append(cls(buffers, per_buffer, shape))
        return stacks

    def routes(self, tiles: Tensor, input_share: int = 1) -> Iterator[Routes]:
        """For each buffer, the routes that pick its own experts' tiles out of `tiles`."""
        for first, count in chunks(self.shape[0], self.per_buffer):
            yield Routes(tiles, first, count, input_share)


def _from(tensor: Tensor, start: int) -> Tensor:
    return tensor.span(start, tensor.size - start)


def _staged_experts(
    recorder: CommandRecorder, parts: list[Part], routes: Routes, rows: int
) -> Iterator[tuple[list[Part], Routes]]:
    """Experts of `rows` rows, a few at a time where they lie in the host's memory, and the routes to those."""
    for first, count, pieces in staged_pieces(recorder, parts, routes.experts * rows, rows):
        yield pieces, routes._replace(first_expert=routes.first_expert + first // rows, experts=count // rows)


def record_stack_product(
    recorder: CommandRecorder,
    input: Tensor,
    stacks: Sequence[Stack],
    tiles: Tensor,
    output: Tensor,
    *,
    label: str,
    schedule: Schedule,
    epilogue: Epilogue,
    norm: Norm | None = None,
) -> Tensor:
    """Multiply each tile's rows by its expert's weights. `stacks` are one stack, or a gate and an up projection.

    `output` has a row for each pair of a token and an expert. `input` has one for each pair, or one for each token.
    """
    experts, rows, columns = stacks[0].shape
    bias = None if epilogue.bias is None else recorder.contiguous(epilogue.bias)
    inv_rms = None
    if norm and not schedule.sums_squares:
        inv_rms = record_rmsnorm_stats(recorder, input, eps=norm.eps).inv_rms
    activations = Activations(Strided.of(input), norm.weight if norm else None, norm_offset=False)
    activations, inv_rms = record_rounding(recorder, label, schedule, activations, norm.eps if norm else 0.0, inv_rms)
    template, params = ending_settings(epilogue, norm, rows)
    is_staged = len(output) > experts  # Fewer pairs read less of the host's memory than a copy of every expert would.
    for index, routes in enumerate(stacks[0].routes(tiles, len(output) // len(input))):
        buffers = [stack.buffers[index] for stack in stacks]
        column = 0
        for parts, (part_rows,) in segments(buffers, epilogue.gated):
            width = part_rows // routes.experts
            tensors = {"inv_rms": inv_rms, "output": _from(output, column)}
            if bias is not None:
                tensors["bias"] = _from(bias, len(stacks) * column)
            ending = Ending(template, params, tensors)
            tile_work = len(stacks) * width * columns * max(VECTOR_BATCH, schedule.group_tokens)
            pieces = _staged_experts(recorder, parts, routes, width) if is_staged else [(parts, routes)]
            for own_parts, own_routes in pieces:
                for some in own_routes.within_budget(tile_work):
                    record_dispatches(recorder, label, schedule, activations, own_parts, [width], ending, some)
            column += width
    return output


def record_transposed_stack_product(
    recorder: CommandRecorder,
    input: Tensor,
    stack: Stack,
    tiles: Tensor,
    output: Tensor,
    schedule: Schedule,
    accumulate: bool = False,
) -> None:
    """The gradient of `record_stack_product` for its input, from [pairs, out] to [pairs, in]."""
    for buffer, routes in zip(stack.buffers, stack.routes(tiles), strict=True):
        for start, stop in pairwise([*buffer.boundaries, buffer.shape[0]]):
            terms = Strided.of(input)
            if len(buffer.boundaries) > 1:  # It has only one expert, whose sum goes on from one part to the next.
                terms = terms.columns(start, stop)
            adds = accumulate or start > 0
            record_routed_transposed(recorder, terms, buffer.rows(start, stop), output, adds, schedule, routes)

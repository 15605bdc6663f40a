"""Reductions over any axes of a contiguous tensor, in a fixed order. Each keeps those axes, with the size 1.

One dispatch leaves a total for each block of values, and where there are several blocks a second combines them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuffn.kernels.operands import chunks, room_of
from gpuffn.kernels.teams import TEAM_PARAMS, Teams, teams_for
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import Box, within
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

Fields = tuple[tuple[str, str], ...]
Tensors = dict[str, Tensor]

_LEAST_SOLO_BLOCK = 64
_MOST_SOLO_BLOCK = 1 << 14
_FIELDS: dict[str, Fields] = {
    "count": (("value", "i32"),),
    "any": (("value", "bool"),),
    "all": (("value", "bool"),),
    "argmax": (("key", "u32"), ("index", "i32")),
    "argmin": (("key", "u32"), ("index", "i32")),
    "moments": (("squares", "f32"), ("origin", "f32"), ("offset", "f32"), ("weight", "f32")),
    "tied_max": (("value", "f32"), ("ties", "i32")),
    "tied_min": (("value", "f32"), ("ties", "i32")),
    "exponentials": (("largest", "f32"), ("sum", "f32")),
    "dot": (("products", "f32"), ("sum", "f32")),
}
_PARAMS = dict.fromkeys([*TEAM_PARAMS, "first_row", "runs", "between", "run_length", "takes_root"], "u32")


class Reduction(NamedTuple):
    """One variant of the shader."""

    kind: str
    dtype: str
    """Of the values."""
    is_first: bool = True
    """It reads values, and not the totals of an earlier pass."""
    is_noisy: bool = False
    """It adds Gumbel noise to each value, from the Threefry key `stream`."""

    @property
    def fields(self) -> Fields:
        """The name and dtype of each part of a total."""
        return _FIELDS.get(self.kind, (("value", WGSL_TYPES[self.dtype]),))

    @property
    def template(self) -> dict[str, object]:
        fields = tuple((name, WGSL_TYPES[dtype]) for name, dtype in self.fields)
        return {"kind": self.kind, "type": WGSL_TYPES[self.dtype], "fields": fields, "is_first": self.is_first}


class Moments(NamedTuple):
    spread: Tensor
    """The variance or the standard deviation."""
    origin: Tensor
    """One of the values."""
    offset: Tensor
    """The mean less the origin. Apart, the two hold more digits than one f32."""


@functools.cache
def reduce_kernel(reduction: Reduction) -> Kernel:
    if not reduction.is_first:
        bindings = {f"earlier_{name}": Read(WGSL_TYPES[dtype]) for name, dtype in reduction.fields}
    elif reduction.kind == "dot":
        bindings = {"input": Read("float"), "other": Read("float")}
    else:
        bindings = {"input": Read(reduction.dtype)}
    bindings |= {f"total_{name}": Write(WGSL_TYPES[dtype]) for name, dtype in reduction.fields}
    params = _PARAMS | {"divisor": "f32"}
    if reduction.is_noisy:
        bindings["stream"] = Read("u32")
        params["first_draw"] = "u32"
    return builtin("tensor/reduce.wgsl", bindings, params)


def _within(tensors: Tensors, box: Box) -> Tensors:
    return {name: within(tensor, box) for name, tensor in tensors.items()}


def _record_pass(
    recorder: CommandRecorder, reduction: Reduction, teams: Teams, inputs: Tensors, totals: Tensors, **params: Any
) -> None:
    """Where the inputs are too large, they are cut along whichever axis of the totals is the first that is longer than 1."""
    outer, length, inner = next(iter(inputs.values())).shape
    blocks = teams.blocks(length)
    room = room_of(recorder.device)

    def record(own_inputs: Tensors, own_totals: Tensors, **changes: int) -> None:
        _record_pass(recorder, reduction, teams, own_inputs, own_totals, **params | changes)

    if outer * max(1, length) * inner <= room:
        workgroups, geometry = teams.launch(outer, length, inner)
        arguments: dict[str, Any] = {"runs": 1, "between": 1, "run_length": length} | geometry | params | inputs
        arguments |= {f"total_{name}": tensor for name, tensor in totals.items()}
        if reduction.is_noisy:
            arguments["first_draw"] = inputs["input"].start - arguments.pop("whole_start")
        template = reduction.template | teams.template
        reduce_kernel(reduction).record(recorder, workgroups, label=reduction.kind, template=template, **arguments)
    elif outer > 1:
        for piece in chunks(outer, max(1, room // (max(1, length) * inner))):
            record(_within(inputs, (piece, (0, length), (0, inner))), _within(totals, (piece, (0, blocks), (0, inner))))
    elif blocks > 1:
        for first, count in chunks(blocks, max(1, room // (teams.block * inner))):
            first_row = first * teams.block
            rows = first_row, min(count * teams.block, length - first_row)
            record(
                _within(inputs, ((0, 1), rows, (0, inner))),
                _within(totals, ((0, 1), (first, count), (0, inner))),
                first_row=first_row,
            )
    else:
        for piece in chunks(inner, room // max(1, length)):
            columns = _within(inputs, ((0, 1), (0, length), piece))
            copies = {name: recorder.contiguous(tensor) for name, tensor in columns.items()}
            record(copies, _within(totals, ((0, 1), (0, 1), piece)))


def _alternating(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The shape with neighbouring axes joined, so that kept and reduced ones alternate. The first and last are kept."""
    sizes = [1]
    for axis, size in enumerate(shape):
        is_reduced = len(sizes) % 2 == 0
        if size == 1 or is_reduced == (axis in axes):
            sizes[-1] *= size
        else:
            sizes.append(size)
    if len(sizes) == 1:
        return [*sizes, 1, 1]
    return sizes if len(sizes) % 2 else [*sizes, 1]


def _record(
    recorder: CommandRecorder,
    reduction: Reduction,
    inputs: Tensors,
    axes: Sequence[int],
    divisor: float = 1.0,
    takes_root: bool = False,
    stream: Tensor | None = None,
) -> Tensors:
    """The totals, by field. Each pass takes the last of the axes that are left."""
    shape = next(iter(inputs.values())).shape
    sizes = _alternating(shape, axes)
    while True:
        # The last reduced axis has `length`. Before it come a kept axis, `between`, and perhaps another reduced one.
        *leading, between, length, inner = sizes
        params: dict[str, Any] = {"first_row": 0, "divisor": 1.0, "takes_root": 0}
        if reduction.is_noisy:
            params |= {"stream": stream, "whole_start": inputs["input"].start}
        if leading and not reduction.is_first and 0 < math.prod(sizes) <= room_of(recorder.device):
            # A later pass has little to read, so it takes that other axis too: `runs` runs of `length` rows.
            *leading, before, runs = leading
            params |= {"runs": runs, "between": between, "run_length": length}
            between *= before
            length *= runs
        outer = math.prod(leading) * between
        # Alone, the invocations of both passes walk equally far.
        solo_block = max(_LEAST_SOLO_BLOCK, math.isqrt(length) + 1 if reduction.is_first else length)
        kind = "noisy" if reduction.is_noisy else reduction.kind
        teams = teams_for(recorder.device, kind, outer, length, inner, min(solo_block, _MOST_SOLO_BLOCK))
        blocks = teams.blocks(length)
        is_last = blocks == 1 and not leading
        if is_last:
            params |= {"divisor": float(divisor), "takes_root": int(takes_root)}
        totals = {name: recorder.empty((outer, blocks, inner), dtype) for name, dtype in reduction.fields}
        inputs = {name: tensor.span(0, outer, length, inner) for name, tensor in inputs.items()}
        _record_pass(recorder, reduction, teams, inputs, totals, **params)
        if is_last:
            kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
            return {name: tensor.span(0, *kept) for name, tensor in totals.items()}
        reduction = Reduction(reduction.kind, WGSL_TYPES[reduction.dtype], is_first=False)
        inputs = {f"earlier_{name}": tensor for name, tensor in totals.items()}
        sizes = [*leading, between, blocks, inner] if blocks > 1 else [*leading, between * inner]


@traced
def record_reduce(
    recorder: CommandRecorder, kind: str, input: Tensor, axes: Sequence[int] = (1,), divisor: float = 1.0
) -> Tensor:
    """The "sum", "prod", "max" or "min", in f32, i32 or u32. A sum of floats is divided by `divisor`.

    "count", "any" and "all" are of the values that are not zero. "argmax" and "argmin" take one axis.
    """
    if input.dtype == "bool":  # Its words are those of an i32.
        input = Tensor(input.memory, input.shape, "i32", input.start)
    totals = _record(recorder, Reduction(kind, input.dtype), {"input": input}, axes, divisor)
    return totals["index" if kind.startswith("arg") else "value"]


@traced
def record_noisy_argmax(recorder: CommandRecorder, input: Tensor, stream: Tensor) -> Tensor:
    """Along the last axis, after each value has had Gumbel noise added, which is drawn from its own index."""
    reduction = Reduction("argmax", input.dtype, is_noisy=True)
    return _record(recorder, reduction, {"input": input}, [input.ndim - 1], stream=stream)["index"]


@traced
def record_moments(
    recorder: CommandRecorder, input: Tensor, axes: Sequence[int], divisor: float, takes_root: bool = False
) -> Moments:
    """The mean of floats, and the sum of their squared deviations over `divisor`, from one reading."""
    totals = _record(recorder, Reduction("moments", input.dtype), {"input": input}, axes, divisor, takes_root)
    return Moments(totals["squares"], totals["origin"], totals["offset"])


@traced
def record_tied_extreme(
    recorder: CommandRecorder, kind: str, input: Tensor, axes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The "max" or "min" of floats, and how many of them equal it."""
    totals = _record(recorder, Reduction(f"tied_{kind}", input.dtype), {"input": input}, axes)
    return totals["value"], totals["ties"]


@traced
def record_exponentials(recorder: CommandRecorder, input: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The largest of some floats, and the sum of exp(input − largest)."""
    totals = _record(recorder, Reduction("exponentials", input.dtype), {"input": input}, axes)
    return totals["largest"], totals["sum"]


def record_dot(recorder: CommandRecorder, input: Tensor, other: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The sums of input · other and of input, which are floats of one shape."""
    totals = _record(recorder, Reduction("dot", "f32"), {"input": input, "other": other}, axes)
    return totals["products"], totals["sum"]


def record_column_sum(recorder: CommandRecorder, values: Tensor) -> Tensor:
    """Over all the leading axes."""
    return record_reduce(recorder, "sum", values, range(values.ndim - 1)).span(0, values.shape[-1])


def record_two_column_sums(recorder: CommandRecorder, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of two f32 matrices of one shape, in the same dispatches."""
    inputs = {"earlier_products": first, "earlier_sum": second}
    totals = _record(recorder, Reduction("dot", "f32", is_first=False), inputs, [0])
    return totals["products"].span(0, first.shape[1]), totals["sum"].span(0, first.shape[1])

"""Recording any elementwise op, and the copies that WebGPU's own cannot make."""

import functools
import re
import struct
from collections.abc import Sequence

from gpuffn.errors import ArgumentError
from gpuffn.runtime import binding_layout
from gpuffn.runtime.commands import Dispatch
from gpuffn.runtime.formula_kernel import dispatch_for, formula_cost
from gpuffn.runtime.formulas import WGSL_TYPES as WGSL_TYPES
from gpuffn.runtime.formulas import Operand, Step, View, fewest_axes, interned
from gpuffn.runtime.recording import Recording
from gpuffn.runtime.strides import boxes, collapsed, covering, within
from gpuffn.runtime.tensor import Tensor, require_device
from gpuffn.runtime.tracing import traced

Number = int | float
_NAMES = "abc"
_QUAD_BYTES = 16
_ROOM_FOR_STEPS = 13  # A piece of a large op leaves room in its submit for a chain of this length.


@functools.cache
def _words_of(expression: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", expression))


def number_bits(number: Number) -> bytes:
    return struct.pack("<f", number) if isinstance(number, float) else struct.pack("<I", number % 2**32)


def _dtype_of(number: Number) -> str:
    if isinstance(number, float):
        return "f32"
    return "i32" if number < 2**31 else "u32"


def _record_piece(recorder: Recording, label: str, step: Step, numbers: int, tensors: Sequence[Tensor]) -> None:
    """Record one dispatch, which writes the last of the tensors."""
    ranges = []
    views = []
    for tensor in tensors:
        cover, lead = covering(tensor)
        bound, start = binding_layout.tensor_range(label, cover, _QUAD_BYTES)
        ranges.append(bound)
        views.append(View(tensor.dtype, start + lead, fewest_axes(tensor.shape, tensor.strides)))
    output = tensors[-1]
    stores = ((len(views) - 1, 0),)
    formula = interned(
        label=label,
        count=output.size,
        views=tuple(views),
        numbers=numbers,
        steps=(step,),
        stores=stores,
        owns_its_words=output.owns_its_words,
    )
    found = dispatch_for(recorder.device, formula)
    assert found
    recorder.commands.append(
        Dispatch(label, found.pipeline, found.layout, tuple(ranges), found.params, found.grid, found.cost, formula)
    )


@traced
def _record_without_numbers(
    recorder: Recording,
    label: str,
    expression: str,
    output: Tensor,
    compute_type: str | None,
    *operands: Tensor | str,
) -> None:
    """A number is given by its dtype alone, and is left out of the parameters. So one trace serves all its values."""
    inputs: dict[str, Tensor] = {}
    numbers = 0
    sources = []
    for name, each in zip(_NAMES, operands, strict=False):
        if not isinstance(each, Tensor):
            sources.append(Operand(name, "number", numbers, each, compute_type or each))
            numbers += 1
        elif name in _words_of(expression):  # A slope may ignore an operand, which a chain then need not store.
            sources.append(Operand(name, "view", len(inputs), each.dtype, compute_type or WGSL_TYPES[each.dtype]))
            inputs[name] = each
    if output.dtype == "bool":
        expression = f"bool({expression})"
    step = Step(expression, tuple(sources), output.dtype)

    for name, tensor in inputs.items():
        require_device(name, tensor.device, recorder.device)
        if tensor.memory.storage is output.memory.storage:
            raise ArgumentError(f"output is written, so it must not share memory with {name}")
        recorder.use(name, tensor, False)
    require_device("output", output.device, recorder.device)
    recorder.use("output", output, True)
    whole = collapsed([*inputs.values(), output])
    most_elements = recorder.device.work_budget // formula_cost(1, _ROOM_FOR_STEPS)
    pieces = list(boxes(whole, most_elements))
    for box in pieces:
        views = whole if len(pieces) == 1 else [within(view, box) for view in whole]
        _record_piece(recorder, label, step, numbers, views)


def record_elementwise(
    recorder: Recording,
    label: str,
    expression: str,
    operands: Sequence[Tensor | Number],
    output: Tensor,
    compute_type: str | None = None,
) -> Tensor:
    """output = `expression`, which is WGSL in `a`, `b` and `c`. Tensors have the output's shape, and any strides.

    The operands are first converted to `compute_type`, if there is one.
    """
    if not output.size:
        return output
    numbers = b"".join([number_bits(each) for each in operands if not isinstance(each, Tensor)])
    kinds = [each if isinstance(each, Tensor) else _dtype_of(each) for each in operands]
    with recorder.atomically():
        first = len(recorder.commands)
        _record_without_numbers(recorder, label, expression, output, compute_type, *kinds)
        if numbers:
            for dispatch in recorder.commands[first:]:
                assert isinstance(dispatch, Dispatch)
                dispatch.params = numbers + dispatch.params
    return output

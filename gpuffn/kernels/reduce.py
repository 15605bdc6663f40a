"""Sums, products, maxima and minima over the middle axis of [outer, length, inner], in a fixed order."""

import functools
from typing import Any

from gpuffn.kernels.operands import chunks, groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import within
from gpuffn.runtime.tensor import Tensor

_BLOCK = 64  # values for an invocation


@functools.cache
def reduce_kernel(dtype: str) -> Kernel:
    bindings = {"input": Read(dtype), "output": Write(WGSL_TYPES[dtype])}
    return builtin("tensor/reduce.wgsl", bindings, dict.fromkeys(["count", "length", "blocks", "inner"], "u32"))


def _record_pass(recorder: CommandRecorder, kind: str, input: Tensor, output: Tensor) -> None:
    """Where the input is too large, it is cut along whichever axis is the first that is longer than 1."""
    device, (outer, length, inner), blocks = recorder.device, input.shape, output.shape[1]
    room = min(device.span_bytes // 4, device.work_budget // 16)
    if input.size <= room:
        template = {"kind": kind, "type": output.dtype}
        arguments: dict[str, Any] = {"count": output.size, "length": length, "blocks": blocks, "inner": inner}
        reduce_kernel(input.dtype).record(
            recorder, groups(output.size, 64), label=kind, template=template, input=input, output=output, **arguments
        )
    elif outer > 1:
        for piece in chunks(outer, max(1, room // (length * inner))):
            _record_pass(
                recorder, kind, *(within(each, (piece, (0, each.shape[1]), (0, inner))) for each in (input, output))
            )
    elif blocks > 1:
        for first, count in chunks(blocks, max(1, room // (_BLOCK * inner))):
            rows = first * _BLOCK, min(count * _BLOCK, length - first * _BLOCK)
            _record_pass(
                recorder,
                kind,
                within(input, ((0, 1), rows, (0, inner))),
                within(output, ((0, 1), (first, count), (0, inner))),
            )
    else:
        for piece in chunks(inner, room // length):
            columns = recorder.contiguous(within(input, ((0, 1), (0, length), piece)))
            _record_pass(recorder, kind, columns, within(output, ((0, 1), (0, 1), piece)))


def record_reduce(recorder: CommandRecorder, kind: str, input: Tensor) -> Tensor:
    """`kind` is "sum", "prod", "max" or "min". The result is [outer, 1, inner], and f16 gives f32."""
    outer, length, inner = input.shape
    output = recorder.empty((outer, max(1, groups(length, _BLOCK)), inner), WGSL_TYPES[input.dtype])
    _record_pass(recorder, kind, input, output)
    return output if output.shape[1] == 1 else record_reduce(recorder, kind, output)


def record_column_sum(recorder: CommandRecorder, values: Tensor) -> Tensor:
    """Over all the leading axes."""
    columns = values.shape[-1]
    return record_reduce(recorder, "sum", values.span(0, 1, values.size // columns, columns)).span(0, columns)

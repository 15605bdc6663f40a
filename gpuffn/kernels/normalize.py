"""Softmax, its logarithm and LayerNorm: a pass over each row for its statistics, and another for the result."""

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import MAX_CLASSES, row_chunks, row_span
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_MANY_LOADS = 30_000  # One workgroup takes longer over these than two more dispatches do.
_FEW_VALUES = 1 << 19  # Reading these once more costs less than a dispatch.
_OPTIONAL = Read("float", quads=True, optional=True)
NORMALIZE = builtin(
    "tensor/normalize.wgsl",
    {
        "input": Read("float", quads=True),
        "weight": _OPTIONAL,
        "bias": _OPTIONAL,
        "output": Write("float", quads=True),
        "means": Write(optional=True),
    },
    {"rows": "u32", "columns": "u32", "eps": "f32"},
)


def suits_a_workgroup_a_row(logits: Tensor) -> bool:
    """False where a row is too long for a workgroup, or where a few long rows would leave most of a GPU idle."""
    columns = logits.shape[-1]
    if columns > min(MAX_CLASSES, logits.device.span_bytes // 4):
        return False
    loads = columns // 4 if columns % 4 == 0 else columns
    has_few_long_rows = loads >= _MANY_LOADS and logits.size <= _FEW_VALUES
    return not (has_few_long_rows and family_of(logits.device).cooperative)


@traced
def record_normalize(
    recorder: CommandRecorder,
    kind: str,
    input: Tensor,
    output: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
    means: Tensor | None = None,
) -> Tensor:
    """`kind` is "softmax", "log_softmax" or "layer_norm", which leaves each row's mean in `means` for its gradient."""
    columns = input.shape[-1]
    for first, count in row_chunks(recorder.device, input.size // columns, columns):
        workgroups, options = row_launch(recorder.device, count, columns, kind=kind)
        NORMALIZE.record(
            recorder,
            workgroups,
            label=kind,
            **options,
            input=row_span(input, first, count, columns),
            weight=weight,
            bias=bias,
            output=row_span(output, first, count, columns),
            means=row_span(means, first, count),
            rows=count,
            columns=columns,
            eps=eps,
        )
    return output

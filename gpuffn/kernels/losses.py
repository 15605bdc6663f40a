"""Losses, each with its gradient."""

from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.flat import record_flat
from gpuffn.kernels.operands import MAX_CLASSES, Operand, as_floats, as_rows, row_chunks, row_span
from gpuffn.kernels.reduce import record_column_sum
from gpuffn.kernels.rows import row_launch
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor, convert

SQUARED_ERROR = builtin(
    "squared_error.wgsl",
    {"input": Read("float"), "wanted": Read("float"), "shares": Write(), "grad": Write()},
    {"count": "u32", "scale": "f32"},
)
CROSS_ENTROPY = builtin(
    "cross_entropy.wgsl",
    {
        "logits": Read("float"),
        "labels": Read("i32"),
        "row_stats": Write(quads=True),
        "totals": Read(optional=True),
        "grad": Write(optional=True),
        "loss": Write(optional=True),
    },
    {"rows": "u32", "columns": "u32", "ignore_index": "i32"},
)


class Loss(NamedTuple):
    loss: Tensor
    """The mean, a scalar."""
    grad: Tensor
    """Of the loss, for the first argument."""


def _require_values(name: str, tensor: Tensor) -> None:
    if not tensor.size:
        raise ArgumentError(f"{name} must have values to take a mean of, got shape {tensor.shape}")


@op
def record_mse_loss(recorder: CommandRecorder, input: Operand, target: Operand) -> Loss:
    """The mean of (input − target)², and its gradient for the input."""
    input = as_tensor("input", input, recorder.device, "f32", "f16")
    _require_values("input", input)
    shares, grad = recorder.empty((input.size, 1)), recorder.empty(input.shape)
    tensors = {"input": input, "wanted": as_floats("target", target, recorder.device, input.shape)}
    record_flat(recorder, SQUARED_ERROR, {**tensors, "shares": shares, "grad": grad}, scale=1 / input.size)
    return Loss(record_column_sum(recorder, shares).span(0), grad)


@op
def record_cross_entropy(recorder: CommandRecorder, logits: Operand, target: Operand, ignore_index: int = -100) -> Loss:
    """Classes lie on the last axis of `logits`, and `target` has one for each row.

    A class out of range is an error in an array. In a tensor, which the host does not see, it makes the loss NaN.
    """
    device, ignore_index = recorder.device, checks.integer("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    logits, rows, columns = as_rows("logits", logits, device, MAX_CLASSES)
    _require_values("logits", logits)
    if not isinstance(target, Tensor):
        target = convert("target", target, "i32")
        if (wrong := target[(target != ignore_index) & ((target < 0) | (target >= columns))]).size:
            raise ArgumentError(f"target must hold classes from 0 to {columns - 1}, got {np.ravel(wrong)[0]}")
    labels = as_tensor("target", target, device, "i32", "u32")
    checks.same_shape("target", labels.shape, logits.shape[:-1])
    labels = Tensor(labels.memory, labels.shape, "i32", labels.start)
    row_stats, loss, grad = recorder.empty((rows, 4)), recorder.empty(()), recorder.empty(logits.shape)

    def stage(totals: Tensor | None) -> None:
        for first, count in row_chunks(device, rows, max(columns, 4)):
            workgroups, options = row_launch(device, count, columns)
            results: dict[str, Any] = (
                {"grad": row_span(grad, first, count, columns), "loss": loss} if totals is not None else {}
            )
            CROSS_ENTROPY.record(
                recorder,
                workgroups,
                **options,
                **results,
                logits=row_span(logits, first, count, columns),
                labels=row_span(labels, first, count),
                row_stats=row_span(row_stats, first, count, 4),
                totals=totals,
                rows=count,
                columns=columns,
                ignore_index=ignore_index,
            )

    stage(None)
    stage(record_column_sum(recorder, row_stats))
    return Loss(loss, grad)

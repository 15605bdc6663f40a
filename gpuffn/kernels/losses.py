"""Losses, each with its gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.flat import WORKGROUP_SIZE, record_flat
from gpuffn.kernels.operands import MAX_CLASSES, Operand, as_floats, as_rows, groups, row_chunks, row_span
from gpuffn.kernels.reduce import record_column_sum, record_exponentials
from gpuffn.kernels.teams import TEAM_PARAMS, teams_without_sums
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, as_tensor, convert
from gpuffn.runtime.tracing import traced

SQUARED_ERROR = builtin(
    "losses/squared_error.wgsl",
    {"input": Read("float"), "wanted": Read("float"), "shares": Write(), "grad": Write()},
    {"count": "u32", "scale": "f32"},
)
_SCORED_ROWS = {"logits": Read("float"), "labels": Read("i32"), "largest": Read(), "sums": Read()}
CROSS_ENTROPY = builtin(
    "losses/cross_entropy.wgsl",
    {**_SCORED_ROWS, "terms": Write()},
    {"rows": "u32", "columns": "u32", "ignore_index": "i32"},
)
CROSS_ENTROPY_BACKWARD = builtin(
    "losses/cross_entropy_backward.wgsl",
    {**_SCORED_ROWS, "counted": Read(), "grad_loss": Read(optional=True), "grad": Write()},
    dict.fromkeys(TEAM_PARAMS, "u32") | {"ignore_index": "i32"},
)
_TERMS = 2  # Each row has its loss, and 1 if it counts.


class Loss(NamedTuple):
    loss: Tensor
    """The mean, a scalar."""
    grad: Tensor
    """Of the loss, for the first argument."""


class ScoredRows(NamedTuple):
    """Rows of logits, with what both the loss and its gradient need to know of each."""

    logits: Tensor
    labels: Tensor
    largest: Tensor
    sums: Tensor
    """The sum of exp(logit − largest)."""
    ignore_index: int


class CrossEntropy(NamedTuple):
    loss: Tensor
    counted: Tensor
    """The loss is the mean over this many rows."""
    rows: ScoredRows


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


def _checked_labels(device: Device, target: Operand, shape: tuple[int, ...], ignore_index: int) -> Tensor:
    """`shape` is that of the logits."""
    classes = shape[-1]
    if not isinstance(target, Tensor):
        target = convert("target", target, "i32")
        if (wrong := target[(target != ignore_index) & ((target < 0) | (target >= classes))]).size:
            raise ArgumentError(f"target must hold classes from 0 to {classes - 1}, got {np.ravel(wrong)[0]}")
    labels = as_tensor("target", target, device, "i32", "u32")
    checks.same_shape("target", labels.shape, shape[:-1])
    return Tensor(labels.memory, labels.shape, "i32", labels.start)


def _pieces(rows: ScoredRows) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """The first row and the row count of each dispatch, and its arguments that both of the kernels take."""
    columns = rows.logits.shape[-1]
    for first, count in row_chunks(rows.logits.device, rows.labels.size, max(columns, _TERMS)):
        arguments = {
            "logits": row_span(rows.logits, first, count, columns),
            "labels": row_span(rows.labels, first, count),
            "largest": row_span(rows.largest, first, count),
            "sums": row_span(rows.sums, first, count),
            "ignore_index": rows.ignore_index,
        }
        yield first, count, arguments


@op
def record_cross_entropy(
    recorder: CommandRecorder, logits: Operand, target: Operand, ignore_index: int = -100
) -> CrossEntropy:
    """Classes lie on the last axis of `logits`, and `target` has one for each row.

    A class out of range is an error in an array. In a tensor, which the host does not see, it makes the loss NaN.
    """
    ignore_index = checks.integer("ignore_index", ignore_index, -(2**31), 2**31 - 1)
    logits, row_count, columns = as_rows("logits", logits, recorder.device, MAX_CLASSES)
    _require_values("logits", logits)
    labels = _checked_labels(recorder.device, target, logits.shape, ignore_index)
    largest, sums = record_exponentials(recorder, logits, [logits.ndim - 1])
    rows = ScoredRows(logits, labels, largest, sums, ignore_index)

    terms = recorder.empty((row_count, _TERMS))
    for first, count, arguments in _pieces(rows):
        own_terms = row_span(terms, first, count, _TERMS)
        workgroups = groups(count, WORKGROUP_SIZE)
        CROSS_ENTROPY.record(recorder, workgroups, **arguments, terms=own_terms, rows=count, columns=columns)
    totals = record_column_sum(recorder, terms)
    counted = totals.span(1)
    loss = record_elementwise(recorder, "mean", "a / b", [totals.span(0), counted], recorder.empty(()))
    return CrossEntropy(loss, counted, rows)


@traced
def record_cross_entropy_backward(
    recorder: CommandRecorder, rows: ScoredRows, counted: Tensor, grad_loss: Tensor | None = None
) -> Tensor:
    """The gradient for the logits. With no `grad_loss` it is that of the loss itself."""
    columns = rows.logits.shape[-1]
    teams = teams_without_sums(recorder.device, columns)
    grad = recorder.empty(rows.logits.shape)
    for first, count, arguments in _pieces(rows):
        workgroups, geometry = teams.launch(count, columns, 1)
        CROSS_ENTROPY_BACKWARD.record(
            recorder,
            workgroups,
            template=teams.template,
            **arguments,
            **geometry,
            counted=counted,
            grad_loss=grad_loss,
            grad=row_span(grad, first, count, columns),
        )
    return grad

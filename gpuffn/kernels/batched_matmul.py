"""A batch of matrix products, of any dtype and with any strides."""

import functools
import math
from collections.abc import Iterator

from gpuffn.kernels.batches import batches, view_arguments, view_params
from gpuffn.kernels.dense import AXES, most_splits, record_dense
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Epilogue, ending_settings
from gpuffn.kernels.matmul_kernels import Ending
from gpuffn.kernels.operands import MAX_COLUMNS, chunks, groups
from gpuffn.kernels.problem import VECTOR_BATCH
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, collapsed, covering, within
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.tracing import traced

_DEPTH = 1 << 13  # summed by one invocation, well under the drivers' loop cap


@functools.cache
def batched_kernel(left: str, right: str, output: str) -> Kernel:
    bindings = {"left": Read(left), "right": Read(right), "output": Write(output)}
    return builtin("tensor/batched_matmul.wgsl", bindings, view_params(list(bindings), AXES))


def suits_dense(left: Tensor, right: Tensor) -> bool:
    """Whether their product has the schedules of dense.py, which are for floats on a GPU."""
    return left.is_float and right.is_float and family_of(left.device).cooperative


def _views(left: Tensor, right: Tensor, output: Tensor) -> dict[str, Tensor]:
    """Each as [..., rows, columns, depth]. Matrices that share their right operand become one where they can."""
    repeated = right.restrided(output.shape[:-1], (*right.strides[:-2], 0))
    leading = collapsed([*(each.restrided(each.shape[:-1], each.strides[:-1]) for each in (left, output)), repeated])
    if leading[2].strides[-1]:  # a single row, whose axis was dropped
        leading = [each.restrided((*each.shape, 1), (*each.strides, 0)) for each in leading]
    shape = (*leading[0].shape, output.shape[-1], left.shape[-1])
    return {
        "left": left.restrided(shape, (*leading[0].strides, 0, left.strides[-1])),
        "right": right.restrided(shape, (*leading[2].strides, right.strides[-1], right.strides[-2])),
        "output": output.restrided(shape, (*leading[1].strides, output.strides[-1], 0)),
    }


def _pieces(views: dict[str, Tensor], most_depth: int, most_work: int) -> Iterator[tuple[dict[str, Tensor], bool]]:
    """Views with `AXES` that fit their bindings and a submit, and whether each goes on with the sums of an earlier one."""
    for batch in batches(views, 3):
        *sizes, depth = batch["output"].shape
        for depths in chunks(depth, most_depth):
            for box in boxes(list(batch.values()), most_work, (*((0, size) for size in sizes), depths)):
                yield {name: within(view, box) for name, view in batch.items()}, box[-1][0] > 0


@traced
def record_batched_matmul(
    recorder: CommandRecorder,
    left: Tensor,
    right: Tensor,
    output: Tensor,
    label: str = "matmul",
    accumulate: bool = False,
) -> Tensor:
    """[..., rows, depth] · [..., depth, columns], with the same leading axes and no axis of 0."""
    device = recorder.device
    views = _views(left, right, output)
    if suits_dense(left, right) and output.strides[-1] == 1:
        # A thin product loads a value for each few multiply-adds, and takes as long as a wider one.
        thinnest = min(*views["output"].shape[-3:-1], VECTOR_BATCH)
        most_work = device.work_budget * thinnest // VECTOR_BATCH
        for piece, resumes in _pieces(views, MAX_COLUMNS * most_splits(device, output.size), most_work):
            strides = piece["output"].strides
            settings = ending_settings(Epilogue(accumulate=accumulate or resumes), None, strides[3])
            ending = Ending(*settings, {"output": covering(piece["output"])[0]})
            record_dense(recorder, label, piece["left"], piece["right"], ending, strides[:3])
        return output
    for piece, resumes in _pieces(views, _DEPTH, device.work_budget // 4):
        *batch, rows, columns, _ = piece["output"].shape
        batched_kernel(left.dtype, right.dtype, output.dtype).record(
            recorder,
            groups(math.prod(batch) * groups(rows, 4) * groups(columns, 4), 64),
            label=label,
            cost=4 * piece["output"].size,
            template={"type": output.dtype, "accumulate": accumulate or resumes},
            **view_arguments(piece, AXES),
        )
    return output

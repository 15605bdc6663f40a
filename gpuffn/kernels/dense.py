"""A GPU's products of plain tensors: of any float dtype, with any strides, and a whole batch at a time."""

import math
from typing import Any, NamedTuple

from gpuffn.kernels.batches import BATCH_AXES, view_arguments, view_params
from gpuffn.kernels.dense_schedules import MOST_SPLITS, WORKGROUP_SIZE, Sizes, dense_schedule
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul_kernels import EPILOGUE, EPILOGUE_PARAMS, Ending
from gpuffn.kernels.operands import groups
from gpuffn.kernels.problem import VECTOR_BATCH
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

AXES = (*BATCH_AXES, "rows", "columns", "depth")
"""Of the views that a product takes. The left operand repeats along the columns, and the right one along the rows."""
_ROWS, _COLUMNS, _DEPTH = 3, 4, 5
_OUTPUT_STRIDES = [f"output_{axis}" for axis in BATCH_AXES]
_RESULT_PARAMS = dict.fromkeys([*AXES, "output_first", *_OUTPUT_STRIDES], "u32") | EPILOGUE_PARAMS
KERNELS = {
    shader: builtin(
        f"dense/{shader}.wgsl",
        dict.fromkeys(["left", "right"], Read("float", quads=True)) | EPILOGUE | {"partials": Write(optional=True)},
        view_params(["left", "right"], AXES) | _RESULT_PARAMS | dict.fromkeys(["share", *own], "u32"),
        checked=False,
    )
    for shader, own in {"tiled": ["turns"], "thin": ["lanes", "spacing"]}.items()
}
REDUCE = builtin("dense/reduce.wgsl", {"partials": Read()} | EPILOGUE, _RESULT_PARAMS, checked=False)


class Reading(NamedTuple):
    """How shaders/dense/operands.wgsl reads an operand."""

    along_depth: bool
    aligned: bool
    """One load gives four values."""


def _reading(view: Tensor, side: int) -> Reading:
    is_nearer = abs(view.strides[_DEPTH]) <= abs(view.strides[side]) and view.shape[_DEPTH] > 1
    along_depth = view.shape[side] == 1 or is_nearer
    axis = _DEPTH if along_depth else side
    steps = [stride for other, stride in enumerate(view.strides) if other != axis and view.shape[other] > 1]
    aligned = view.strides[axis] == 1 and not any(each % 4 for each in (view.start, view.shape[axis], *steps))
    return Reading(along_depth, aligned)


def most_splits(device: Device, results: int) -> int:
    """All the shares of the sums must fit one binding."""
    return max(1, min(MOST_SPLITS, device.span_bytes // (4 * results)))


def record_dense(
    recorder: CommandRecorder,
    label: str,
    left: Tensor,
    right: Tensor,
    ending: Ending,
    output_strides: tuple[int, ...] = (0, 0, 0),
) -> None:
    """The product of two views with `AXES` that fit their bindings, and after it the end of a split sum.

    `output_strides` are those of the batch. An ending for a batch has no tensor but its output.
    """
    sizes = Sizes(math.prod(left.shape[:_ROWS]), *left.shape[_ROWS:])
    readings = {"left_reading": _reading(left, _ROWS), "right_reading": _reading(right, _COLUMNS)}
    larger = left if sizes.rows > sizes.columns else right
    limit = most_splits(recorder.device, sizes.results)
    schedule = dense_schedule(family_of(recorder.device), sizes, abs(larger.strides[_DEPTH]) == 1, limit)
    tile = schedule.tile
    splits = schedule.splits(sizes)
    params: dict[str, Any] = ending.params | {"width": sizes.columns, "splits": splits, "output_first": 0}
    params |= dict(zip((*AXES, *_OUTPUT_STRIDES), (*left.shape, *output_strides), strict=True))
    shares: dict[str, Any] = {"partials": recorder.empty(splits * sizes.results)} if splits > 1 else {}
    own: dict[str, Any] = {"lanes": schedule.lanes, "spacing": schedule.spacing}
    if schedule.shader == "tiled":
        own = {"turns": groups(min(tile.step, sizes.depth), 4 * tile.slices)}
    KERNELS[schedule.shader].record(
        recorder,
        schedule.workgroups(sizes),
        label=label,
        cost=sizes.batch * max(sizes.rows, VECTOR_BATCH) * sizes.columns * sizes.depth,
        template={"tile": tile, **readings, **({} if shares else ending.template)},
        share=schedule.share,
        **(view_arguments({"left": left, "right": right}, AXES) | params | own | (shares or ending.tensors)),
    )
    if shares:
        REDUCE.record(
            recorder,
            groups(sizes.results, WORKGROUP_SIZE),
            label=f"{label}_reduce",
            template=ending.template,
            **(params | shares | ending.tensors),
        )

"""Many small matrix products, of any dtype and with any strides. Large ones of floats go to matmul.py."""

import functools
from typing import Any

from gpuffn.kernels.operands import chunks, groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, covering, within
from gpuffn.runtime.tensor import Tensor

_DEPTH = 1 << 13  # summed by one invocation, well under the drivers' loop cap
_AXES = ("batch", "rows", "columns", "depth")


@functools.cache
def batched_kernel(left: str, right: str, output: str) -> Kernel:
    bindings = {"left": Read(left), "right": Read(right), "output": Write(output)}
    params = [*_AXES, *(f"{name}_{field}" for name in bindings for field in ("first", *_AXES))]
    return builtin("tensor/batched_matmul.wgsl", bindings, dict.fromkeys(params, "u32"))


def record_batched_matmul(
    recorder: CommandRecorder,
    left: Tensor,
    right: Tensor,
    output: Tensor,
    label: str = "matmul",
    accumulate: bool = False,
) -> Tensor:
    """[batch, rows, depth] · [batch, depth, columns], none of them 0."""
    shape, a, b, c = (*output.shape, left.shape[2]), left.strides, right.strides, output.strides
    views = {
        "left": left.restrided(shape, (a[0], a[1], 0, a[2])),
        "right": right.restrided(shape, (b[0], 0, b[2], b[1])),
        "output": output.restrided(shape, (*c, 0)),
    }
    for depths in chunks(shape[3], _DEPTH):
        for box in boxes(
            list(views.values()), recorder.device.work_budget // 4, (*((0, size) for size in shape[:3]), depths)
        ):
            batch, rows, columns, depth = counts = [count for _, count in box]
            arguments: dict[str, Any] = dict(zip(_AXES, counts, strict=True))
            for name, view in views.items():
                arguments[name], arguments[f"{name}_first"] = covering(within(view, box))
                arguments |= {
                    f"{name}_{axis}": stride % 2**32 for axis, stride in zip(_AXES, view.strides, strict=True)
                }
            batched_kernel(left.dtype, right.dtype, output.dtype).record(
                recorder,
                groups(batch * groups(rows, 4) * groups(columns, 4), 64),
                label=label,
                cost=4 * batch * rows * columns * depth,
                template={"type": output.dtype, "accumulate": accumulate or box[3][0] > 0},
                **arguments,
            )
    return output

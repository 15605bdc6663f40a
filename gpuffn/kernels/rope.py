"""Rotary position embedding of a tensor, with angles that stay accurate at any position."""

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.batches import BATCH_AXES, batches, view_arguments, view_params
from gpuffn.kernels.operands import groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, within
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.runtime.tracing import traced

MAX_SIZE = 4096
_WORKGROUP_SIZE = 256
_VALUE_COST = 64
_AXES = (*BATCH_AXES, "pairs", "partner")
_BINDINGS = {"input": Read("float"), "positions": Read("i32"), "frequencies": Read("u32"), "output": Write("float")}
ROPE = builtin("tensor/rope.wgsl", _BINDINGS, view_params(list(_BINDINGS), _AXES) | {"direction": "f32"})


def turns_table(device: Device, frequencies: Array) -> Tensor:
    """Each pair's turns a position, as the high and low words of a 64-bit fraction."""
    turns = frequencies / (2 * np.pi) % 1
    high, rest = np.divmod(turns * 2**32, 1)
    return tensor(np.stack([high, rest * 2**32], -1).astype(np.uint32), device=device)


@traced
def record_rope(
    recorder: CommandRecorder,
    x: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    interleaved: bool,
    inverse: bool = False,
) -> Tensor:
    """`positions` has the shape of `x` without its last axis. Both may have any strides."""
    output = recorder.empty(x.shape, x.dtype)
    if not x.size:
        return output
    pairs = x.shape[-1] // 2
    shape = (*x.shape[:-1], pairs, 2)

    def paired(view: Tensor) -> Tensor:
        *leading, step = view.strides
        return view.restrided(shape, (*leading, *((2 * step, step) if interleaved else (step, pairs * step))))

    views = {
        "input": paired(x),
        "positions": positions.restrided(shape, (*positions.strides, 0, 0)),
        "frequencies": frequencies.restrided(shape, (0,) * positions.ndim + frequencies.strides),
        "output": paired(output),
    }
    for batch in batches(views, 2):
        for box in boxes(list(batch.values()), recorder.device.work_budget // _VALUE_COST):
            parts = {name: within(view, box) for name, view in batch.items()}
            ROPE.record(
                recorder,
                groups(parts["output"].size // 2, _WORKGROUP_SIZE),
                cost=_VALUE_COST * parts["output"].size,
                direction=-1.0 if inverse else 1.0,
                **view_arguments(parts, _AXES),
            )
    return output

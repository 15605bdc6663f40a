"""One step of AdamW, in place."""

from gpuffn.kernels.flat import record_flat
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

ADAMW = builtin(
    "adamw.wgsl",
    dict.fromkeys(["values", "average", "squares"], Write())
    | {"grad": Read("float"), "settings": Read(quads=True), "steps": Read("u32")},
    {"count": "u32"},
)


def record_adamw(
    recorder: CommandRecorder,
    values: Tensor,
    grad: Tensor,
    average: Tensor,
    squares: Tensor,
    settings: Tensor,
    steps: Tensor,
) -> None:
    """`steps` counts this one too."""
    tensors = {"values": values, "grad": grad, "average": average, "squares": squares}
    record_flat(recorder, ADAMW, tensors, settings=settings, steps=steps)

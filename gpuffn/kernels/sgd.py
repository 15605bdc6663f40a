"""One step of stochastic gradient descent, in place."""

from gpuffn.kernels.flat import record_flat
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

SGD = builtin(
    "sgd.wgsl",
    {"values": Write(), "velocity": Write(), "grad": Read("float"), "settings": Read(quads=True), "steps": Read("u32")},
    {"count": "u32"},
)


def record_sgd(
    recorder: CommandRecorder, values: Tensor, grad: Tensor, velocity: Tensor, settings: Tensor, steps: Tensor
) -> None:
    """`steps` counts those that had momentum, with this one."""
    tensors = {"values": values, "grad": grad, "velocity": velocity}
    record_flat(recorder, SGD, tensors, settings=settings, steps=steps)

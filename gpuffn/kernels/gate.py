"""act(gate) · up as a step of its own: what the fused FFN saves, and what its backward pass differentiates."""

from gpuffn.kernels.flat import record_flat
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

GATE = builtin(
    "gate.wgsl",
    {
        "gate": Read(),
        "up": Read(),
        "grad_output": Read("float", optional=True),
        "output": Write(),
        "grad_up": Write(optional=True),
    },
    {"count": "u32"},
)


def record_gate(recorder: CommandRecorder, gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    output = recorder.empty(gate.shape)
    record_flat(recorder, GATE, {"gate": gate, "up": up, "output": output}, template={"activation": activation})
    return output


def record_gate_backward(
    recorder: CommandRecorder, grad_output: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = recorder.empty(gate.shape), recorder.empty(gate.shape)
    tensors = {"gate": gate, "up": up, "grad_output": grad_output, "output": grad_gate, "grad_up": grad_up}
    record_flat(recorder, GATE, tensors, label="gate_backward", template={"activation": activation})
    return grad_gate, grad_up

"""One step of Rprop for one tensor, in place, with its state in tensors of the user's."""

from gpuffn import checks
from gpuffn.errors import ArgumentError
from gpuffn.kernels.flat import record_flat
from gpuffn.kernels.operands import Operand, as_floats
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.op import op
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, require_tensor

RPROP = builtin(
    "rprop.wgsl",
    dict.fromkeys(["values", "prev_grad", "step_size"], Write(quads=True)) | {"grad": Read("float", quads=True)},
    {"count": "u32"} | dict.fromkeys(["eta_plus", "eta_minus", "step_min", "step_max"], "f32"),
)


def checked_hyperparameters(eta_plus: float, eta_minus: float, step_min: float, step_max: float) -> dict[str, float]:
    given = {"eta_plus": eta_plus, "eta_minus": eta_minus, "step_min": step_min, "step_max": step_max}
    values = {name: checks.real(name, value) for name, value in given.items()}
    if not 0 < values["eta_minus"] < 1 < values["eta_plus"]:
        raise ArgumentError(f"the etas must have 0 < eta_minus < 1 < eta_plus, got {eta_minus} and {eta_plus}")
    if not 0 <= values["step_min"] <= values["step_max"]:
        raise ArgumentError(f"the step sizes must have 0 ≤ step_min ≤ step_max, got {step_min} and {step_max}")
    return values


@op
def record_rprop_step(
    recorder: CommandRecorder,
    params: Tensor,
    grad: Operand,
    prev_grad: Tensor,
    step_size: Tensor,
    *,
    eta_plus: float = 1.2,
    eta_minus: float = 0.5,
    step_min: float = 1e-6,
    step_max: float = 50.0,
) -> None:
    """`torch.optim.Rprop`'s update of `params`, `prev_grad` and `step_size`."""
    hyperparameters = checked_hyperparameters(eta_plus, eta_minus, step_min, step_max)
    for name, each in {"params": params, "prev_grad": prev_grad, "step_size": step_size}.items():
        checks.same_shape(name, require_tensor(name, each, recorder.device, "f32").shape, params.shape)
    grad = as_floats("grad", grad, recorder.device, params.shape)
    if len({each.memory for each in (params, grad, prev_grad, step_size)}) < 4:
        raise ArgumentError("params, grad, prev_grad and step_size must be four tensors, got one of them twice")
    tensors = {"values": params, "grad": grad, "prev_grad": prev_grad, "step_size": step_size}
    record_flat(recorder, RPROP, tensors, each=4, **hyperparameters)

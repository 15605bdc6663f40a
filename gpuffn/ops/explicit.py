"""The `record_x` functions, which name their recorder, and their `run_x` forms.

Each is a thin call of a tensor op, whose gradient it has. They only differ from the ops in their arguments' names, and in
refusing a tensor of another dtype, which an op would convert.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels import ffn, rprop, threefry
from gpuffn.kernels.losses import Loss
from gpuffn.kernels.matmul import Norm, require_columns
from gpuffn.kernels.operands import Operand, WeightOperand, row_length
from gpuffn.kernels.rmsnorm import RMSNormGrads, RMSNormStats
from gpuffn.kernels.rnn import cells
from gpuffn.ops import losses, norms, products
from gpuffn.ops.common import recorder as open_recorder
from gpuffn.ops.linear import fused_ffn, linear
from gpuffn.ops.opaque import tensors_in
from gpuffn.runtime.op import Record, op, recording, require_recorder, runner
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping, track_without_rule, untracked
from gpuffn.runtime.tensor import FLOATS, Tensor, as_tensor, require_tensor
from gpuffn.runtime.weight import WeightBuffer
from gpuffn.verify.families import RECURRENCE, RPROP_STEP, THREEFRY
from gpuffn.verify.proof import proving

P = ParamSpec("P")
R = TypeVar("R")


class LinearGrads(NamedTuple):
    grad_input: Tensor
    grad_weight: Tensor
    grad_bias: Tensor


def _with_gradient(record: Record[P, R]) -> Record[P, R]:
    """`record` runs with its recorder open, all or nothing. It is traced unless a tape must see the ops that it calls."""
    untaped = op(record)
    signature = inspect.signature(record)
    name = record.__name__.removeprefix("record_")

    @functools.wraps(record)
    def public(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not is_taping():
            return untaped(recorder, *args, **kwargs)
        try:
            signature.bind(recorder, *args, **kwargs)
        except TypeError as mismatch:
            raise ArgumentTypeError(f"{name}: {mismatch}") from None
        return recording(require_recorder(recorder), None, name, lambda active: record(active, *args, **kwargs))

    return public


def _without_gradient(record: Record[P, R]) -> Record[P, R]:
    """The same, but a gradient that depends on its results is an error."""
    untaped = op(record)

    @functools.wraps(record)
    def public(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not is_taping():
            return untaped(recorder, *args, **kwargs)
        result = untracked(lambda: untaped(recorder, *args, **kwargs))
        track_without_rule(record.__name__, list(tensors_in((args, kwargs))), list(tensors_in(result)))
        return result

    return public


# Operands. None of these copies a view, since a tape would not see the copy.


def _tensor(name: str, value: object, *dtypes: str) -> Tensor:
    device = open_recorder().device
    if isinstance(value, Tensor):
        return require_tensor(name, value, device, *dtypes, views=True)
    return as_tensor(name, value, device, *dtypes)


def _rows(name: str, value: object, dtypes: tuple[str, ...] = ("f32", "f16")) -> Tensor:
    rows = _tensor(name, value, *dtypes)
    row_length(name, rows)
    return rows


def _floats(name: str, value: object, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> Tensor:
    found = _tensor(name, value, *dtypes)
    checks.same_shape(name, found.shape, shape)
    return found


def _optional(name: str, value: object, shape: tuple[int, ...]) -> Tensor | None:
    return None if value is None else _floats(name, value, shape)


def _weight(name: str, value: WeightOperand) -> products.Weight:
    if isinstance(value, Tensor):
        _tensor(name, value, "f32")
    return products.as_weight(name, value, open_recorder().device)


def _trainable(name: str, value: object, input: Tensor) -> Tensor:
    if isinstance(value, WeightBuffer):
        raise ArgumentTypeError(
            f"{name} must be an f32 tensor for a backward pass, got a packed weight of {value.dtype}"
        )
    weight = _tensor(name, value, "f32")
    require_columns(name, _weight(name, weight), input)
    return weight


# Forward passes


@_with_gradient
def record_fused_ffn(
    recorder: CommandRecorder,
    input: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    *,
    batch_size: int | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    swiglu_limit: float | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """clamp(act(x · w_gateᵀ) · (x · w_upᵀ) · alpha, ±swiglu_limit), of shape [..., I].

    Sizes come from the shapes; those that are given must agree. The output is f32, or f16 where the input and both
    weights are. `variant` names a schedule, and `pipeline_constants` sets its WGSL overrides.
    """
    return fused_ffn(
        _rows("input", input),
        _weight("w_gate", w_gate),
        _weight("w_up", w_up),
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        batch_size=batch_size,
        activation=activation,
        alpha=alpha,
        swiglu_limit=swiglu_limit,
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )


@_with_gradient
def record_fused_ffn_from_rmsnorm_stats(
    recorder: CommandRecorder,
    input: Operand,
    inv_rms: Operand,
    norm_weight: Operand,
    w_gate: WeightOperand,
    w_up: WeightOperand,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    *,
    rmsnorm_weight_offset: bool = False,
    batch_size: int | None = None,
    activation: str = "silu",
    alpha: float = 1.0,
    swiglu_limit: float | None = None,
    output_buffer: Tensor | None = None,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """The fused FFN of input · inv_rms · w, where w is `norm_weight`, or 1 + `norm_weight` with the offset."""
    x = _rows("input", input)
    factors = _tensor("inv_rms", inv_rms, "f32")
    rows = x.size // x.shape[-1]
    if factors.size != rows:
        raise ArgumentError(f"inv_rms must have one value for each of the {rows} rows, got shape {factors.shape}")
    weight = _floats("norm_weight", norm_weight, x.shape[-1:])
    return fused_ffn(
        x,
        _weight("w_gate", w_gate),
        _weight("w_up", w_up),
        norm=Norm(weight, offset=rmsnorm_weight_offset, inv_rms=factors),
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        batch_size=batch_size,
        activation=activation,
        alpha=alpha,
        swiglu_limit=swiglu_limit,
        output_buffer=output_buffer,
        pipeline_constants=pipeline_constants,
        variant=variant,
    )


@_with_gradient
def record_linear(
    recorder: CommandRecorder,
    input: Operand,
    weight: WeightOperand,
    bias: Operand | None = None,
    *,
    pipeline_constants: Mapping[str, int] | None = None,
    variant: str | None = None,
) -> Tensor:
    """input · weightᵀ + bias, in f32. `variant` and `pipeline_constants` are as for the fused FFN."""
    x = _rows("input", input)
    matrix = _weight("weight", weight)
    shift = _optional("bias", bias, matrix.shape[:1])
    return linear(x, matrix, shift, pipeline_constants=pipeline_constants, variant=variant)


@_with_gradient
def record_rmsnorm(
    recorder: CommandRecorder,
    input: Operand,
    weight: Operand,
    eps: float = 1e-6,
    *,
    pre_residual: Operand | None = None,
    residual: Operand | None = None,
    output_scale: float = 1.0,
    rmsnorm_weight_offset: bool = False,
) -> Tensor:
    """(s · inv_rms · w + residual) · output_scale in f32, where s = input + pre_residual.

    With `rmsnorm_weight_offset`, w is 1 + weight.
    """
    x = _rows("input", input)
    return norms.rms_normed(
        x,
        _floats("weight", weight, x.shape[-1:]),
        eps,
        pre_residual=_optional("pre_residual", pre_residual, x.shape),
        residual=_optional("residual", residual, x.shape),
        scale=checks.real("output_scale", output_scale),
        has_offset=rmsnorm_weight_offset,
    )


@_with_gradient
def record_rmsnorm_stats(
    recorder: CommandRecorder, input: Operand, residual: Operand | None = None, eps: float = 1e-6
) -> RMSNormStats:
    """s = input + residual, and inv_rms = 1 / √(mean(s²) + eps) for each row."""
    x = _rows("input", input)
    return norms.rms_stats(x, _optional("residual", residual, x.shape), eps)


@_with_gradient
def record_cross_entropy(recorder: CommandRecorder, logits: Operand, target: Operand, ignore_index: int = -100) -> Loss:
    """Classes lie on the last axis of `logits`, and `target` has one for each row.

    A class out of range is an error in an array. In a tensor, which the host does not see, it makes the loss NaN.
    """
    scores = _tensor("logits", logits, "f32", "f16")
    result = losses.cross_entropy_and_gradient(scores, target, ignore_index)
    track_without_rule("record_cross_entropy", [scores], [result.grad])
    return result


@_with_gradient
def record_mse_loss(recorder: CommandRecorder, input: Operand, target: Operand) -> Loss:
    """The mean of (input − target)², and its gradient for the input."""
    x = _tensor("input", input, "f32", "f16")
    wanted = _tensor("target", target, *FLOATS)
    result = losses.squared_error_and_gradient(x, wanted)
    track_without_rule("record_mse_loss", [x, wanted], [result.grad])
    return result


# Backward passes, which are the ops' own


@_without_gradient
def record_fused_ffn_backward(
    recorder: CommandRecorder,
    grad_output: Operand,
    input: Operand,
    w_gate: Operand,
    w_up: Operand,
    *,
    activation: str = "silu",
) -> products.FFNGrads:
    """The gradients of act(x · w_gateᵀ) · (x · w_upᵀ). The fused kernel keeps neither product, so both are made again."""
    activation = checks.choice("activation", activation, ffn.ACTIVATIONS)
    x = _rows("input", input, ("f32",))
    gate = _trainable("w_gate", w_gate, x)
    up = _trainable("w_up", w_up, x)
    grad = _floats("grad_output", grad_output, ffn.output_shape(x, gate, up, ffn.Sizes()))
    return products.ffn_gradients(grad, x, gate, up, activation)


@_without_gradient
def record_linear_backward(
    recorder: CommandRecorder, grad_output: Operand, input: Operand, weight: Operand
) -> LinearGrads:
    """The gradients of input · weightᵀ + bias, for the input, the weight and the bias."""
    x = _rows("input", input, ("f32",))
    matrix = _trainable("weight", weight, x)
    grad = _floats("grad_output", grad_output, (*x.shape[:-1], matrix.shape[0]), ("f32",))
    grads: Any = products.linear_gradients(grad, x, [matrix], wanted=[True, True, True])
    return LinearGrads(*grads)


@_without_gradient
def record_rmsnorm_backward(
    recorder: CommandRecorder,
    grad_output: Operand,
    input: Operand,
    weight: Operand,
    eps: float = 1e-6,
    *,
    rmsnorm_weight_offset: bool = False,
) -> RMSNormGrads:
    """The gradients of RMSNorm, for the input and the weight."""
    x = _rows("input", input)
    grad = _floats("grad_output", grad_output, x.shape)
    return norms.rms_norm_gradients(recorder, grad, x, weight, eps, rmsnorm_weight_offset=rmsnorm_weight_offset)


# Kernels that have no tensor op

record_rnn_cell = _without_gradient(proving(cells.record_rnn_cell, RECURRENCE["tanh"]))
record_lstm_cell = _without_gradient(proving(cells.record_lstm_cell, RECURRENCE["lstm"]))
record_gru_cell = _without_gradient(proving(cells.record_gru_cell, RECURRENCE["gru"]))
record_rprop_step = _without_gradient(proving(rprop.record_rprop_step, RPROP_STEP))
record_threefry2x32 = _without_gradient(proving(threefry.record_threefry2x32, THREEFRY))

run_fused_ffn = runner(record_fused_ffn)
run_fused_ffn_from_rmsnorm_stats = runner(record_fused_ffn_from_rmsnorm_stats)
run_linear = runner(record_linear)
run_rmsnorm = runner(record_rmsnorm)
run_rmsnorm_stats = runner(record_rmsnorm_stats)
run_cross_entropy = runner(record_cross_entropy)
run_mse_loss = runner(record_mse_loss)
run_fused_ffn_backward = runner(record_fused_ffn_backward)
run_linear_backward = runner(record_linear_backward)
run_rmsnorm_backward = runner(record_rmsnorm_backward)
run_rnn_cell = runner(record_rnn_cell)
run_lstm_cell = runner(record_lstm_cell)
run_gru_cell = runner(record_gru_cell)
run_rprop_step = runner(record_rprop_step)
run_threefry2x32 = runner(record_threefry2x32)

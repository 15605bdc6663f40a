"""A mixture of experts: each token goes through a few of many small MLPs, which a router's logits choose."""

import functools
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.experts import MAX_EXPERTS, Stack
from gpuffn.kernels.experts_backward import Gradients, record_experts_backward
from gpuffn.kernels.experts_forward import Mixture, most_tokens, record_experts
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.operands import MAX_COLUMNS, Operand, chunks
from gpuffn.kernels.problem import PRECISIONS, Problem
from gpuffn.kernels.stages import current_stage
from gpuffn.ops.common import float_operand, recorder, tensor_op
from gpuffn.ops.gradients import backpropagate
from gpuffn.ops.linear import ACTIVATIONS
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.products import RMSNormLike, as_norm
from gpuffn.ops.shapes import concat
from gpuffn.ops.widening import widened
from gpuffn.runtime.device import Device
from gpuffn.runtime.tape import Tape, is_taping, track, track_without_rule
from gpuffn.runtime.tensor import Tensor, require_device
from gpuffn.verify.experts import ExpertsBackwardUse, ExpertsUse
from gpuffn.verify.proof import proven


class ExpertWeights(NamedTuple):
    """The weights of all the experts of one layer."""

    gate: Stack
    """[experts, width, hidden]"""
    up: Stack
    """[experts, width, hidden]"""
    down: Stack
    """[experts, hidden, width]"""
    gate_up_bias: Tensor | None = None
    """[experts, width, 2], with the gate's bias before the up projection's."""
    down_bias: Tensor | None = None
    """[experts, hidden]"""
    scales: Tensor | None = None
    """[experts], a factor for each expert's output."""


def _floats(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
    values = widened(float_operand(name, value))
    checks.same_shape(name, values.shape, shape)
    return values


def _optional_floats(name: str, value: object, shape: tuple[int, ...]) -> Tensor | None:
    return None if value is None else _floats(name, value, shape)


def _pair(name: str, value: object, parts: str) -> tuple[object, object]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"{name} must be a pair ({parts}), got {value!r:.60}")
    return value[0], value[1]


def _require_stacks(weights: ExpertWeights, device: Device) -> None:
    if not isinstance(weights, ExpertWeights):
        raise ArgumentTypeError(f"weights must be ExpertWeights, got {type(weights).__name__}")
    for name, stack in (("weights.gate", weights.gate), ("weights.up", weights.up), ("weights.down", weights.down)):
        if not isinstance(stack, Stack):
            raise ArgumentTypeError(f"{name} must be a stack of experts, got {type(stack).__name__}")
        require_device(name, stack.buffers[0].device, device)
    experts, width, hidden = weights.gate.shape
    checks.same_shape("weights.up", weights.up.shape, (experts, width, hidden))
    checks.same_shape("weights.down", weights.down.shape, (experts, hidden, width))
    checks.integer("the number of experts", experts, 1, MAX_EXPERTS)
    checks.integer("each size of an expert", max(width, hidden), 1, MAX_COLUMNS)
    if weights.gate.per_buffer != weights.up.per_buffer:
        raise ArgumentError("weights.gate and weights.up must be made together, to be cut between the same experts")


def _gating(bias: Tensor | None, activation: str, clamped_swiglu: object) -> Epilogue:
    if clamped_swiglu is None:
        return Epilogue(bias, checks.choice("activation", activation, ACTIVATIONS), gated=True)
    alpha, limit = _pair("clamped_swiglu", clamped_swiglu, "alpha, limit")
    return Epilogue(
        bias,
        "clamped_swiglu",
        gated=True,
        alpha=checks.real("clamped_swiglu's alpha", alpha),
        limit=checks.positive("clamped_swiglu's limit", limit),
    )


def _folded_norm(norm: RMSNormLike | None, hidden: int) -> Norm | None:
    if norm is None:
        return None
    folded = as_norm(norm)
    return Norm(_floats("norm's weight", folded.weight, (hidden,)), checks.real("norm's eps", folded.eps, 0.0))


def _shared_expert(shared: object, tokens: int, hidden: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The shared expert's output, and its gate as [tokens, 1]."""
    if shared is None:
        return None, None
    output, given_gate = _pair("shared", shared, "output, gate")
    gate = float_operand("shared's gate", given_gate)
    if gate.shape == (tokens,):
        gate = gate.reshape(tokens, 1)
    return _floats("shared's output", output, (tokens, hidden)), _floats("shared's gate", gate, (tokens, 1))


class _Rows(NamedTuple):
    """The operands that have a row for each token."""

    x: Tensor
    logits: Tensor
    shared_output: Tensor | None
    shared_gate: Tensor | None
    residual: Tensor | None

    def some(self, first: int, count: int) -> "_Rows":
        return _Rows._make(None if each is None else each[first : first + count] for each in self)


def _use(mixture: Mixture, rows: _Rows, precision: str) -> ExpertsUse:
    experts, width, hidden = mixture.gate.shape
    dtypes = mixture.gate.dtype, mixture.up.dtype, mixture.down.dtype
    assert mixture.gating.activation
    return ExpertsUse(
        Problem(len(rows.x), width, hidden, dtypes, gated=True, precision=precision, stage=current_stage()),
        experts,
        mixture.chosen,
        mixture.gating.activation,
        biases=mixture.gating.bias is not None,
        down_biases=mixture.down_bias is not None,
        scales=mixture.scales is not None,
        shared=rows.shared_output is not None,
        residual=rows.residual is not None,
        norm=mixture.norm is not None,
    )


def _routed_gradients(grad: Tensor, mixture: Mixture, rows: _Rows, use: ExpertsUse) -> list[Tensor | None]:
    """The gradients that pass through the chosen experts: those of x, the norm's weight and the logits."""
    active = recorder()
    backward = ExpertsBackwardUse(use, mixture.renormalize)

    def through_experts(input: Tensor) -> Gradients:
        with proven(active.device, backward):
            return record_experts_backward(active, grad, input, rows.logits, mixture, backward.layout(active.device))

    norm = mixture.norm
    if norm is None:
        grads = through_experts(rows.x)
        return [grads.input, None, grads.logits]
    tape = Tape([rows.x, norm.weight])
    normed = tape.run(lambda: rms_norm(rows.x, norm.weight, norm.eps))
    grads = through_experts(normed)
    return [*backpropagate(tape, [(normed, grads.input)], [rows.x, norm.weight], frees=True), grads.logits]


def _gradients(
    mixture: Mixture, rows: _Rows, use: ExpertsUse, grads: list[Tensor], wanted: list[bool]
) -> list[Tensor | None]:
    """The gradients of x, the norm's weight, the logits, the shared expert's output and gate, and the residual."""
    (grad,) = grads
    *wants_routed, wants_shared_output, wants_shared_gate, _ = wanted
    routed = _routed_gradients(grad, mixture, rows, use) if any(wants_routed) else [None, None, None]
    grad_shared_output = None
    grad_shared_gate = None
    if rows.shared_gate is not None and wants_shared_output:
        grad_shared_output = grad * rows.shared_gate * mixture.scale
    if rows.shared_output is not None and wants_shared_gate:
        grad_shared_gate = (grad * rows.shared_output).sum(1, keepdims=True) * mixture.scale
    return [*routed, grad_shared_output, grad_shared_gate, grad]


def _mix(mixture: Mixture, rows: _Rows, precision: str) -> Tensor:
    """The op on tokens whose tensors all fit their bindings."""
    active = recorder()
    use = _use(mixture, rows, precision)
    with proven(active.device, use):
        output = record_experts(
            active,
            rows.x,
            rows.logits,
            mixture,
            use.layout(active.device),
            shared_output=rows.shared_output,
            shared_gate=rows.shared_gate,
            residual=rows.residual,
        )
    if is_taping():
        norm_weight = mixture.norm.weight if mixture.norm else None
        inputs = [rows.x, norm_weight, rows.logits, rows.shared_output, rows.shared_gate, rows.residual]
        frozen = [mixture.gating.bias, mixture.down_bias, mixture.scales]
        saved = [rows.x, norm_weight, rows.logits, rows.shared_output, rows.shared_gate, *frozen]
        track(inputs, [output], functools.partial(_gradients, mixture, rows, use), saved)
        track_without_rule("An expert's bias or scale", frozen, [output])
    return output


@tensor_op
def mixture_of_experts(
    x: Operand,
    logits: Operand,
    weights: ExpertWeights,
    *,
    chosen: int,
    renormalize: bool = True,
    norm: RMSNormLike | None = None,
    activation: str = "silu",
    clamped_swiglu: tuple[float, float] | None = None,
    shared: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    residual: Operand | None = None,
    precision: str = "exact",
) -> Tensor:
    """residual + scale · Σ weight · expert(norm(x)) in f32, over the `chosen` experts that have the highest logits.

    x is [tokens, hidden], and `logits` are the router's, [tokens, experts]. The weights are a softmax of the logits:
    over the chosen experts with `renormalize`, and otherwise over all. An expert is down(activation(gate(x)) · up(x)).
    `clamped_swiglu`, a pair (alpha, limit), takes the place of that activation and product. `shared` is the output of
    an expert that every token uses, with its weight for each token. It joins the sum.

    The experts are frozen: their weights, biases and scales have no gradient. All the other tensors have one.
    """
    device = recorder().device
    _require_stacks(weights, device)
    experts, width, hidden = weights.gate.shape
    input = widened(float_operand("x", x))
    if input.ndim != 2 or input.shape[1] != hidden:
        raise ArgumentError(f"x must have shape [tokens, {hidden}] for these experts, got {input.shape}")
    tokens = len(input)
    shared_output, shared_gate = _shared_expert(shared, tokens, hidden)
    rows = _Rows(
        input,
        _floats("logits", logits, (tokens, experts)),
        shared_output,
        shared_gate,
        _optional_floats("residual", residual, input.shape),
    )
    gate_up_bias = _optional_floats("weights.gate_up_bias", weights.gate_up_bias, (experts, width, 2))
    mixture = Mixture(
        weights.gate,
        weights.up,
        weights.down,
        chosen=checks.integer("chosen", chosen, 1, experts),
        renormalize=bool(renormalize),
        norm=_folded_norm(norm, hidden),
        gating=_gating(gate_up_bias, activation, clamped_swiglu),
        down_bias=_optional_floats("weights.down_bias", weights.down_bias, (experts, hidden)),
        scales=_optional_floats("weights.scales", weights.scales, (experts,)),
        scale=checks.real("scale", scale),
    )
    if checks.choice("precision", precision, PRECISIONS) == "fast":
        decide_on_matrix_units(device)
    if not tokens:
        return recorder().empty(input.shape)
    step = most_tokens(device, mixture)
    if tokens <= step:
        return _mix(mixture, rows, precision)
    return concat([_mix(mixture, rows.some(first, count), precision) for first, count in chunks(tokens, step)])

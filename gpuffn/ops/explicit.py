"""The ops that name their recorder, `record_x`, and their `run_x` forms. Each has the gradient of its plain equivalent."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpuffn.kernels import ffn, linear, losses, rmsnorm, rprop, threefry
from gpuffn.kernels.rnn import cells
from gpuffn.ops.common import float_operand
from gpuffn.ops.elementwise import sqrt
from gpuffn.ops.gradients import track_as
from gpuffn.ops.linear import fused_ffn
from gpuffn.ops.linear import linear as plain_linear
from gpuffn.ops.losses import cross_entropy
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.opaque import tensors_in
from gpuffn.runtime.current import within
from gpuffn.runtime.op import Record, runner
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping, track_without_rule, untracked
from gpuffn.runtime.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def _public(
    record: Record[P, R], plain: Callable[..., Any] | None = None, results: int | None = None
) -> tuple[Record[P, R], Callable[P, R]]:
    """`plain` takes the same arguments and gives the results, or the first `results` of them."""

    @functools.wraps(record)
    def tracked(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not is_taping():
            return record(recorder, *args, **kwargs)
        result = untracked(lambda: record(recorder, *args, **kwargs))
        outputs = list(tensors_in(result))
        inputs = list(tensors_in((*args, *(value for name, value in kwargs.items() if name != "output_buffer"))))
        count = len(outputs[:results]) if plain else 0
        if plain:
            within(recorder, lambda: track_as(functools.partial(plain, *args, **kwargs), inputs, outputs[:count]))
        track_without_rule(record.__name__, inputs, outputs[count:])
        return result

    return tracked, runner(tracked)


def _ffn(input: Any, w_gate: Any, w_up: Any, *_: object, **options: Any) -> Tensor:
    return fused_ffn(
        input,
        w_gate,
        w_up,
        **{name: options[name] for name in ("activation", "alpha", "swiglu_limit") if name in options},
    )


def _ffn_from_stats(input: Any, inv_rms: Any, norm_weight: Any, *rest: Any, **options: Any) -> Tensor:
    x, weight = float_operand("input", input), float_operand("norm_weight", norm_weight).astype("f32")
    factors = float_operand("inv_rms", inv_rms).reshape(*x.shape[:-1], 1)
    return _ffn(x * factors * (weight + bool(options.get("rmsnorm_weight_offset"))), *rest, **options)


def _sum(input: Any, residual: Any) -> Tensor:
    x = float_operand("input", input)
    return x if residual is None else x.astype("f32") + residual


def _stats(input: Any, residual: Any = None, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    total = _sum(input, residual)
    return total, 1 / sqrt((total.astype("f32") ** 2).mean(-1) + eps)


def _rmsnorm(input: Any, weight: Any, eps: float = 1e-6, **options: Any) -> Tensor:
    factors = float_operand("weight", weight).astype("f32") + bool(options.get("rmsnorm_weight_offset"))
    normed = rms_norm(_sum(input, options.get("pre_residual")), factors, eps)
    return _sum(normed, options.get("residual")) * float(options.get("output_scale", 1.0))


record_fused_ffn, run_fused_ffn = _public(ffn.record_fused_ffn, _ffn)
record_fused_ffn_from_rmsnorm_stats, run_fused_ffn_from_rmsnorm_stats = _public(
    ffn.record_fused_ffn_from_rmsnorm_stats, _ffn_from_stats
)
record_linear, run_linear = _public(
    linear.record_linear, lambda input, weight, bias=None, **_: plain_linear(input, weight, bias)
)
record_rmsnorm, run_rmsnorm = _public(rmsnorm.record_rmsnorm, _rmsnorm)
record_rmsnorm_stats, run_rmsnorm_stats = _public(rmsnorm.record_rmsnorm_stats, _stats)
record_cross_entropy, run_cross_entropy = _public(losses.record_cross_entropy, cross_entropy, 1)
record_mse_loss, run_mse_loss = _public(
    losses.record_mse_loss, lambda input, target: ((_sum(input, None).astype("f32") - target) ** 2).mean(), 1
)

record_fused_ffn_backward, run_fused_ffn_backward = _public(ffn.record_fused_ffn_backward)
record_linear_backward, run_linear_backward = _public(linear.record_linear_backward)
record_rmsnorm_backward, run_rmsnorm_backward = _public(rmsnorm.record_rmsnorm_backward)
record_rnn_cell, run_rnn_cell = _public(cells.record_rnn_cell)
record_lstm_cell, run_lstm_cell = _public(cells.record_lstm_cell)
record_gru_cell, run_gru_cell = _public(cells.record_gru_cell)
record_rprop_step, run_rprop_step = _public(rprop.record_rprop_step)
record_threefry2x32, run_threefry2x32 = _public(threefry.record_threefry2x32)

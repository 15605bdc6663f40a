"""What a LoRA adds to a product. The product takes it as a bias for each token, so its own weights stay packed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuffn.errors import UnsupportedError
from gpuffn.kernels.lora import Factors, record_lora
from gpuffn.kernels.lora_bank import Bank, record_bank_at_once, record_bank_in_halves
from gpuffn.kernels.lora_tiles import Tiles
from gpuffn.kernels.lora_training import Projection
from gpuffn.kernels.matmul import Norm
from gpuffn.ops.common import recorder
from gpuffn.ops.linear import linear
from gpuffn.ops.products import RMSNormLike
from gpuffn.ops.widening import widened
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tape import is_taping, track
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import LoRABankUse, LoRAUse, TrainedLoRAUse


def frozen_low_rank(x: Tensor, factors: Factors, norm: RMSNormLike | None, bias: Tensor | None) -> Tensor:
    """norm(x) · aᵀ · bᵀ + bias, for factors that are not trained. It joins the open recorder."""
    if is_taping() or not factors.suit_one_dispatch(x):
        low = linear(x, factors.a, norm=norm, label="lora")
        return linear(low, factors.b, bias, label="lora")
    with proven(x.device, LoRAUse(norm=norm is not None, bias=bias is not None)):
        return record_lora(recorder(), x, factors, Norm(norm.weight, norm.eps) if norm else None, bias)


def chosen_low_rank(x: Tensor, bank: Bank, tiles: Tiles, norm: RMSNormLike | None, bias: Tensor | None) -> Tensor:
    """`frozen_low_rank`, where `tiles` choose each row's factors from the bank. It has no gradient."""
    if len(x) != tiles.tiling.tokens:
        raise UnsupportedError(
            f"A LoRA that is chosen by name needs layers with one row for each token, got {len(x)} rows "
            f"for {tiles.tiling.tokens} tokens"
        )
    x = widened(x)
    use = LoRABankUse(
        norm=norm is not None,
        bias=bias is not None,
        at_once=bank.suits_one_dispatch(x, tiles),
        tile_tokens=tiles.tiling.tile_tokens,
        aligned=x.shape[1] % 4 == 0,
    )
    record = record_bank_at_once if use.at_once else record_bank_in_halves
    with proven(x.device, use):
        return record(recorder(), x, bank, tiles, Norm(norm.weight, norm.eps) if norm else None, bias)


class Term(NamedTuple):
    """It adds scale · dropout(x) · aᵀ · bᵀ to some columns of a product."""

    a: Tensor
    b: Tensor
    scale: float
    columns: range
    dropout: Callable[[Tensor], Tensor] | None = None
    grads: tuple[Tensor, Tensor] | None = None
    """Tensors to which the gradients of a and b are added in place. The tape then gets none for them."""


def _zeros(shape: tuple[int, ...]) -> Tensor:
    return record_elementwise(recorder(), "fill", "a", [0.0], recorder().empty(shape))


def _columns(matrix: Tensor, columns: range) -> Tensor:
    return matrix.restrided((len(matrix), len(columns)), matrix.strides, columns.start)


def _gaps(terms: Sequence[Term], width: int) -> list[range]:
    """The columns that no term has."""
    starts = [0, *(term.columns.stop for term in terms)]
    stops = [*(term.columns.start for term in terms), width]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def trained_low_rank(x: Tensor, terms: Sequence[Term], width: int, label: str) -> Tensor:
    """The terms, which are in the order of their columns, as [tokens, width]. They are one step of the tape."""
    active = recorder()
    if not x.is_contiguous or x.dtype != "f32":
        x = x.astype("f32")
    output = active.empty((len(x), width))
    for gap in _gaps(terms, width):
        record_elementwise(active, "fill", "a", [0.0], _columns(output, gap))
    inputs = [term.dropout(x) if term.dropout else x for term in terms]
    projections = [Projection(term.a, term.b, term.scale) for term in terms]
    with proven(x.device, TrainedLoRAUse()):
        lows = [
            projection.forward(active, input, _columns(output, term.columns), label)
            for term, projection, input in zip(terms, projections, inputs, strict=True)
        ]
    # Without dropout the terms have one input, whose gradient they add up in one tensor.
    distinct_inputs = list({id(input): input for input in inputs}.values())
    factors = [factor for term in terms for factor in (term.a, term.b)]

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        grad = Strided.of(recorder().contiguous(grads[0]))
        input_grads: dict[int, Tensor | None] = dict.fromkeys(map(id, distinct_inputs))
        factor_grads: list[Tensor | None] = []
        wants_input_grad = any(wanted[: len(distinct_inputs)])
        for term, projection, input, low in zip(terms, projections, inputs, lows, strict=True):
            grad_a, grad_b = term.grads or (_zeros(term.a.shape), _zeros(term.b.shape))
            own_grad = grad.columns(term.columns.start, term.columns.stop)
            factor_grads += [None, None] if term.grads else [grad_a, grad_b]
            with proven(x.device, TrainedLoRAUse()):
                grad_low = projection.backward(recorder(), input, low, own_grad, grad_a, grad_b)
                if wants_input_grad:
                    input_grads[id(input)] = projection.input_gradient(recorder(), grad_low, input_grads[id(input)])
        return [*input_grads.values(), *factor_grads]

    track([*distinct_inputs, *factors], [output], rule, [*distinct_inputs, *factors])
    return output

"""Scaled dot-product attention."""

from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.flash_attention import (
    Attention,
    in_quads,
    record_attention,
    record_attention_backward,
)
from gpuffn.kernels.flash_schedules import MAX_HEAD_SIZE
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import broadcast, float_operand, operand, recorder, summed_to, tensor_op
from gpuffn.ops.elementwise import compute, exp, result_dtype
from gpuffn.ops.shapes import concat
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor, tensors_device
from gpuffn.verify.attention import FlashAttentionUse
from gpuffn.verify.proof import proving

_record_forward = proving(record_attention, lambda inputs: FlashAttentionUse.of("output", inputs))
_record_backward = proving(record_attention_backward, lambda kind, inputs, *_: FlashAttentionUse.of(kind, inputs))


def _leading_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The output's axes up to its heads, and the same with those split into key heads and the group of each."""
    shapes = f"got shapes {q.shape}, {k.shape} and {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ArgumentError(f"q, k and v must be [..., heads, tokens, size], {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"k must have the size of q and the tokens of v, {shapes}")
    if not all(1 <= x.shape[-1] <= MAX_HEAD_SIZE for x in (k, v)):
        raise ArgumentError(f"q, k and v must have a last axis of 1 to {MAX_HEAD_SIZE} values, {shapes}")
    try:
        batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (key_heads,) = np.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2], (1,))
    except ValueError:
        raise ArgumentError(f"q, k and v must have leading axes that broadcast together, {shapes}") from None
    heads = key_heads if q.shape[-3:-2] in ((), (1,)) else q.shape[-3]
    group = heads // max(1, key_heads)
    if heads != key_heads * group:
        raise ArgumentError(f"q must have a multiple of the heads of k and v, {shapes}")
    return (*batch, heads) if max(q.ndim, k.ndim, v.ndim) > 2 else (), (*batch, key_heads, group)


def _additive_mask(mask: object, scores: tuple[int, ...]) -> Tensor:
    given = operand("mask", mask) if tensors_device(mask) else checks.array("mask", mask)
    sizes = zip(given.shape[::-1], scores[::-1], strict=False)
    if given.ndim > len(scores) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(f"mask must broadcast to the scores' shape {scores}, got shape {given.shape}")
    if isinstance(given, Tensor):
        if given.is_float:
            return given
        if given.dtype == "bool":
            return compute("attention_mask", "select(-infinity(), 0.0, a != 0.0)", [given])
    elif given.dtype.kind not in "iu":
        once = given[tuple(slice(None if stride else 1) for stride in given.strides)]  # what is repeated stays so
        return float_operand("mask", np.where(once, np.float32(0), np.float32(-np.inf)) if once.dtype == bool else once)
    raise ArgumentTypeError(
        f"mask must hold floats to add, or booleans for what to keep, such as `mask != 0`, got {given.dtype}"
    )


def _band(queries: int, keys: int, causal: object, window: object) -> tuple[int, int]:
    if not isinstance(causal, bool | np.bool_):
        raise ArgumentTypeError(f"causal must be True or False, got {causal!r:.60}")
    if window is not None:
        return keys - queries - checks.integer("window", window) + 1, keys - queries
    return -queries, keys - queries if causal else keys


def _by_query_head(x: Tensor, grouped: tuple[int, ...], last: tuple[int, ...]) -> Tensor:
    full = broadcast(x, (*grouped[:-2], grouped[-2] * grouped[-1], *last))
    *batch, head, row, column = full.strides
    return full.restrided((*grouped, *last), (*batch, head * grouped[-1], head, row, column))


def _by_key_head(x: Tensor, grouped: tuple[int, ...]) -> Tensor:
    full = broadcast(x, (*grouped[:-1], *x.shape[-2:]))
    return full.restrided((*grouped, *x.shape[-2:]), (*full.strides[:-2], 0, *full.strides[-2:]))


@tensor_op
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool = False,
    mask: Operand | None = None,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """softmax(q · kᵀ · scale + mask) · v, on [..., heads, tokens, size], without ever storing the scores.

    Leading axes broadcast, and consecutive heads of q may share a head of k and v. `scale` is 1 / √size unless given.
    With `causal`, the queries are the last of the keys, and each sees no key after its own. With `window`, each sees
    only that many keys, ending at its own. `mask` broadcasts to [..., heads, queries, keys]: floats are added to the
    scores, and booleans say which to keep. A query that sees no key gives zeros.
    """
    query, key, value = float_operand("q", q), float_operand("k", k), float_operand("v", v)
    leading, _ = _leading_shapes(query, key, value)
    (queries, key_size), keys = query.shape[-2:], key.shape[-2]
    band = _band(queries, keys, causal, window)
    factor = key_size**-0.5 if scale is None else checks.real("scale", scale)
    bias = None if mask is None else _additive_mask(mask, (*leading, queries, keys))
    return banded_attention(query, key, value, factor, band, bias)


def _with_sinks(output: Tensor, statistics: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more term in a softmax's sum, with a value of 0. The gradient's kernels need only the new sum."""
    largest = statistics[..., :1]
    total = statistics[..., 1:]
    with_sink = total + exp(sinks - largest)
    return output * (total / with_sink), concat([largest, with_sink], -1)


def banded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    factor: float,
    band: tuple[int, int],
    bias: Tensor | None = None,
    spans: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`attention` in the terms of its kernel, within an open recorder. `sinks` has each head's score for no key."""
    leading, grouped = _leading_shapes(query, key, value)
    (queries, key_size), (keys, value_size) = query.shape[-2:], value.shape[-2:]
    operands = [query, key, value, bias, sinks]
    shape = (*leading, queries, value_size)
    dtype = result_dtype([query, key, value])
    if 0 in (*shape, keys):
        output = record_elementwise(recorder(), "fill", "a", [0.0], recorder().empty(shape, dtype))
        track(operands, [output], lambda *_: [None] * len(operands))
        return output

    padded = in_quads(recorder(), query)
    inputs = Attention(
        _by_query_head(padded, grouped, padded.shape[-2:]),
        _by_key_head(in_quads(recorder(), key), grouped),
        _by_key_head(in_quads(recorder(), value), grouped),
        None if bias is None else _by_query_head(bias, grouped, (queries, keys)),
        factor,
        band,
        spans,
    )
    wide, statistics = _record_forward(recorder(), inputs)
    if sinks is not None:
        wide, statistics = untracked(lambda: _with_sinks(wide, statistics, sinks.reshape(*grouped[-2:], 1, 1)))
    output = untracked(lambda: wide[..., :value_size].reshape(shape))
    if output.dtype != dtype or not output.is_contiguous:
        output = compute("astype", "a", [output], dtype)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        grad = in_quads(recorder(), grads[0])
        grad = _by_query_head(grad, grouped, grad.shape[-2:])
        known = concat([statistics, (grad * wide).sum(-1, keepdims=True)], -1)

        def backward(kind: str) -> Tensor:
            return _record_backward(recorder(), kind, inputs, grad, known)

        def ungrouped(full: Tensor) -> Tensor:
            return full.reshape(*leading, *full.shape[-2:])

        def over_groups(full: Tensor, x: Tensor) -> Tensor:
            return summed_to(full[..., : x.shape[-1]], (*x.shape[:-2], 1, *x.shape[-2:])).reshape(x.shape)

        results: list[Tensor | None] = [None] * len(operands)
        if wanted[0]:
            results[0] = summed_to(ungrouped(backward("grad_queries"))[..., :key_size], query.shape)
        if wanted[1] or wanted[2]:
            both = backward("grad_keys")
            results[1] = over_groups(both, key) if wanted[1] else None
            results[2] = over_groups(both[..., inputs.k.shape[-1] :], value) if wanted[2] else None
        if wanted[3] and bias is not None:
            results[3] = summed_to(ungrouped(backward("grad_mask")), bias.shape)
        if wanted[4] and sinks is not None:
            largest, total, dot = (known[..., column] for column in range(3))
            shares = exp(sinks.reshape(*grouped[-2:], 1) - largest) / total
            results[4] = -summed_to(shares * dot, (*grouped[-2:], 1)).reshape(sinks.shape)
        return results

    track(operands, [output], rule, [*operands, wide])
    return output

"""Rotary position embedding."""

from typing import Any

import numpy as np

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.rope import MAX_SIZE, record_rope, turns_table
from gpuffn.ops.common import broadcast, float_operand, operand, recorder, tensor_op
from gpuffn.runtime.tape import track
from gpuffn.runtime.tensor import Tensor, convert, tensor, tensors_device
from gpuffn.verify.attention import ROPE
from gpuffn.verify.proof import proving

_record_rope = proving(record_rope, ROPE)


def rope_frequencies(size: int, base: float) -> Array:
    """The angle of each pair of a vector at position 1."""
    frequencies: Array = base ** (-np.arange(0, size, 2) / size)
    return frequencies


def _positions(given: object, shape: tuple[int, ...]) -> Tensor:
    """One i32 for each vector of a tensor of `shape`."""
    if tensors_device(given):
        found = operand("positions", given)
        if found.is_float or found.dtype == "bool":
            raise ArgumentTypeError(f"positions must hold integers, got {found.dtype if found.is_float else 'a mask'}")
    else:
        found = tensor(convert("positions", given, "i32"), device=recorder().device)
    needed = (*shape[:-3], shape[-2])
    sizes = zip(found.shape[::-1], needed[::-1], strict=False)
    if found.ndim > len(needed) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(f"positions must broadcast to the batch and tokens of x, {needed}, got shape {found.shape}")
    full = broadcast(found if found.dtype == "i32" else found.astype("i32"), needed)
    heads = (0,) if len(shape) > 2 else ()
    return full.restrided(shape[:-1], (*full.strides[:-1], *heads, full.strides[-1]))


@tensor_op
def rope(x: Operand, positions: Operand, *, base: float = 10000.0, interleaved: bool = False) -> Tensor:
    """Rotary position embedding: pair i of each vector is turned by the angle position / base^(2i / size).

    x is [..., heads, tokens, size]. `positions` has integers, as [tokens] or [..., tokens], and all heads share them.
    A pair is a value from each half of the vector, as in transformers' Llama, or with `interleaved` two neighbours.
    """
    input, base = float_operand("x", x), checks.positive("base", base)
    if input.ndim < 2 or input.shape[-1] % 2 or input.shape[-1] > MAX_SIZE:
        raise ArgumentError(
            f"x must be [..., heads, tokens, size], with an even size of at most {MAX_SIZE}, got shape {input.shape}"
        )
    if not isinstance(interleaved, bool | np.bool_):
        raise ArgumentTypeError(f"interleaved must be True or False, got {interleaved!r:.60}")
    turns = turns_table(input.device, rope_frequencies(input.shape[-1], base))
    return rotated(input, _positions(positions, input.shape), turns, interleaved)


def rotated(input: Tensor, places: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
    """`rope` in the terms of its kernel, within an open recorder."""
    output = _record_rope(recorder(), input, places, frequencies, interleaved)

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        return [_record_rope(recorder(), grads[0], places, frequencies, interleaved, inverse=True)]

    track([input], [output], rule, [places])
    return output

"""The `@` operator."""

import math
from typing import Any

from gpuffn.errors import ArgumentError
from gpuffn.kernels.batched_matmul import record_batched_matmul, suits_dense
from gpuffn.kernels.matmul import record_long_matmul
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import broadcast, broadcast_shape, operand, recorder, summed_to, tensor_op
from gpuffn.ops.elementwise import result_dtype
from gpuffn.ops.searching import on_device
from gpuffn.runtime.elementwise import WGSL_TYPES, record_elementwise
from gpuffn.runtime.tape import track, untracked
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify.families import BATCHED_PRODUCT, LONG_PRODUCT
from gpuffn.verify.proof import proving

_record_batched_matmul = proving(record_batched_matmul, BATCHED_PRODUCT)
_record_long_matmul = proving(record_long_matmul, LONG_PRODUCT)

_WORTH_A_DISPATCH = 1 << 22  # multiply-adds


def strided(matrix: Tensor) -> Strided:
    """As the tuned kernels take it. A matrix of floats, or its transpose, is not copied."""
    if not matrix.is_float:
        matrix = untracked(lambda: matrix.astype("f32"))
    flipped = matrix.restrided(matrix.shape[::-1], matrix.strides[::-1])
    if flipped.is_contiguous and not matrix.is_contiguous:
        return Strided.of(flipped).T
    return Strided.of(recorder().contiguous(matrix))


def matrix_transpose(x: Operand) -> Tensor:
    """A view with the last two axes swapped."""
    x = on_device("x", x)
    if x.ndim < 2:
        raise ArgumentError(f"x must have at least two axes, got shape {x.shape}")
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _has_large_matrices(a: Tensor, b: Tensor, dtype: str) -> bool:
    """Whether each matrix is large enough for a dispatch of its own, with the kernel that a layer's weights have."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    count = math.prod(broadcast_shape(a.shape[:-2], b.shape[:-2]))
    if b.ndim == 2:
        count, rows = 1, count * rows
    is_large = rows * depth * columns * (64 if count == 1 else 1) >= _WORTH_A_DISPATCH
    return dtype == "f32" and is_large and 4 * max(rows, columns) <= a.device.span_bytes


def _record_each_matrix(a: Tensor, b: Tensor, output: Tensor) -> None:
    if b.ndim == 2:
        a, output = (each.reshape(-1, each.shape[-1]) for each in (a, output))
    batch = output.shape[:-2]
    stacks = (broadcast(each, (*batch, *each.shape[-2:])).reshape(-1, *each.shape[-2:]) for each in (a, b, output))
    for left, right, result in zip(*stacks, strict=True):
        _record_long_matmul(recorder(), strided(left), strided(right).T, result, "matmul")


def _product(a: Tensor, b: Tensor, dtype: str) -> Tensor:
    batch, (rows, depth), columns = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    output = recorder().empty((*batch, rows, columns), dtype)
    if not output.size or not depth:
        return record_elementwise(recorder(), "fill", "a", [0], output)
    if not suits_dense(a, b) and _has_large_matrices(a, b, dtype):
        _record_each_matrix(a, b, output)
        return output
    return _record_batched_matmul(
        recorder(), broadcast(a, (*batch, rows, depth)), broadcast(b, (*batch, depth, columns)), output
    )


@tensor_op
def matmul(x1: Operand, x2: Operand) -> Tensor:
    """The matrix product, as `np.matmul` has it. Leading axes broadcast."""
    a, b = operand("x1", x1), operand("x2", x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ArgumentError(f"operands of @ must be [..., m, k] and [..., k, n], got shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    dtype = result_dtype([a, b])
    output = untracked(lambda: _product(a, b, WGSL_TYPES[dtype]))

    def right_gradient(grad: Tensor) -> Tensor:
        if b.ndim == 2:  # one product over the whole batch
            rows = math.prod(a.shape[:-1])
            return a.reshape(rows, b.shape[0]).T @ grad.reshape(rows, b.shape[1])
        return summed_to(matrix_transpose(a) @ grad, b.shape)

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        left = summed_to(grads[0] @ matrix_transpose(b), a.shape) if wanted[0] else None
        return [left, right_gradient(grads[0]) if wanted[1] else None]

    track([a, b], [output], rule, [a, b])
    return output if output.dtype == dtype else output.astype(dtype)

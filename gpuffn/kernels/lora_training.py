"""A LoRA's products in training, and their gradients.

What has a value for each rank is kept as [rank, tokens]. A tile of a product has far fewer tokens than columns, so the
ranks take the tokens' place.
"""

from typing import NamedTuple

from gpuffn.kernels.batched_matmul import record_batched_matmul
from gpuffn.kernels.matmul import record_long_matmul
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided


def _as_batch(matrix: Tensor, transposed: bool = False) -> Tensor:
    order = -1 if transposed else 1
    return matrix.restrided((1, *matrix.shape[::order]), (0, *matrix.strides[::order]))


class Projection(NamedTuple):
    """Its LoRA adds scale · x · aᵀ · bᵀ."""

    a: Tensor
    b: Tensor
    scale: float

    def _to_ranks(self, recorder: CommandRecorder, factor: Strided, rows: Strided) -> Tensor:
        low = recorder.empty((len(self.a), rows.shape[0]))
        return record_long_matmul(recorder, factor, rows, low, "lora", alpha=self.scale)

    def forward(self, recorder: CommandRecorder, x: Tensor, output: Tensor, label: str) -> Tensor:
        """`output` may have any strides. Returns scale · a · xᵀ, for `backward`."""
        low = self._to_ranks(recorder, Strided.of(self.a), Strided.of(x))
        record_batched_matmul(recorder, _as_batch(low, True), _as_batch(self.b, True), _as_batch(output), label)
        return low

    def backward(
        self, recorder: CommandRecorder, x: Tensor, low: Tensor, grad: Strided, grad_a: Tensor, grad_b: Tensor
    ) -> Tensor:
        """Adds to `grad_a` and `grad_b`. Returns the gradient of a · xᵀ."""
        grad_low = self._to_ranks(recorder, Strided.of(self.b).T, grad)
        record_long_matmul(recorder, Strided.of(grad_low), Strided.of(x).T, grad_a, "lora", accumulate=True)
        flipped = record_long_matmul(recorder, Strided.of(low), grad.T, recorder.empty(self.b.shape[::-1]), "lora")
        terms = [flipped.restrided(self.b.shape, flipped.strides[::-1]), grad_b]
        recorder.move(record_elementwise(recorder, "lora", "a + b", terms, recorder.empty(self.b.shape)), grad_b)
        return grad_low

    def input_gradient(self, recorder: CommandRecorder, grad_low: Tensor, earlier: Tensor | None) -> Tensor:
        """It is added to `earlier`, if there is one."""
        total = recorder.empty((grad_low.shape[1], self.a.shape[1])) if earlier is None else earlier
        operands = _as_batch(grad_low, True), _as_batch(self.a), _as_batch(total)
        record_batched_matmul(recorder, *operands, "lora", accumulate=earlier is not None)
        return total

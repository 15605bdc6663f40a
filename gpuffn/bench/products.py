"""Matrix products as graphs that have been checked and are ready to time."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuffn.bench.timing import uncacheable_bytes
from gpuffn.checks import Array
from gpuffn.kernels.gate import record_gate
from gpuffn.kernels.matmul import Epilogue, record_matmul
from gpuffn.kernels.problem import Schedule
from gpuffn.ops.explicit import record_linear
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.runtime.weight import WeightBuffer
from gpuffn.verify import references
from gpuffn.verify.case import TOLERANCE, Case, checked
from gpuffn.verify.weights import random_matrix

Record = Callable[[CommandRecorder, Tensor, Sequence[WeightBuffer]], Tensor]


def fused(schedule: Schedule | None = None, precision: str = "exact") -> Record:
    """The fused FFN of two weights, or the plain product with one."""

    def record(recorder: CommandRecorder, x: Tensor, weights: Sequence[WeightBuffer]) -> Tensor:
        epilogue = Epilogue(activation="silu", gated=True) if len(weights) == 2 else Epilogue()
        output = recorder.empty((x.shape[0], weights[0].shape[0]))
        return record_matmul(
            recorder, x, weights, output, label="product", epilogue=epilogue, schedule=schedule, precision=precision
        )

    return record


def separate(recorder: CommandRecorder, x: Tensor, weights: Sequence[WeightBuffer]) -> Tensor:
    return record_gate(recorder, record_linear(recorder, x, weights[0]), record_linear(recorder, x, weights[1]))


class Product:
    """Copies of one or two random weights. Timed work goes through all of them, so that none stays in a cache."""

    def __init__(
        self, device: Device, dtype: str, hidden: int, rows: int, gated: bool = True, rotate: bool = True
    ) -> None:
        self.device, self._rng = device, np.random.default_rng(0)
        self.matrices = [random_matrix(dtype, rows, hidden, self._rng) for _ in range(1 + gated)]
        self.copies = [[matrix.upload(device) for matrix in self.matrices]]
        self.weight_bytes = sum(weight.nbytes for weight in self.copies[0])
        self.weight_count = len(self.matrices) * rows * hidden
        while rotate and len(self.copies) < 256 and len(self.copies) * self.weight_bytes < uncacheable_bytes(device):
            self.copies.append([matrix.upload(device) for matrix in self.matrices])

    def expected(self, x: Array) -> Array:
        first, *second = (matrix.product(x) for matrix in self.matrices)
        return references.silu(first) * second[0] if second else first

    def case(self, batch: int, record: Record, tolerance: float = TOLERANCE) -> Case:
        values = self._rng.normal(size=(batch, self.matrices[0].shape[1])).astype(np.float32)
        x, recorder = tensor(values, device=self.device), CommandRecorder(self.device)
        # A large batch is bound by arithmetic and gains nothing from a cache, so a slow adapter is spared some copies.
        count = max(1, min(len(self.copies), self.device.work_budget // 2 // (batch * self.weight_count)))
        for weights in self.copies[:count]:
            result = record(recorder, x, weights)
        nbytes = self.weight_bytes + x.nbytes + result.nbytes
        sizes = {"repeats": count, "nbytes": nbytes, "multiply_adds": batch * self.weight_count}
        return checked(recorder, [(result, self.expected(values))], tolerance, **sizes)

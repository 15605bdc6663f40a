"""The table of a row for each id."""

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import UnsupportedError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.batch import Batch
from gpuffn.nn.layer import Initializer, Layer
from gpuffn.nn.placeholders import Kind, is_sizing, stored_as
from gpuffn.ops.common import operand
from gpuffn.ops.elementwise import where
from gpuffn.ops.indexing import embedding
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import is_taping
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer


class Embedding(Layer):
    """A row of `weight` for each id. The row `padding_idx` starts as zeros, and gets no gradient.

    An `exact` table is never quantized.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        exact: bool = False,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        rows = checks.integer("num_embeddings", num_embeddings)
        columns = checks.integer("embedding_dim", embedding_dim)
        if max_norm is not None or scale_grad_by_freq:
            raise UnsupportedError("Embedding has neither max_norm nor scale_grad_by_freq")
        self.padding_idx = (
            None if padding_idx is None else checks.integer("padding_idx", padding_idx, -rows, rows - 1) % rows
        )
        super().__init__(device)
        self.keeps_floats = exact
        self.weight = stored_as(Initializer(key, self.device).normal((rows, columns)), kind=Kind.TABLE, exact=exact)
        if self.padding_idx is not None and not is_sizing():
            self.weight.span(self.padding_idx * columns, columns).write(np.zeros(columns))

    def _forward(self, input: Operand | Batch, scale: float) -> Tensor:
        if isinstance(input, Batch) and isinstance(self.weight, WeightBuffer):
            return input.rows_of(self.weight, scale)
        ids = input.ids if isinstance(input, Batch) else input
        rows = embedding(ids, self.weight, scale=scale)
        if self.padding_idx is None or not is_taping():
            return rows
        return where((operand("ids", ids) == self.padding_idx)[..., None], rows.detach(), rows)

    def __call__(
        self, input: Operand | Batch, *, scale: float = 1.0, recorder: CommandRecorder | None = None
    ) -> Tensor:
        """The rows of some ids, or of a batch's tokens, times `scale`."""

        def work(_: CommandRecorder) -> Tensor:
            return self._taped([], lambda: [self._forward(input, scale)])[0]

        return recording(recorder, self.device, "embedding", work)

    def backward(self, grad_output: Operand, *, recorder: CommandRecorder | None = None) -> None:
        """The weight's gradient for the last call goes into `grads`. Ids have none."""
        self._backward({"grad_output": grad_output}, recorder)

"""A model that gives one vector, or one score, for each text."""

import numpy as np

from gpuffn import nn
from gpuffn.errors import UnsupportedError
from gpuffn.io.pooling import Pooling
from gpuffn.io.shapes import Shapes
from gpuffn.models.base import Decoder, TextEncoder
from gpuffn.ops.norms import rms_norm
from gpuffn.ops.text_pooling import MAX_TEXT_TOKENS, pooled_texts
from gpuffn.runtime.tensor import Tensor


class Pooled(nn.Module):
    """A body, the pooling of each text's tokens, and any dense layers after that. A decoder gives up its head."""

    def __init__(self, body: TextEncoder | Decoder, pooling: Pooling, shapes: Shapes) -> None:
        self.body = body
        self.pooling = pooling
        self.max_positions = min(body.max_positions, MAX_TEXT_TOKENS)
        if isinstance(body, Decoder):
            if body.is_recurrent:
                raise UnsupportedError(f"{shapes.origin}: embedding with recurrent layers is not implemented")
            self.max_positions = min(self.max_positions, body.longest_packed)
            # It needs no logits, and its checkpoint may have no head.
            del body.lm_head.weight
        self.size = len(pooling.modes) * body.hidden_size
        self.dense = []
        for index in range(len(pooling.dense)):
            outputs, _ = shapes.of(f"dense.{index}.weight", None, self.size)
            has_bias = shapes.has(f"dense.{index}.bias")
            self.dense.append(nn.Linear(self.size, outputs, has_bias, label="dense", exact=True))
            self.size = outputs
        if pooling.task == "rerank" and self.size != 1:
            raise UnsupportedError(f"{shapes.origin} is a classifier with {self.size} labels, and a reranker has one")

    def __call__(self, batch: nn.PackedBatch, texts: Tensor, dimensions: int) -> Tensor:
        """The first `dimensions` values for each text. `texts` is as `pooled_texts` takes it."""
        states = self.body.hidden_states(batch) if isinstance(self.body, Decoder) else self.body(batch)
        x = pooled_texts(states, texts, self.pooling.modes)
        for dense, activation in zip(self.dense, self.pooling.dense, strict=True):
            x = dense(x, softcap=1.0) if activation == "tanh" else dense(x, activation=activation)
        x = x[:, :dimensions]
        if not self.pooling.normalize:
            return x
        return rms_norm(x, np.full(dimensions, dimensions**-0.5, np.float32), eps=1e-30)

"""A model that gives one vector, or one score, for each text."""

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.pooling import MAX_TOKENS, record_pooling
from gpuffn.kernels.rmsnorm import record_rmsnorm
from gpuffn.models.batch import Batch
from gpuffn.models.bert import Bert
from gpuffn.models.decoder import Decoder
from gpuffn.models.layers import Linear
from gpuffn.nn.module import Module
from gpuffn.ops.common import recorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import NormUse, PoolingUse


class Pooled(Module):
    def __init__(self, body: Bert | Decoder, weights: Loader) -> None:
        origin, pooling = weights.checkpoint.name, weights.checkpoint.pooling
        if isinstance(body, Decoder) and (obstacle := body.packing_obstacle):
            raise UnsupportedError(f"{origin}: embedding with {obstacle} is not implemented")
        self.body, self.modes = body, pooling.modes if pooling else ("mean",)
        self.activations, self.normalizes = (pooling.dense, pooling.normalize) if pooling else ((), False)
        self.size, self.dense = len(self.modes) * body.config.hidden_size, list[Linear]()
        for index in range(len(self.activations)):
            self.dense.append(Linear.load(weights["dense"], {str(index): None}, self.size, label="dense", exact=True))
            self.size = self.dense[-1].out_features
        if pooling and pooling.task == "rerank" and self.size != 1:
            raise UnsupportedError(f"{origin} is a classifier with {self.size} labels, and a reranker has one")
        longest = body.max_positions if isinstance(body, Bert) else body.longest_packed
        self.max_positions = min(longest, MAX_TOKENS)

    def __call__(self, batch: Batch, texts: Tensor, dimensions: int) -> Tensor:
        """[texts, dimensions]. `texts` is as `record_pooling` takes it."""
        x = self.body.hidden_states(batch)
        with proven(x.device, PoolingUse(self.modes)):
            x = record_pooling(recorder(), x, texts, self.modes)
        for dense, activation in zip(self.dense, self.activations, strict=True):
            x = dense(x, softcap=1.0) if activation == "tanh" else dense(x, activation=activation)
        x = recorder().contiguous(x[:, :dimensions])
        if not self.normalizes:
            return x
        with proven(x.device, NormUse(dimensions, False)):
            return record_rmsnorm(recorder(), x, np.full(dimensions, dimensions**-0.5), eps=1e-30)

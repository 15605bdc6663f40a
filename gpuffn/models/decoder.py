"""What the engine needs of a language model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.operands import MAX_CLASSES
from gpuffn.models.batch import Batch
from gpuffn.models.cache import RECURRENT, Cache, CacheSpec
from gpuffn.models.config import DecoderConfig
from gpuffn.models.layers import Embedding, Linear, RMSNorm
from gpuffn.nn.module import Module
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor


def embedding_and_head(config: DecoderConfig, weights: Loader) -> tuple[Embedding, Linear]:
    """They share one matrix where the config ties them. A stored head outranks that flag, unless it is a copy."""
    if weights.checkpoint.pooling:  # it needs no logits, and may have no head
        weights.ignore("lm_head.weight")
        table = weights.matrix("embed_tokens", None, config.hidden_size)
        return Embedding(table), Linear([table], "head", weights.precision)
    is_tied = config.tie_word_embeddings and (
        not weights.has("lm_head.weight") or weights.are_equal("embed_tokens.weight", "lm_head.weight")
    )
    table = weights.matrix("embed_tokens", None, config.hidden_size, is_head=is_tied)
    if table.shape[0] > (limit := min(MAX_CLASSES, weights.device.span_bytes // 4)):
        raise UnsupportedError(f"{config.origin}: a vocabulary of {table.shape[0]:,} is over the limit of {limit:,}")
    head = table if is_tied else weights.matrix("lm_head", *table.shape, is_head=True)
    return Embedding(table), Linear([head], "head", weights.precision)


class Decoder(Module, ABC):
    """A subclass sets these five attributes, and writes `__call__`. It is called within an open recorder."""

    config: DecoderConfig
    embed_tokens: Embedding
    layers: Sequence[Module]
    norm: RMSNorm
    lm_head: Linear
    logit_scale = 1.0

    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache | None) -> Tensor:
        """The last layer's output, [tokens, hidden size]. The batch's tokens are in the cache afterwards.

        A packed batch has no cache.
        """

    def hidden_states(self, batch: Batch) -> Tensor:
        """Of a packed batch, after the last norm."""
        return self.norm(self(batch, None))

    def logits(self, x: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        """Of the last layer's output. Most of a prompt's tokens need none."""
        softcap = self.config.final_logit_softcapping
        return self.lm_head(x, norm=self.norm, scale=self.logit_scale, softcap=softcap, output_buffer=output_buffer)

    def cache_specs(self) -> list[CacheSpec[Any]]:
        """The specs that are attributes of its modules, each once, in the order of the layers."""
        values = (value for _, module in self.named_modules() for value in vars(module).values())
        return list(dict.fromkeys(value for value in values if isinstance(value, CacheSpec)))

    @property
    def device(self) -> Device:
        return self.embed_tokens.weight.device

    @property
    def vocabulary(self) -> int:
        return self.embed_tokens.weight.shape[0]

    @property
    def precision(self) -> str:
        return self.lm_head.precision

    @functools.cached_property
    def weight_dtypes(self) -> set[str]:
        """Those of all the weights that it multiplies by."""
        return {dtype for _, each in self.named_modules() for dtype in getattr(each, "dtypes", ())}

    @property
    def max_positions(self) -> int:
        return self.config.max_position_embeddings

    @property
    def packing_obstacle(self) -> str | None:
        """What it has that a packed batch cannot run, in words."""
        if any(spec.group == RECURRENT for spec in self.cache_specs()):
            return "recurrent layers"
        return "a mixture of experts" if self.config.experts else None

    @property
    def longest_packed(self) -> int:
        """The most tokens in one sequence of a packed batch, which has only LongRoPE's short factors."""
        return min([self.max_positions, *(spec.long_after for spec in self.cache_specs() if spec.long_after)])

    @functools.cached_property
    def max_step_tokens(self) -> int:
        """The most tokens whose activations each fit a binding. Q, K and V together are under three widest rows."""
        layers = [each for _, each in self.named_modules() if isinstance(each, Linear) and each is not self.lm_head]
        widest = max((max(part.shape) for layer in layers for part in layer.parts), default=self.config.hidden_size)
        of_experts = [getattr(each, "widest", 0) for _, each in self.named_modules()]
        return max(1, self.device.span_bytes // (4 * max(3 * widest, *of_experts)))

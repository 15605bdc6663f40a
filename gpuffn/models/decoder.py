"""What the engine needs of a language model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.io.loader import Loader
from gpuffn.kernels.operands import MAX_CLASSES
from gpuffn.models.batch import Batch
from gpuffn.models.cache import Cache, CacheSpec
from gpuffn.models.config import DecoderConfig
from gpuffn.models.layers import Embedding, Linear, RMSNorm
from gpuffn.nn.module import Module
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor


def embedding_and_head(config: DecoderConfig, weights: Loader) -> tuple[Embedding, Linear]:
    """They share one matrix where the config ties them. A stored head outranks that flag, unless it is a copy."""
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

    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache) -> Tensor:
        """The last layer's output, [tokens, hidden size]. The batch's tokens are in the cache afterwards."""

    def logits(self, x: Tensor, output_buffer: Tensor | None = None) -> Tensor:
        """Of the last layer's output. Most of a prompt's tokens need none."""
        return self.lm_head(x, norm=self.norm, softcap=self.config.final_logit_softcapping, output_buffer=output_buffer)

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
    def max_positions(self) -> int:
        return self.config.max_position_embeddings

    @functools.cached_property
    def max_step_tokens(self) -> int:
        """The most tokens whose activations each fit a binding. Q, K and V together are under three widest rows."""
        layers = [each for _, each in self.named_modules() if isinstance(each, Linear) and each is not self.lm_head]
        widest = max((max(part.shape) for layer in layers for part in layer.parts), default=self.config.hidden_size)
        return max(1, self.device.span_bytes // (4 * 3 * widest))

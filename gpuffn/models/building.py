"""From a checkpoint to its model, built from sizes, and the loader that fills it."""

import functools
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.formats.format import Format
from gpuffn.io.checkpoint import Checkpoint, blaming
from gpuffn.io.gguf.checkpoint import GGUFCheckpoint
from gpuffn.io.loader import Loader
from gpuffn.io.matching import Matching
from gpuffn.io.pooling import Pooling
from gpuffn.models.base import Decoder
from gpuffn.models.pooled import Pooled
from gpuffn.nn.placeholders import from_sizes


def read_config(checkpoint: Checkpoint) -> Any:
    family = checkpoint.family
    settings = checkpoint.settings
    if family.generates:
        settings.require("is_causal", True)
    if checkpoint.generates:
        settings.require("use_bidirectional_attention", False, "vision")
    with blaming(settings.origin):
        return family.read_config(settings, checkpoint.shapes)


def _sized_body(checkpoint: Checkpoint, config: Any) -> Any:
    with blaming(checkpoint.settings.origin):
        body = from_sizes(lambda: checkpoint.family.model(config))
    if isinstance(body, Decoder):
        body.require_attributes()
        if isinstance(checkpoint, GGUFCheckpoint):
            body.stored_orders = checkpoint.table.orders_for(config)
    return body


def decoder_loader(checkpoint: Checkpoint, config: Any, quantize: Format | None, precision: str) -> Loader[Decoder]:
    decoder: Decoder = _sized_body(checkpoint, config)
    match = functools.partial(Matching, decoder, checkpoint, quantize, ignored=decoder.ignored)
    return Loader(decoder, match, precision)


def require_no_lora(encoder: Checkpoint) -> None:
    if encoder.lora:
        raise UnsupportedError(f"{encoder.lora.name}: a LoRA on a model that embeds or reranks is not implemented")


def pooled_loader(checkpoint: Checkpoint, config: Any, quantize: Format | None, precision: str) -> Loader[Pooled]:
    require_no_lora(checkpoint)
    body = _sized_body(checkpoint, config)
    pooling = checkpoint.pooling or Pooling("embed", ("mean",))
    with blaming(checkpoint.name):
        pooled = from_sizes(lambda: Pooled(body, pooling, checkpoint.shapes))
    ignored = {"lm_head", *body.ignored} if isinstance(body, Decoder) else ()
    match = functools.partial(Matching, pooled, checkpoint, quantize, root="body.", ignored=ignored)
    return Loader(pooled, match, precision)

"""GGUF has no key for some settings. So a file's header is read back, and must describe the model that it came from."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.llm.encoder_plan import EncoderPlan
from gpuffn.llm.plan import BasePlan, Plan
from gpuffn.models.bert import Bert
from gpuffn.models.decoder import Decoder
from gpuffn.models.rope import RopeConfig
from gpuffn.text.vocabularies.byte_level import PROBE

# How the tensors are laid out, and what the header may shorten.
_MAY_DIFFER = {"origin", "norm_offset", "linear_tiled_heads", "tie_word_embeddings", "max_position_embeddings"}


def body_of(plan: BasePlan) -> Bert | Decoder:
    if isinstance(plan, EncoderPlan):
        return plan.network.body
    assert isinstance(plan, Plan)
    return plan.decoder


def _values(name: str, value: Any, longest: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, RopeConfig):
        yield from [(f"{name}.magnitude", value.magnitude), (f"{name}.query_growth", value.query_growth.beta)]
        if value.settings.get("rope_type") in ("yarn", "linear"):  # the others' factors are tensors
            yield f"{name}.frequencies", np.log(value.frequencies[0])
    elif dataclasses.is_dataclass(value) or isinstance(value, Mapping | tuple):
        items = (
            enumerate(value)
            if isinstance(value, tuple)
            else (value if isinstance(value, Mapping) else vars(value)).items()
        )
        for key, item in items:
            if key not in _MAY_DIFFER and not (key == "window" and (item or math.inf) >= longest):
                yield from _values(f"{name}.{key}".lstrip("."), item, longest)
    else:
        yield name, value


def _described(plan: BasePlan, longest: int) -> dict[str, Any]:
    checkpoint = plan.checkpoint
    values = dict(_values("", body_of(plan).config, longest)) | dict(_values("pooling", checkpoint.pooling, longest))
    values["pooling.max_length"] = plan.checked_context(None) if checkpoint.pooling else None
    if checkpoint.has_tokenizer:
        pair = PROBE if checkpoint.pooling and checkpoint.pooling.task == "rerank" else None
        values["tokenizer"] = tuple(checkpoint.tokenizer.encode(PROBE, pair))
    return values


def require_same_model(source: BasePlan, written: BasePlan) -> None:
    ours, theirs = (_described(each, written.max_positions) for each in (source, written))
    for name, value in ours.items():
        other, is_real = theirs.get(name), isinstance(value, float | np.ndarray)
        if not (
            np.allclose(value, other, rtol=1e-5, atol=1e-5 * np.ndim(value))
            if is_real and other is not None
            else value == other
        ):
            raise UnsupportedError(
                f"{source.checkpoint.name} cannot be written as a standard GGUF, which has no way to keep its {name}"
            )

"""GGUF has no key for some settings. So a file's header is read back, and must describe the model that it came from."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.llm.plan import BasePlan
from gpuffn.text.vocabularies.byte_level import PROBE


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, tuple | list) else None


def _flattened(name: str, value: Any, longest: int) -> Iterator[tuple[str, Any]]:
    """Each plain value in a config, under its dotted name. A window that no sequence outgrows is left out."""
    members = _members(value)
    if members is None:
        yield name, value
        return
    for key, member in members:
        if not (key == "window" and (member or math.inf) >= longest):
            yield from _flattened(f"{name}.{key}".lstrip("."), member, longest)


def _described(plan: BasePlan, longest: int) -> dict[str, Any]:
    checkpoint = plan.checkpoint
    pooling = checkpoint.pooling
    values = dict(_flattened("", plan.config, longest)) | dict(_flattened("pooling", pooling, longest))
    values["pooling.max_length"] = plan.checked_context(None) if pooling else None
    if checkpoint.has_tokenizer:
        pair = PROBE if pooling and pooling.task == "rerank" else None
        values["tokenizer"] = tuple(checkpoint.tokenizer.encode(PROBE, pair))
    return values


def _are_same(value: Any, other: Any) -> bool:
    """A file keeps its numbers in f32."""
    if value is None or other is None:
        return value is other
    if isinstance(value, float | np.ndarray):
        return bool(np.allclose(value, other, rtol=1e-5, atol=1e-5 * np.ndim(value)))
    return bool(value == other)


def require_same_model(source: BasePlan, written: BasePlan) -> None:
    ours = _described(source, written.max_positions)
    theirs = _described(written, written.max_positions)
    for name, value in ours.items():
        if not _are_same(value, theirs.get(name)):
            raise UnsupportedError(
                f"{source.checkpoint.name} cannot be written as a standard GGUF, which has no way to keep its {name}"
            )

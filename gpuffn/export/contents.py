"""The keys and the tensors of the GGUF that stands for a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gguf
import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.export.settings import pooling_keys, sampling_keys
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.gguf.checkpoint import MODULE_PREFIX_KEY, MULTIMODAL_KEY, GGUFCheckpoint
from gpuffn.io.gguf.pooling import gpuffn_keys
from gpuffn.io.gguf_table import GGUFTable, Keys
from gpuffn.io.tensors import StoredTensor, reordered
from gpuffn.llm.plan import BasePlan
from gpuffn.models.pooled import Pooled
from gpuffn.text.vocabularies.writing import vocabulary_keys

_TYPES = gguf.GGUFValueType
_FILE_TYPES = {"f32": 0, "f16": 1, "q8_0": 7, "q5_0": 8, "q4_k": 15, "q6_k": 18, "bf16": 32}


class Written(NamedTuple):
    """A tensor, and the dtype in which the file gets it."""

    stored: StoredTensor
    target: Format

    @property
    def nbytes(self) -> int:
        return self.stored.row_count * self.target.row_bytes(self.stored.shape[-1])


class Contents(NamedTuple):
    metadata: dict[str, gguf.GGUFValue]
    tensors: dict[str, Written]


def _typed(value: Any) -> gguf.GGUFValue:
    if isinstance(value, np.int32):
        return gguf.GGUFValue(int(value), _TYPES.INT32)
    if isinstance(value, bytes):
        return gguf.GGUFValue(value, _TYPES.ARRAY, _TYPES.UINT8)
    return gguf.GGUFValue(value, _TYPES.UINT32 if type(value) is int else _TYPES.get_type(value))


def _written(stored: StoredTensor, target: Format) -> Written:
    """GGUF cannot pad a row to a whole block."""
    return Written(stored, FORMATS["f16"] if stored.shape[-1] % target.block_size else target)


def _of_values(name: str, values: Array) -> Written:
    data = np.asarray(values, np.float32).view(np.uint8)
    return Written(StoredTensor(name, values.shape, "f32", lambda *_: data), FORMATS["f32"])


def _copied(own_targets: Mapping[str, Format], source: GGUFCheckpoint) -> Contents:
    """A GGUF keeps its own keys and names."""
    metadata = {}
    for key, value in source.header.metadata.items():
        kind, item_kind = source.header.types[key]
        if not key.startswith("split.") and key != "general.alignment" and value not in ([], ""):
            metadata[key] = gguf.GGUFValue(value, _TYPES(kind), None if item_kind is None else _TYPES(item_kind))
    targets = {source.tensors[name].name: target for name, target in own_targets.items()}
    tensors = {}
    for name, stored in source.own_tensors.items():
        if stored.dtype not in FORMATS:
            raise FileError(f"{source.name}: {stored.name} has the dtype {stored.dtype}, which cannot be copied")
        tensors[name] = _written(stored, targets.get(name, FORMATS[stored.dtype]))
    return Contents(metadata, tensors)


def _table(plan: BasePlan) -> GGUFTable:
    checkpoint = plan.checkpoint
    tables = (table for table in checkpoint.family.gguf if not table.suits or table.suits(plan.config))
    table = next(tables, None)
    if not table:
        raise UnsupportedError(f"{checkpoint.name} is a {checkpoint.model_type} model, which has no form as a GGUF")
    pooling = checkpoint.pooling
    if pooling and pooling.task == "embed" and pooling.dense and "dense_2" not in table.tensors:
        raise UnsupportedError(f"{checkpoint.name} has dense layers after its pooling, which its GGUF cannot hold")
    return table


def _converted(plan: BasePlan, targets: Mapping[str, Format], name: str) -> Contents:
    checkpoint = plan.checkpoint
    table = _table(plan)
    keys: Keys = {"general.architecture": table.architecture, "general.name": name}
    tensors = {}
    if checkpoint.family.generates:
        keys |= sampling_keys(checkpoint.generation)
        keys[MULTIMODAL_KEY] = checkpoint.is_multimodal
        if checkpoint.is_multimodal:
            keys[MODULE_PREFIX_KEY] = checkpoint.module_prefix
    if checkpoint.pooling:
        keys |= gpuffn_keys(checkpoint.pooling)
        keys["gpuffn.max_length"] = plan.checked_context(None)
    for key, value in (table.write_settings(plan.config) | pooling_keys(checkpoint)).items():
        if isinstance(value, np.ndarray):
            tensors[key] = _of_values(key, value)
        else:
            keys[key if key.startswith("tokenizer.") else f"{table.architecture}.{key}"] = value
    model = plan.loader.sized
    vocabulary = (model.body if isinstance(model, Pooled) else model).vocabulary
    keys |= vocabulary_keys(checkpoint, table.architecture, vocabulary)

    for own_name, target in targets.items():
        file_name = table.file_name(own_name)
        if file_name is None:
            raise UnsupportedError(f"The GGUF table of {checkpoint.model_type} has no name for {own_name}")
        stored = checkpoint.tensors[own_name]
        if table.orders:
            stored = reordered(stored, *table.orders(own_name, stored.shape, plan.config))
        tensors[file_name] = _written(stored, target)
    return Contents({key: _typed(value) for key, value in keys.items() if value is not None}, tensors)


def contents_of(plan: BasePlan, targets: Mapping[str, Format], name: str) -> Contents:
    """`targets` has the dtype of each tensor that the model takes, and `name` is what a new file calls the model."""
    checkpoint = plan.checkpoint
    assert plan.quantize
    contents = (
        _copied(targets, checkpoint) if isinstance(checkpoint, GGUFCheckpoint) else _converted(plan, targets, name)
    )
    contents.metadata["general.file_type"] = _typed(_FILE_TYPES[plan.quantize.name])
    contents.metadata["general.quantization_version"] = _typed(gguf.GGML_QUANT_VERSION)
    return contents

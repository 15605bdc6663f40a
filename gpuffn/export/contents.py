"""The keys and the tensors of the GGUF that stands for a checkpoint."""

from typing import Any, NamedTuple

import gguf
import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.export.file_types import FILE_TYPES
from gpuffn.export.merging import changes_of, merged_format, parted_names
from gpuffn.export.settings import pooling_keys, sampling_keys
from gpuffn.export.written import Written
from gpuffn.formats.table import FORMATS
from gpuffn.io.gguf.checkpoint import MODULE_PREFIX_KEY, MULTIMODAL_KEY, GGUFCheckpoint
from gpuffn.io.gguf.pooling import gpuffn_keys
from gpuffn.io.gguf_table import GGUFTable, Keys
from gpuffn.io.matching import Matching
from gpuffn.io.tensors import StoredTensor, reordered
from gpuffn.llm.plan import BasePlan
from gpuffn.models.pooled import Pooled
from gpuffn.text.vocabularies.kind import TEMPLATE_KEYS
from gpuffn.text.vocabularies.writing import template_keys, vocabulary_keys

_TYPES = gguf.GGUFValueType
Metadata = dict[str, gguf.GGUFValue]


class Contents(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Written]


def _typed(value: Any) -> gguf.GGUFValue:
    if isinstance(value, np.int32):
        return gguf.GGUFValue(int(value), _TYPES.INT32)
    if isinstance(value, bytes):
        return gguf.GGUFValue(value, _TYPES.ARRAY, _TYPES.UINT8)
    return gguf.GGUFValue(value, _TYPES.UINT32 if type(value) is int else _TYPES.get_type(value))


def _metadata(keys: Keys) -> Metadata:
    return {key: _typed(value) for key, value in keys.items() if value is not None}


def _of_values(name: str, values: Array) -> Written:
    data = np.asarray(values, np.float32).view(np.uint8)
    return Written(StoredTensor(name, values.shape, "f32", lambda *_: data), FORMATS["f32"])


def _vocabulary_keys(plan: BasePlan, table: GGUFTable) -> Keys:
    model = plan.loader.sized
    vocabulary = (model.body if isinstance(model, Pooled) else model).vocabulary
    return vocabulary_keys(plan.checkpoint, table.architecture, vocabulary)


def _without(metadata: Metadata, *prefixes: str) -> Metadata:
    return {key: value for key, value in metadata.items() if not key.startswith(prefixes)}


def _copied_metadata(plan: BasePlan, source: GGUFCheckpoint, name: str) -> Metadata:
    metadata = {}
    for key, value in source.header.metadata.items():
        kind, item_kind = source.header.types[key]
        if not key.startswith("split.") and key != "general.alignment" and value not in ([], ""):
            metadata[key] = gguf.GGUFValue(value, _TYPES(kind), None if item_kind is None else _TYPES(item_kind))
    if source.lora:  # It is no longer the model that its base's name stands for.
        metadata["general.name"] = _typed(name)
    if source.has_other_tokenizer:
        return _without(metadata, "tokenizer.", *TEMPLATE_KEYS) | _metadata(_vocabulary_keys(plan, source.table))
    if source.has_other_template:
        return _without(metadata, *TEMPLATE_KEYS) | _metadata(template_keys(source.tokenizer))
    return metadata


def _copied(plan: BasePlan, source: GGUFCheckpoint, matching: Matching, name: str) -> Contents:
    """A GGUF keeps its own keys and names."""
    targets = {source.tensors[own_name].name: target for own_name, target in matching.targets.items()}
    tensors = {}
    for file_name, stored in source.own_tensors.items():
        if stored.dtype not in FORMATS:
            raise FileError(f"{source.name}: {stored.name} has the dtype {stored.dtype}, which cannot be copied")
        tensors[file_name] = Written(stored, targets.get(file_name, FORMATS[stored.dtype]))
    return Contents(_copied_metadata(plan, source, name), tensors)


def _table(plan: BasePlan) -> GGUFTable:
    checkpoint = plan.checkpoint
    if isinstance(checkpoint, GGUFCheckpoint):
        return checkpoint.table
    tables = (table for table in checkpoint.family.gguf if not table.suits or table.suits(plan.config))
    table = next(tables, None)
    if not table:
        raise UnsupportedError(f"{checkpoint.name} is a {checkpoint.model_type} model, which has no form as a GGUF")
    pooling = checkpoint.pooling
    if pooling and pooling.task == "embed" and pooling.dense and "dense_2" not in table.tensors:
        raise UnsupportedError(f"{checkpoint.name} has dense layers after its pooling, which its GGUF cannot hold")
    return table


def _file_name(plan: BasePlan, table: GGUFTable, own_name: str) -> str:
    checkpoint = plan.checkpoint
    if isinstance(checkpoint, GGUFCheckpoint) and own_name in checkpoint.tensors:
        return checkpoint.tensors[own_name].name
    file_name = table.file_name(own_name)
    if file_name is None:
        raise UnsupportedError(f"The GGUF table of {checkpoint.model_type} has no name for {own_name}")
    return file_name


def _converted(plan: BasePlan, table: GGUFTable, matching: Matching, name: str) -> Contents:
    checkpoint = plan.checkpoint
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
    keys |= _vocabulary_keys(plan, table)

    for own_name, target in matching.targets.items():
        stored = checkpoint.tensors[own_name]
        if table.orders:
            stored = reordered(stored, *table.orders(own_name, stored.shape, plan.config))
        tensors[_file_name(plan, table, own_name)] = Written(stored, target)
    return Contents(_metadata(keys), tensors)


def _merge(plan: BasePlan, table: GGUFTable, matching: Matching, tensors: dict[str, Written]) -> None:
    """Give each of the file's tensors what the LoRA, if there is one, adds to it."""
    changes = changes_of(plan, table)
    for own_name, owner in parted_names(matching, changes).items():
        tensors[_file_name(plan, table, own_name)] = tensors[_file_name(plan, table, owner)]
    for own_name, change in changes.items():
        file_name = _file_name(plan, table, own_name)
        stored = tensors[file_name].stored
        if stored.shape != (len(change.b), change.a.shape[1]):
            raise UnsupportedError(f"{plan.checkpoint.name} holds {own_name} in a form that cannot take a LoRA")
        tensors[file_name] = Written(stored, merged_format(matching, own_name, stored.shape[-1]), change)


def contents_of(plan: BasePlan, matching: Matching, name: str) -> Contents:
    """`matching` has the dtype of each tensor that the model takes, and `name` is what a new file calls the model."""
    checkpoint = plan.checkpoint
    assert matching.quantize
    table = _table(plan)
    if isinstance(checkpoint, GGUFCheckpoint):
        contents = _copied(plan, checkpoint, matching, name)
    else:
        contents = _converted(plan, table, matching, name)
    _merge(plan, table, matching, contents.tensors)
    contents.metadata["general.file_type"] = _typed(FILE_TYPES[matching.quantize.name].number)
    contents.metadata["general.quantization_version"] = _typed(gguf.GGML_QUANT_VERSION)
    return contents

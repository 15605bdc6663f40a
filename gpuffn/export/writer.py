"""From any checkpoint to one GGUF file, a few rows at a time."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.export import settings
from gpuffn.export.caveats import caveats_of
from gpuffn.export.comparison import body_of, require_same_model
from gpuffn.export.tensors import as_in_gguf, from_values
from gpuffn.formats.convert import map_slices
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.atomic import replacing
from gpuffn.io.checkpoint import StoredTensor
from gpuffn.io.destinations import require_no_model_file
from gpuffn.io.files import Folder
from gpuffn.io.gguf.checkpoint import SAMPLING, GGUFCheckpoint
from gpuffn.io.gguf.multimodal import MULTIMODAL_KEY
from gpuffn.io.gguf.names import PERMUTED, gguf_name
from gpuffn.io.gguf.pooling import own_keys
from gpuffn.io.source import Source
from gpuffn.llm.loading import make_plan
from gpuffn.llm.plan import BasePlan
from gpuffn.models.bert import Bert
from gpuffn.progress import progress_bar
from gpuffn.text.vocabularies.writing import vocabulary_keys

Tensors = dict[str, tuple[StoredTensor, Format]]
_TYPES = gguf.GGUFValueType
_FILE_TYPES = {"f32": 0, "f16": 1, "q8_0": 7, "q5_0": 8, "q4_k": 15, "q6_k": 18, "bf16": 32}


def _typed(value: Any) -> gguf.GGUFValue:
    if isinstance(value, np.int32):
        return gguf.GGUFValue(int(value), _TYPES.INT32)
    if isinstance(value, bytes):
        return gguf.GGUFValue(value, _TYPES.ARRAY, _TYPES.UINT8)
    return gguf.GGUFValue(value, _TYPES.UINT32 if type(value) is int else _TYPES.get_type(value))


def _copied(plan: BasePlan, source: GGUFCheckpoint) -> tuple[dict[str, gguf.GGUFValue], Tensors]:
    """A GGUF keeps its own keys and names."""
    metadata = {}
    for key, value in source.header.metadata.items():
        kind, item_kind = source.header.types[key]
        if not key.startswith("split.") and key != "general.alignment" and value not in ([], ""):
            metadata[key] = gguf.GGUFValue(value, _TYPES(kind), None if item_kind is None else _TYPES(item_kind))
    targets = {source.tensors[role].name: target for role, target in plan.targets.items()}
    for stored in source.own_tensors.values():
        if stored.dtype not in FORMATS:
            raise FileError(f"{source.name}: {stored.name} has the dtype {stored.dtype}, which cannot be copied")
    return metadata, {name: (each, targets.get(name, FORMATS[each.dtype])) for name, each in source.own_tensors.items()}


def _converted(plan: BasePlan, name: str) -> tuple[dict[str, gguf.GGUFValue], Tensors]:
    checkpoint, body = plan.checkpoint, body_of(plan)
    architecture, stored = (
        settings.architecture_of(checkpoint),
        {role: checkpoint.tensors[role] for role in plan.targets},
    )
    if isinstance(body, Bert):
        own, extra = settings.bert_keys(body), dict[str, Array]()
        general = {"tokenizer.ggml.token_type_count": body.type_count}
    else:
        own, extra = settings.decoder_keys(checkpoint, body)
        general = settings.sampling_keys(checkpoint.generation, SAMPLING)
        general[MULTIMODAL_KEY] = checkpoint.is_multimodal
        permuted = own["attention.key_length"] if architecture in PERMUTED else None
        stored = {role: as_in_gguf(role, each, body.config, permuted) for role, each in stored.items()}
    if checkpoint.pooling:
        if checkpoint.pooling.task == "embed" and checkpoint.pooling.dense and architecture != "gemma-embedding":
            raise UnsupportedError(f"{checkpoint.name} has dense layers after its pooling, which its GGUF cannot hold")
        general |= own_keys(checkpoint.pooling) | {"gpuffn.max_length": plan.checked_context(None)}
    keys = {"general.architecture": architecture, "general.name": name, **general}
    keys |= {f"{architecture}.{key}": value for key, value in (own | settings.pooling_keys(checkpoint)).items()}
    keys |= vocabulary_keys(checkpoint, architecture, body.vocabulary)
    tensors = {key: (from_values(key, values), FORMATS["f32"]) for key, values in extra.items()}
    for role, each in stored.items():
        tensors[gguf_name(architecture, role)] = each, plan.targets[role]
    return {key: _typed(value) for key, value in keys.items() if value is not None}, tensors


def _write_header(path: Path, metadata: Mapping[str, gguf.GGUFValue], tensors: Tensors) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"].value)
    try:
        writer.kv_data[0].update(metadata)
        for name, (stored, target) in tensors.items():
            nbytes, kind = (
                stored.row_count * target.row_bytes(stored.shape[-1]),
                gguf.GGMLQuantizationType(target.ggml_type),
            )
            writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def write_gguf(source: Source, path: Path, dtype: str, overwrite: bool = False, progress: bool = True) -> list[str]:
    """Each matrix gets the dtype that `load(source, quantize=dtype)` would give it.

    The result says what llama.cpp will compute differently from the source.
    """
    plan = make_plan(source, dtype)

    def require_free() -> None:
        require_no_model_file(path, plan.checkpoint)
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            raise ArgumentError(
                f"{path} exists already. Name another file{'' if path.is_dir() else ', or give --overwrite'}."
            )

    require_free()
    checkpoint, wanted = plan.checkpoint, plan.quantize
    assert wanted
    if checkpoint.lora:
        raise UnsupportedError(
            f"{checkpoint.lora.name} is a LoRA, and merging one is not implemented: quantize its base"
        )
    metadata, tensors = (
        _copied(plan, checkpoint) if isinstance(checkpoint, GGUFCheckpoint) else _converted(plan, path.stem)
    )
    # GGUF cannot pad a row to a whole block.
    tensors = {
        name: (each, FORMATS["f16"] if each.shape[-1] % to.block_size else to) for name, (each, to) in tensors.items()
    }
    metadata["general.file_type"] = _typed(_FILE_TYPES[wanted.name])
    metadata["general.quantization_version"] = _typed(gguf.GGML_QUANT_VERSION)

    with replacing(path) as partial:
        _write_header(partial, metadata, tensors)
        header_bytes = _aligned(partial.stat().st_size)
        os.truncate(
            partial,
            header_bytes
            + sum(_aligned(each.row_count * to.row_bytes(each.shape[-1])) for each, to in tensors.values()),
        )
        require_same_model(
            plan, make_plan(GGUFCheckpoint(Folder(partial.parent), partial.name, f"{checkpoint.name} as a GGUF"))
        )
        os.truncate(partial, header_bytes)
        checkpoint.fetch()
        total = sum(math.prod(each.shape) for each, _ in tensors.values())
        with partial.open("ab") as file, progress_bar(f"Quantizing to {wanted.name}", total, progress) as advance:
            for stored, target in tensors.values():
                for rows in map_slices(functools.partial(stored.read_as, target), stored.row_count, stored.shape[-1]):
                    file.write(np.ascontiguousarray(rows).data)
                    advance(len(rows) * stored.shape[-1])
                file.write(bytes(_aligned(file.tell()) - file.tell()))
        checkpoint.require_unchanged()
        require_free()
    return caveats_of(checkpoint)

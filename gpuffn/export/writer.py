"""From any checkpoint to one GGUF file, a few rows at a time."""

import math
import os
from collections.abc import Collection
from pathlib import Path

import gguf
import numpy as np

from gpuffn.errors import ArgumentError
from gpuffn.export.caveats import caveats_of
from gpuffn.export.comparison import require_same_model
from gpuffn.export.contents import Contents, contents_of
from gpuffn.export.file_types import dtype_named
from gpuffn.export.rounding import rounding_caveats
from gpuffn.export.written import Survival, Written
from gpuffn.formats.convert import map_slices
from gpuffn.io.atomic import replacing
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.destinations import require_no_model_file
from gpuffn.io.files import Folder
from gpuffn.io.gguf.checkpoint import GGUFCheckpoint
from gpuffn.io.hf.lora_copies import require_unchanged_copies
from gpuffn.io.source import Source
from gpuffn.llm.encoder import cannot_generate
from gpuffn.llm.loading import make_plan
from gpuffn.llm.plan import BasePlan
from gpuffn.models.registry import open_checkpoint
from gpuffn.progress import progress_bar


def _aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _write_header(path: Path, contents: Contents) -> None:
    writer = gguf.GGUFWriter(path, contents.metadata["general.architecture"].value)
    try:
        writer.kv_data[0].update(contents.metadata)
        for name, tensor in contents.tensors.items():
            kind = gguf.GGMLQuantizationType(tensor.target.ggml_type)
            writer.add_tensor_info(name, tensor.stored.shape, np.dtype(np.float32), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    os.truncate(path, _aligned(path.stat().st_size))


def _check_header(path: Path, contents: Contents, source: BasePlan) -> None:
    """Read the header back. Meanwhile, a hole in the file stands in for the tensors."""
    header_bytes = path.stat().st_size
    os.truncate(path, header_bytes + sum(_aligned(tensor.nbytes) for tensor in contents.tensors.values()))
    name = f"{source.checkpoint.name} as a GGUF"
    written = GGUFCheckpoint(source.checkpoint.families, Folder(path.parent), path.name, name)
    require_same_model(source, make_plan(open_checkpoint(written, vision=False)))
    os.truncate(path, header_bytes)


def _append_tensors(path: Path, tensors: Collection[Written], title: str, progress: bool) -> Survival:
    total = sum(math.prod(tensor.stored.shape) for tensor in tensors)
    survival = Survival()
    with path.open("ab") as file, progress_bar(title, total, progress) as advance:
        for tensor in tensors:
            columns = tensor.stored.shape[-1]
            for rows, kept in map_slices(tensor.rows, tensor.stored.row_count, columns):
                file.write(np.ascontiguousarray(rows).data)
                survival += kept
                advance(len(rows) * columns)
            file.write(bytes(_aligned(file.tell()) - file.tell()))
    return survival


def _require_free(path: Path, source: Checkpoint, overwrite: bool) -> None:
    require_no_model_file(path, source)
    if path.is_dir():
        raise ArgumentError(f"{path} exists already. Name another file.")
    if os.path.lexists(path) and not overwrite:
        raise ArgumentError(f"{path} exists already. Name another file, or give --overwrite.")


def write_gguf(
    source: Source,
    path: Path,
    dtype: str,
    overwrite: bool = False,
    progress: bool = True,
    *,
    lora: Source | None = None,
    chat_template: Source | None = None,
) -> list[str]:
    """Each matrix gets the dtype that `load(source, quantize=dtype)` would give it. A LoRA is merged into them.

    The result says in what ways the file will compute other results than the source.
    """
    dtype = dtype_named(dtype)
    checkpoint = open_checkpoint(source, lora, chat_template, vision=False)
    if chat_template is not None and not checkpoint.generates:
        raise ArgumentError(f"chat_template is for generating, and {cannot_generate(checkpoint.name)}")
    plan = make_plan(checkpoint, dtype)
    _require_free(path, checkpoint, overwrite)
    contents = contents_of(plan, plan.loader.matching, path.stem)
    with replacing(path) as partial:
        _write_header(partial, contents)
        _check_header(partial, contents, plan)
        checkpoint.fetch()
        matching = plan.loader.checked_matching()
        require_unchanged_copies(checkpoint, matching.tied_names)
        if matching.targets != plan.targets:  # A head that looked like a copy of the embedding is none.
            contents = contents_of(plan, matching, path.stem)
            _write_header(partial, contents)
        survival = _append_tensors(partial, contents.tensors.values(), f"Quantizing to {dtype}", progress)
        checkpoint.require_unchanged()
        _require_free(path, checkpoint, overwrite)
    return caveats_of(checkpoint) + rounding_caveats(checkpoint, dtype, contents.tensors.values(), survival)

"""The mmproj file, in which llama.cpp keeps the vision tower of a GGUF."""

import re
from pathlib import PurePosixPath

from gpuffn.errors import UnsupportedError
from gpuffn.io.files import Folder
from gpuffn.io.gguf.header import read_header
from gpuffn.io.tensors import stored_tensor
from gpuffn.io.vision import TowerFiles
from gpuffn.settings import Settings

# Of several files of one tower, the first of these is taken. llama.cpp's own default is f16.
_DTYPES = ("f16", "bf16", "f32")
_DTYPE_TAG = re.compile(r"(ud[-_.])?(b?f16|f32|i?q[0-9](_[a-z0-9]+)*|mxfp4)\b")


def read_mmproj(folder: Folder, file: str) -> TowerFiles:
    name = folder.describe(file)
    with folder.open(file) as stream:
        header = read_header(stream, name)
    metadata = Settings(name, header.metadata)
    # A file that also has a tower for sound names each type apart.
    kind = metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", ""))
    if not kind:
        raise UnsupportedError(f"{name} is not the mmproj file of a vision tower")
    keys = {key.removeprefix("clip.").removeprefix("vision."): value for key, value in header.metadata.items()}
    tensors = {each: stored_tensor(folder, file, each, entry) for each, entry in header.tensors.items()}
    return TowerFiles(name, kind, True, Settings(name, keys), tensors, folder, [file])


def _model_of(file: str) -> str:
    """Return what a file's name says of its model, without its dtype. It is empty for a name such as mmproj-F16."""
    name = _DTYPE_TAG.sub("", PurePosixPath(file).name.lower())
    return re.sub(r"mmproj|model|gguf|-[0-9]{5}-of-[0-9]{5}|[-_.]", "", name)


def _dtype_rank(file: str) -> int:
    words = re.split(r"[-_.]", file.lower())
    return next((rank for rank, dtype in enumerate(_DTYPES) if dtype in words), len(_DTYPES))


def mmproj_files(folder: Folder, model_file: str = "") -> list[str]:
    """Return one file for each tower in the folder. If one is named after `model_file`, return that alone."""
    files = [name for name in folder.names() if re.search(r"(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", name, re.IGNORECASE)]
    by_model: dict[str, str] = {}
    for file in sorted(files, key=_dtype_rank):
        by_model.setdefault(_model_of(file), file)
    own = _model_of(model_file)
    return [by_model[own]] if own and own in by_model else list(by_model.values())

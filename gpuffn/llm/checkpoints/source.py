"""From what a user names to a checkpoint."""

import os
import re
from pathlib import Path, PurePosixPath

from gpuffn.errors import ArgumentError, ArgumentTypeError, MissingFileError, UnsupportedError
from gpuffn.llm.checkpoints.checkpoint import Checkpoint
from gpuffn.llm.checkpoints.files import Folder, Repository
from gpuffn.llm.checkpoints.gguf import SHARD, GGUFCheckpoint
from gpuffn.llm.checkpoints.safetensors import SafetensorsCheckpoint

Source = str | os.PathLike[str]
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::([\w.-]+))?", re.ASCII)


def _gguf_models(folder: Folder) -> dict[str, str]:
    """A file of each model, by the model's name without its shard numbers. Vision projectors are no models."""
    files = [name for name in folder.names() if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    return {match[1] if (match := SHARD.fullmatch(name)) else name[:-5]: name for name in files}


def _choose_gguf(folder: Folder, tag: str | None) -> str:
    models = _gguf_models(folder)
    if not models:
        raise MissingFileError(f"{folder} has no GGUF file" + ("" if tag else " and no config.json"))
    chosen = list(models)
    if tag:
        # At the end of the name, so that Q4_K is not Q4_K_M; and after a separator, so that F16 is not BF16.
        pattern = re.compile(rf"(?:.*[-._])?{re.escape(tag.removesuffix('.gguf'))}", re.IGNORECASE)
        chosen = [name for name in models if pattern.fullmatch(PurePosixPath(name).name)]
        shortest = min(map(len, chosen), default=0)  # "Q4_K_M" before "UD-Q4_K_M"
        chosen = [name for name in chosen if len(name) == shortest]
    if len(chosen) != 1:
        raise ArgumentError(
            f"source must name one GGUF file of {folder}, by its path or as ID:Q4_K_M, "
            f"got {len(chosen)} matches among {', '.join(models.values())}"
        )
    return models[chosen[0]]


def _from_folder(folder: Folder, tag: str | None = None) -> Checkpoint:
    names = folder.names()
    has_weights = any(name.endswith(".safetensors") for name in names)
    is_described = folder.has("config.json") or folder.has("tokenizer.json")
    if not tag and (has_weights or (is_described and not _gguf_models(folder))):
        return SafetensorsCheckpoint(folder)
    return GGUFCheckpoint(folder, _choose_gguf(folder, tag))


def open_checkpoint(source: Source | Checkpoint) -> Checkpoint:
    """`source` is a GGUF file, a Hugging Face folder, a Hub id, or `id:Q4_K_M` for one file of a GGUF repository."""
    if isinstance(source, Checkpoint):
        return source
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentTypeError(f"source must be a path or a Hub id, got {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return _from_folder(Folder(path))
    if Folder(path.parent).has(path.name):
        if path.suffix in (".bin", ".pt", ".pth") and not _starts_as_gguf(path):
            raise UnsupportedError(f"{path} is not GGUF. Pickled weights can run code and are never loaded")
        if path.suffix in (".safetensors", ".json"):
            return SafetensorsCheckpoint(Folder(path.parent))
        return GGUFCheckpoint(Folder(path.parent), path.name)
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(source)):
        return _from_folder(Repository(match[1]), match[2])
    raise MissingFileError(f"{path} is not a file or a folder, and is not a Hub id of the form owner/name")


def _starts_as_gguf(path: Path) -> bool:
    with Folder(path.parent).open(path.name) as file:
        return file.read(4) == b"GGUF"

"""From what a user names to a checkpoint."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeVar

from gpuffn.errors import ArgumentError, ArgumentTypeError, Error, FileError, MissingFileError, UnsupportedError
from gpuffn.io import peft
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.files import Folder
from gpuffn.io.gguf import SHARD, GGUFCheckpoint
from gpuffn.io.gguf_lora import read_gguf_lora
from gpuffn.io.hf_tokenizer import build_tokenizer
from gpuffn.io.lora import LoRA
from gpuffn.io.safetensors import WEIGHT_FILES, SafetensorsCheckpoint

T = TypeVar("T")
Source = str | os.PathLike[str]
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::([\w.-]+))?", re.ASCII)
# Vision projectors, drafts, importance matrices, and what a system hides in a folder.
_SIDE_FILE = re.compile(r"mmproj|(^|/)(\.|__MACOSX/|(mtp|draft|eagle3|dflash|dspark|imatrix)([-_./]|$))", re.IGNORECASE)
# Such words are also in the names of some whole models.
_LIKELY_SIDE_FILE = re.compile(r"[-_.](mtp|draft|imatrix|lora|adapter)([-_.]|$)", re.IGNORECASE)


def _gguf_models(folder: Folder) -> dict[str, str]:
    """A file of each model, by the model's name without its shard numbers."""
    files = [name for name in folder.names() if name.lower().endswith(".gguf")]
    models = {match[1] if (match := SHARD.fullmatch(name)) else name[:-5]: name for name in files}
    return {model: name for model, name in models.items() if not _SIDE_FILE.search(model)}


def _tagged(models: list[str], tag: str) -> list[str]:
    # At the end of the name, so that Q4_K is not Q4_K_M; and after a separator, so that F16 is not BF16.
    pattern = re.compile(rf"(.*[-._])?{re.escape(tag.removesuffix('.gguf'))}", re.IGNORECASE)
    stems = {model: match[1] or "" for model in models if (match := pattern.fullmatch(PurePosixPath(model).name))}
    # X-Q4_K_M comes before X-UD-Q4_K_M, but X-7B-Q4_K_M and X-14B-Q4_K_M are two models.
    plainest = [model for model, stem in stems.items() if all(other.startswith(stem) for other in stems.values())]
    return (
        plainest
        or list(stems)
        or [model for model in models if PurePosixPath(model).parent.name.lower() == tag.lower()]
    )


def _choose_gguf(folder: Folder, tag: str | None) -> str:
    models = _gguf_models(folder)
    if not models:
        raise MissingFileError(f"{folder} has no GGUF file" + ("" if tag else " and no config.json"))
    chosen = _tagged(list(models), tag) if tag else list(models)
    chosen = [model for model in chosen if not _LIKELY_SIDE_FILE.search(model)] or chosen
    if len(chosen) != 1:
        raise ArgumentError(
            f"source must name one GGUF file of {folder}, by its path or as ID:Q4_K_M, "
            f"got {len(chosen)} matches among {', '.join(models.values())}"
        )
    return models[chosen[0]]


def _from_folder(folder: Folder, tag: str | None = None) -> Checkpoint:
    is_described = folder.has("config.json") or folder.has("tokenizer.json")
    if not tag and (any(map(folder.has, WEIGHT_FILES)) or (is_described and not _gguf_models(folder))):
        return SafetensorsCheckpoint(folder)
    return GGUFCheckpoint(folder, _choose_gguf(folder, tag))


def _from_hub(repo_id: str, tag: str | None, read: Callable[[Folder, str | None], T]) -> list[T]:
    """From the latest commit or, with no network, from each in the Hub cache."""
    from gpuffn.io import hub  # its libraries are slow to import

    try:
        repository = hub.latest(repo_id)
    except (*hub.FAILURES, FileError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    else:
        return [read(repository, tag)]
    found = []
    for repository in hub.cached(repo_id):
        with contextlib.suppress(MissingFileError, ArgumentError):
            found.append(read(repository, tag))
    if not found:
        raise MissingFileError(
            f"{repo_id}{f':{tag}' if tag else ''} is not a file or a folder, is not in the Hub cache, "
            f"and the Hub did not give it: {reason}"
        )
    return found


def _completeness(checkpoint: Checkpoint) -> tuple[bool, bool]:
    try:
        has_weights = bool(checkpoint.settings and checkpoint.tensors)
    except Error:
        has_weights = False
    return has_weights, checkpoint.has_tokenizer


def _located(name: str, source: object) -> Path | re.Match[str]:
    """A file or a folder that exists, or else a Hub id."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentTypeError(f"{name} must be a path or a Hub id, got {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.isdir(path) or Folder(path.parent).has(path.name):  # noqa: PTH112 (Path's raises on a name that is too long)
        return path
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(source)):
        return match
    raise MissingFileError(f"{path} is not a file or a folder, and is not a Hub id of the form owner/name")


def _from_file(path: Path) -> Checkpoint:
    if path.suffix in (".bin", ".pt", ".pth") and not _starts_as_gguf(path):
        raise UnsupportedError(f"{path} is not GGUF. Pickled weights can run code and are never loaded")
    if path.suffix in (".safetensors", ".json"):
        return SafetensorsCheckpoint(Folder(path.parent), path.name)
    return GGUFCheckpoint(Folder(path.parent), path.name)


def _base_of(folder: Folder) -> Checkpoint:
    if any(map(folder.has, WEIGHT_FILES)):
        return SafetensorsCheckpoint(folder)
    config = folder.settings(peft.CONFIG)
    config.require("revision", "main")
    try:
        return _open(config.text("base_model_name_or_path"), is_base=True)
    except (MissingFileError, ArgumentTypeError) as error:
        raise MissingFileError(
            f"{folder} is a LoRA, and its base is missing: {error}. Load the base yourself, and give this as its lora."
        ) from error


def _apply_peft(checkpoint: Checkpoint, folder: Folder, lora: LoRA) -> Checkpoint:
    checkpoint.lora = lora
    if folder.has("tokenizer.json"):  # it was trained with that one's template
        checkpoint.own_tokenizer = build_tokenizer(folder)
    return checkpoint


def _open(source: Source, is_base: bool = False) -> Checkpoint:
    def read(folder: Folder, tag: str | None) -> Checkpoint:
        if tag or not folder.has(peft.CONFIG) or (is_base and any(map(folder.has, WEIGHT_FILES))):
            return _from_folder(folder, tag)
        if is_base:
            raise UnsupportedError(f"{folder} is a LoRA, and one LoRA on top of another is not implemented")
        lora = peft.read_peft(folder)
        return _apply_peft(_base_of(folder), folder, lora)

    if isinstance(place := _located("source", source), re.Match):
        found, name = _from_hub(place[1], place[2], read), place[0]
    else:
        is_peft = place.name in (peft.CONFIG, peft.WEIGHTS)
        folder = Folder(place.parent if is_peft else place)
        found, name = [read(folder, None) if is_peft or place.is_dir() else _from_file(place)], str(place.absolute())
    checkpoint = max(found, key=_completeness) if len(found) > 1 else found[0]
    checkpoint.source = checkpoint.source or name
    return checkpoint


def _apply_lora(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    def read(folder: Folder, tag: str | None) -> tuple[Folder, LoRA]:
        if not tag and (folder.has(peft.CONFIG) or not _gguf_models(folder)):
            return folder, peft.read_peft(folder)
        return folder, read_gguf_lora(folder, _choose_gguf(folder, tag))

    if isinstance(place := _located("lora", source), re.Match):
        folder, lora = _from_hub(place[1], place[2], read)[0]
    elif place.is_dir() or (place.name.startswith("adapter_") and place.suffix != ".gguf"):
        folder, lora = read(Folder(place if place.is_dir() else place.parent), None)
    else:
        lora = read_gguf_lora(folder := Folder(place.parent), place.name)
    if checkpoint.lora:
        raise ArgumentError(f"A model takes one LoRA, got {checkpoint.lora.name} and {lora.name}")
    checkpoint.lora = lora
    return checkpoint if lora.gguf_architecture else _apply_peft(checkpoint, folder, lora)


def open_checkpoint(source: Source | Checkpoint, lora: Source | None = None) -> Checkpoint:
    """`source` is a model's file, a Hugging Face folder, a Hub id, or `id:Q4_K_M` for one file of a GGUF repository."""
    checkpoint = source if isinstance(source, Checkpoint) else _open(source)
    return checkpoint if lora is None else _apply_lora(checkpoint, lora)


def _starts_as_gguf(path: Path) -> bool:
    with Folder(path.parent).open(path.name) as file:
        return file.read(4) == b"GGUF"

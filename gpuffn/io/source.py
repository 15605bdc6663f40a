"""From what a user names to a checkpoint."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

from gpuffn.errors import ArgumentError, ArgumentTypeError, Error, FileError, MissingFileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.family import Families
from gpuffn.io.files import Folder
from gpuffn.io.gguf.checkpoint import SHARD, GGUFCheckpoint
from gpuffn.io.gguf.lora import read_gguf_lora
from gpuffn.io.gguf.mmproj import mmproj_files, read_mmproj
from gpuffn.io.given_template import read_template, require_rendering
from gpuffn.io.hf import peft
from gpuffn.io.hf.checkpoint import WEIGHT_FILES, SafetensorsCheckpoint, unquantized_name
from gpuffn.io.hf.hub_address import MAIN, HubAddress, hub_address
from gpuffn.io.hf.tokenizer import build_tokenizer
from gpuffn.io.lora import LoRA
from gpuffn.io.vision import TowerFiles

T = TypeVar("T")
Source = str | os.PathLike[str]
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


def _from_folder(families: Families, folder: Folder, tag: str | None) -> Checkpoint:
    is_described = folder.has("config.json") or folder.has("tokenizer.json")
    if not tag and (any(map(folder.has, WEIGHT_FILES)) or (is_described and not _gguf_models(folder))):
        return SafetensorsCheckpoint(families, folder)
    return GGUFCheckpoint(families, folder, _choose_gguf(folder, tag))


def _from_hub(address: HubAddress, read: Callable[[Folder, str, str | None], T]) -> list[T]:
    """From the latest commit or, with no network, from each in the Hub cache."""
    from gpuffn.io.hf import hub  # its libraries are slow to import

    try:
        repository = hub.latest(address.repo_id, address.revision)
    except (*hub.FAILURES, FileError) as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    else:
        return [read(*repository.locate(address.path), address.tag)]
    found = []
    for repository in hub.cached(address.repo_id, address.revision):
        with contextlib.suppress(MissingFileError, ArgumentError):
            found.append(read(*repository.locate(address.path), address.tag))
    if not found:
        raise MissingFileError(
            f"{address} is not a file or a folder, is not in the Hub cache, and the Hub did not give it: {reason}"
        )
    return found


def _read_from(place: Path | HubAddress, read: Callable[[Folder, str, str | None], T]) -> list[T]:
    """`read` takes a folder, the file in it that was named if one was, and a GGUF's tag."""
    if isinstance(place, HubAddress):
        return _from_hub(place, read)
    if place.is_dir():
        return [read(Folder(place), "", None)]
    return [read(Folder(place.parent), place.name, None)]


def _completeness(checkpoint: Checkpoint) -> tuple[bool, bool]:
    try:
        has_weights = bool(checkpoint.settings and checkpoint.tensors)
    except Error:
        has_weights = False
    return has_weights, checkpoint.has_tokenizer


def _located(name: str, source: object) -> Path | HubAddress:
    """A file or a folder that exists, or else a place on the Hub."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ArgumentTypeError(f"{name} must be a path or a Hub id, got {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.isdir(path) or Folder(path.parent).has(path.name):  # noqa: PTH112 (Path's raises on a name that is too long)
        return path
    if isinstance(source, str) and (address := hub_address(source)):
        return address
    raise MissingFileError(f"{path} is not a file or a folder, and is not a Hub id of the form owner/name")


def _starts_as_gguf(folder: Folder, file: str) -> bool:
    with folder.open(file) as stream:
        return stream.read(4) == b"GGUF"


def _from_file(families: Families, folder: Folder, file: str) -> Checkpoint:
    if file.endswith((".bin", ".pt", ".pth")) and not _starts_as_gguf(folder, file):
        raise UnsupportedError(
            f"{folder.describe(file)} is not GGUF. Pickled weights can run code and are never loaded"
        )
    if file.endswith((".safetensors", ".json")):
        return SafetensorsCheckpoint(families, folder, file)
    return GGUFCheckpoint(families, folder, file)


def _base_of(families: Families, folder: Folder) -> Checkpoint:
    if any(map(folder.has, WEIGHT_FILES)):
        return SafetensorsCheckpoint(families, folder)
    config = folder.settings(peft.CONFIG)
    name = config.text("base_model_name_or_path")
    try:
        place = _located("source", name)
        if isinstance(place, HubAddress) and place.revision == MAIN:
            place = place._replace(revision=config.text("revision", "") or MAIN)
        return _open(families, place, is_base=True)
    except (MissingFileError, ArgumentTypeError) as error:
        guess = f", probably {original}" if (original := unquantized_name(name)) else ""
        raise MissingFileError(
            f"{folder} is a LoRA, and its base is missing: {error}. "
            f"Load the base yourself{guess}, and give this as its lora."
        ) from error


def _apply_peft(checkpoint: Checkpoint, folder: Folder, lora: LoRA) -> Checkpoint:
    """A tokenizer or a template beside the LoRA is the one that it was trained with."""
    checkpoint.lora = lora
    if folder.has("tokenizer.json"):
        checkpoint.use_tokenizer(functools.partial(build_tokenizer, folder))
    elif folder.has(peft.TEMPLATE) and checkpoint.has_tokenizer:
        checkpoint.use_chat_template(folder.text(peft.TEMPLATE))
    return checkpoint


def _open(families: Families, place: Path | HubAddress, is_base: bool = False) -> Checkpoint:
    def read(folder: Folder, file: str, tag: str | None) -> Checkpoint:
        if file and file not in (peft.CONFIG, peft.WEIGHTS):
            return _from_file(families, folder, file)
        if tag or not folder.has(peft.CONFIG) or (is_base and any(map(folder.has, WEIGHT_FILES))):
            return _from_folder(families, folder, tag)
        if is_base:
            raise UnsupportedError(f"{folder} is a LoRA, and one LoRA on top of another is not implemented")
        lora = peft.read_peft(folder)
        return _apply_peft(_base_of(families, folder), folder, lora)

    found = _read_from(place, read)
    checkpoint = max(found, key=_completeness) if len(found) > 1 else found[0]
    checkpoint.source = checkpoint.source or str(place.absolute() if isinstance(place, Path) else place)
    return checkpoint


def _read_lora(folder: Folder, file: str, tag: str | None) -> tuple[Folder, LoRA]:
    if file and (file.endswith(".gguf") or not file.startswith("adapter_")):
        return folder, read_gguf_lora(folder, file)
    if not tag and (folder.has(peft.CONFIG) or not _gguf_models(folder)):
        return folder, peft.read_peft(folder)
    return folder, read_gguf_lora(folder, _choose_gguf(folder, tag))


def _apply_lora(checkpoint: Checkpoint, source: Source) -> None:
    folder, lora = _read_from(_located("lora", source), _read_lora)[0]
    if checkpoint.lora:
        raise ArgumentError(f"A model takes one LoRA, got {checkpoint.lora.name} and {lora.name}")
    checkpoint.lora = lora
    if not lora.gguf_architecture:
        _apply_peft(checkpoint, folder, lora)


def _apply_template(checkpoint: Checkpoint, template: str) -> None:
    checkpoint.given_template = template
    checkpoint.use_chat_template(template)
    require_rendering(checkpoint.tokenizer)


def _read_tower(folder: Folder, file: str, tag: str | None) -> TowerFiles:
    files = [file] if file else mmproj_files(folder)
    if len(files) != 1:
        raise ArgumentError(f"vision must name one mmproj file, got {folder}, which has {len(files)} towers")
    return read_mmproj(folder, files[0])


def open_source(
    families: Families,
    source: Source | Checkpoint,
    lora: Source | None,
    chat_template: Source | None,
    vision: bool | Source,
) -> Checkpoint:
    """`source` is a model's file, a Hugging Face folder, a Hub id or URL, or `id:Q4_K_M` for one GGUF of a repository."""
    template = None if chat_template is None else read_template(chat_template)
    checkpoint = source if isinstance(source, Checkpoint) else _open(families, _located("source", source))
    if lora is not None:
        _apply_lora(checkpoint, lora)
    if vision is not True:
        checkpoint.vision = vision is not False and _read_from(_located("vision", vision), _read_tower)[0]
    if template is not None:
        _apply_template(checkpoint, template)
    return checkpoint


def open_loras(checkpoint: Checkpoint, sources: Mapping[str, Source]) -> dict[str, Checkpoint]:
    """For each name, the checkpoint as it would be had it been opened with that LoRA alone."""
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) and name for name in sources):
        raise ArgumentTypeError(f"Several LoRAs must be a dict from names to paths or Hub ids, got {sources!r:.60}")
    if not sources:
        return {}
    checkpoint.has_tokenizer  # noqa: B018 (read now, so that the LoRAs which bring no tokenizer share one)
    base = checkpoint.without_lora()
    base.has_tokenizer  # noqa: B018
    variants = {}
    for name, source in sources.items():
        variant = base.without_lora()
        _apply_lora(variant, source)
        if base.given_template is not None and variant.tokenizer is not base.tokenizer:
            _apply_template(variant, base.given_template)
        variants[name] = variant
    return variants

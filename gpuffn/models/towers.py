"""Finds the vision tower that belongs to a language model, and makes its loader."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from gpuffn.errors import ArgumentError, Error, FileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint, blaming
from gpuffn.io.loader import Loader
from gpuffn.io.matching import Matching
from gpuffn.io.vision import TowerFiles
from gpuffn.models.base import Decoder
from gpuffn.models.registry import TOWERS
from gpuffn.models.vision import Tower
from gpuffn.nn.placeholders import from_sizes


class FoundTower(NamedTuple):
    files: TowerFiles
    loader: Loader[Tower]


def _fitted(files: TowerFiles, checkpoint: Checkpoint, decoder: Decoder, step_tokens: int) -> FoundTower:
    family = next((each for each in TOWERS if each.reads(files)), None)
    if family is None:
        raise UnsupportedError(f"{files.name}: the vision tower of {files.kind!r} is not implemented")
    mismatch = FileError(f"{files.name} is the vision tower of another model")
    if checkpoint.model_type not in family.text_types:
        raise mismatch
    with blaming(files.name):
        files = family.converted(files)
        config = family.read_config(files.settings, files.shapes)
        tower = from_sizes(lambda: family.tower(config))
    assert isinstance(tower, Tower)
    if tower.output_size != decoder.hidden_size or not _has_marker(checkpoint, tower):
        raise mismatch
    tokens = tower.largest_tile(step_tokens + 1).tokens
    if decoder.sees_images_whole and tokens > step_tokens:
        raise UnsupportedError(
            f"{files.name}: an image must take at most {step_tokens} tokens, since this model reads it in one step"
        )
    # Towers lose much of their accuracy in few bits, so their weights stay as they are stored.
    return FoundTower(files, Loader(tower, functools.partial(Matching, tower, files, None), decoder.precision))


def _has_marker(checkpoint: Checkpoint, tower: Tower) -> bool:
    """A text model that was never trained on images may have the right family and width, but not their tokens."""
    tokenizer = checkpoint.tokenizer
    added = tokenizer.core.get_added_tokens_decoder()
    return all(token in added for token in tokenizer.ids_of(tower.marker))


def _candidates(checkpoint: Checkpoint) -> list[Callable[[], TowerFiles]]:
    if not checkpoint.vision:
        raise ArgumentError("it was loaded without its vision tower")
    if not any(checkpoint.model_type in family.text_types for family in TOWERS):
        raise UnsupportedError(f"no vision tower is implemented for {checkpoint.model_type!r}")
    candidates = checkpoint.towers()
    if not candidates:
        is_gguf = checkpoint.shapes.is_gguf
        raise FileError(
            "no mmproj file is beside it, and none was named as vision" if is_gguf else "it has no vision tower"
        )
    return candidates


def find_tower(checkpoint: Checkpoint, decoder: Decoder, step_tokens: int) -> FoundTower | str:
    """Return the tower, or else why the model cannot see. Only a fault of a tower that was named is an error."""
    if checkpoint.lora and checkpoint.lora.changes_vision:
        return "its LoRA also changes the vision tower, which is not implemented"
    if isinstance(checkpoint.vision, TowerFiles):
        return _fitted(checkpoint.vision, checkpoint, decoder, step_tokens)
    try:
        candidates = _candidates(checkpoint)
    except Error as fault:
        return str(fault)
    found = []
    faults = []
    for read in candidates:
        try:
            found.append(_fitted(read(), checkpoint, decoder, step_tokens))
        except Error as fault:
            faults.append(str(fault))
    if len(found) > 1:
        return f"{len(found)} mmproj files beside it would fit, so name one as vision"
    return found[0] if found else faults[0]

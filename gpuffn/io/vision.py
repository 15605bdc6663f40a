"""A vision tower's files, and all that gpuffn needs to know of a kind of tower."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuffn.io.files import Folder
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import StoredTensor, Tensors
from gpuffn.nn.module import Module
from gpuffn.settings import Settings


@dataclass(frozen=True)
class TowerFiles:
    """The tensors of a checkpoint beside its text model's, or those of an mmproj file."""

    name: str
    kind: str
    """The `model_type` of the whole checkpoint, or an mmproj's type of projector."""
    is_gguf: bool
    settings: Settings
    """All of config.json with the processor's settings under "image_processor", or an mmproj's keys."""
    tensors: Tensors
    folder: Folder
    files: Sequence[str]

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.name, self.tensors, self.is_gguf)


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """A kind of vision tower. Its functions see the settings of safetensors, into which an mmproj's are translated."""

    model_types: Collection[str]
    """Those of the whole checkpoints that have it."""
    text_types: Collection[str]
    """Those of the text models that it feeds."""
    projector: str
    """llama.cpp's name for it."""
    read_config: Callable[[Settings, Shapes], Any]
    tower: Callable[[Any], Module]
    """A subclass of `Tower`. It is built from the config, and filled by its attributes' names."""
    from_safetensors: Callable[[Tensors], Tensors]
    """It keeps the tower's tensors, and gives them the names and shapes that they have in the tower."""
    from_mmproj: Callable[[Settings, Tensors], tuple[Mapping[str, Any], Tensors]]
    """It does the same for an mmproj, and translates its keys."""

    def reads(self, files: TowerFiles) -> bool:
        return files.kind == self.projector if files.is_gguf else files.kind in self.model_types

    def converted(self, files: TowerFiles) -> TowerFiles:
        if not files.is_gguf:
            return replace(files, tensors=self.from_safetensors(files.tensors))
        settings, tensors = self.from_mmproj(files.settings, files.tensors)
        return replace(files, settings=Settings(files.name, settings), tensors=tensors)


def as_matrix(tensors: Tensors, name: str) -> Tensors:
    """A convolution over patches that do not overlap is a linear layer, once its weight has a row for each output."""
    stored = tensors.get(name)
    if stored is None or len(stored.shape) < 3:
        return tensors
    step = math.prod(stored.shape[1:-1])
    shape = stored.shape[0], math.prod(stored.shape[1:])
    matrix = StoredTensor(stored.name, shape, stored.dtype, lambda start, stop: stored.read(start * step, stop * step))
    return tensors | {name: matrix}

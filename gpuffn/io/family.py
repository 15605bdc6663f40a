"""All that gpuffn needs to know of a kind of model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuffn.io.gguf_table import GGUFTable
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import Tensors
from gpuffn.nn.module import Module
from gpuffn.settings import Settings


@dataclass(frozen=True)
class Family:
    """A kind of model, under transformers' `model_type`. Once it is registered, `gf.load` takes its checkpoints."""

    model_type: str
    read_config: Callable[[Settings, Shapes], Any]
    """It makes a config from a checkpoint's settings and the shapes of its tensors."""
    model: Callable[[Any], Module]
    """A subclass of `Decoder` or of `TextEncoder`. It is built from the config, and filled by its attributes' names."""
    gguf: Sequence[GGUFTable] = ()
    """A table for each of llama.cpp's architectures that can hold it."""
    prefix: str = "model."
    """What transformers puts before the names of all its tensors but the head."""
    head: str = "lm_head"
    """The head's name in a safetensors checkpoint. In the model it is always `lm_head`."""
    convert: Callable[[Tensors, Settings], Tensors] | None = None
    """It changes the tensors of a safetensors checkpoint into those that the model holds, where the two differ."""
    quant_methods: Collection[str] = ()
    """The values of `quantization_config.quant_method` that `convert` understands."""

    @property
    def generates(self) -> bool:
        """Whether it is a decoder."""
        return bool(getattr(self.model, "generates", True))

    def table_of(self, architecture: str) -> GGUFTable | None:
        """Its table for one of llama.cpp's architectures."""
        return next((table for table in self.gguf if table.architecture == architecture), None)


Families = Mapping[str, Family]
"""The families by their `model_type`."""

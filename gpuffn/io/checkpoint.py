"""What the two checkpoint formats have in common. Settings and tensors go by transformers' names."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import DownloadError, Folder
from gpuffn.io.settings import Settings
from gpuffn.text.tokenizer import Tokenizer

LAYOUT_SETTINGS = (
    "rope_interleaved",  # the rows of Q and K are ordered so that RoPE rotates neighbouring dimensions
    "rope_factors_are_tensors",  # LongRoPE's are rope_factors_short.weight and rope_factors_long.weight
    "norms_include_one",  # where the architecture multiplies by 1 + weight, that sum is what is stored
    "linear_tiled_heads",  # DeltaNet's value heads use key heads 0, 1, 0, 1 and not 0, 0, 1, 1
)
"""Settings of gpuffn's own, each true where tensors are stored otherwise than transformers has them."""


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    """Outermost axis first, as in NumPy."""
    dtype: str
    offset: int
    """From the start of the file."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    """As the file has it."""
    shape: tuple[int, ...]
    dtype: str
    """A weight dtype, or the file's name for one that gpuffn lacks."""
    read: Callable[[int, int], Array]
    """Entries [start, stop) of the first axis, as ggml's bytes."""
    role: str = ""
    """Its name within the model."""

    def rows(self, first: int, count: int) -> "StoredTensor":
        shape = (count, *self.shape[1:])
        return replace(self, shape=shape, read=lambda start, stop: self.read(first + start, first + stop))


def stored_tensor(folder: Folder, file: str, name: str, entry: TensorEntry) -> StoredTensor:
    def read(start: int, stop: int) -> Array:
        format = FORMATS[entry.dtype]
        size = math.prod(entry.shape[1:]) * format.fields.itemsize
        data = np.empty((stop - start) * size // format.block_size, np.uint8)
        with folder.open(file) as stream:
            stream.seek(entry.offset + start * size // format.block_size)
            if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
                raise FileError(f"{folder.describe(file)} was truncated while it was being read")
        return data

    return StoredTensor(name, entry.shape, entry.dtype, read)


class Checkpoint(ABC):
    name: str

    @property
    @abstractmethod
    def model_type(self) -> str: ...

    @property
    @abstractmethod
    def settings(self) -> Settings:
        """The text model's."""

    @property
    @abstractmethod
    def generation(self) -> Settings:
        """The sampling defaults, and in `eos_token_id` every end token that is named outside the tokenizer."""

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, StoredTensor]:
        """The text model's, by their names within it, such as "layers.0.mlp.up_proj.weight". Reads headers only."""

    @abstractmethod
    def fetch(self) -> None:
        """Download whatever of the weights is not on this machine."""

    @abstractmethod
    def require_unchanged(self) -> None:
        """Raise if a file has changed since it was first read."""

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer: ...

    @functools.cached_property
    def _tokenizer_or_fault(self) -> Tokenizer | FileError | UnsupportedError:
        try:
            return self.load_tokenizer()
        except (FileError, UnsupportedError) as fault:
            if isinstance(fault, DownloadError):
                raise
            return type(fault)(str(fault))

    @property
    def has_tokenizer(self) -> bool:
        """The files are read once. A fault in them is kept for whoever needs text, since token ids do not."""
        return isinstance(self._tokenizer_or_fault, Tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(found := self._tokenizer_or_fault, Tokenizer):
            return found
        raise type(found)(str(found))

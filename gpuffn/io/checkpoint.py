"""What the two checkpoint formats have in common. Settings and tensors go by transformers' names."""

import bisect
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.formats import convert
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import DownloadError, Folder
from gpuffn.io.hf import tokenizer as hf_tokenizer
from gpuffn.io.pooling import Pooling
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gpuffn.io.lora import LoRA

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
    """Rows [start, stop), as ggml's bytes. A row is the last axis, and the other axes count them."""
    role: str = ""
    """Its name within the model."""
    first_row: int = 0
    """Where it is only some rows of the file's tensor."""

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    def rows(self, first: int, count: int) -> "StoredTensor":
        part = replace(self, shape=(count, self.shape[-1]), first_row=self.first_row + first)
        return replace(part, read=lambda start, stop: self.read(first + start, first + stop))

    def floats(self, start: int = 0, stop: int | None = None) -> Array:
        """Rows as float32."""
        stop = self.row_count if stop is None else stop
        return convert.decode_rows(
            self.read(start, stop).reshape(stop - start, -1), FORMATS[self.dtype], self.shape[-1]
        )

    def read_as(self, target: Format, start: int, stop: int) -> Array:
        """uint8 [rows, bytes a row]."""
        if target.name == self.dtype:
            return self.read(start, stop).reshape(stop - start, -1)
        return convert.encode_rows(self.floats(start, stop), target, self.name)

    def mapped(self, change: Callable[[Array], Array]) -> "StoredTensor":
        """With a function applied to each value."""

        def read(start: int, stop: int) -> Array:
            return np.ascontiguousarray(change(self.floats(start, stop)), np.float32).reshape(-1).view(np.uint8)

        return replace(self, dtype="f32", read=read)


def concatenated(parts: Sequence[StoredTensor]) -> StoredTensor:
    """The rows of tensors of one dtype, one after another."""
    starts = list(itertools.accumulate((part.row_count for part in parts), initial=0))

    def read(start: int, stop: int) -> Array:
        touched = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        pieces = [parts[i].read(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]) for i in touched]
        return np.concatenate([piece.reshape(-1) for piece in pieces])

    return replace(parts[0], shape=(starts[-1], *parts[0].shape[-1:]), read=read)


def stored_tensor(folder: Folder, file: str, name: str, entry: TensorEntry) -> StoredTensor:
    def read(start: int, stop: int) -> Array:
        size = entry.shape[-1] if entry.dtype == "u8" else FORMATS[entry.dtype].row_bytes(entry.shape[-1])
        data = np.empty((stop - start) * size, np.uint8)
        with folder.open(file) as stream:
            stream.seek(entry.offset + start * size)
            if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
                raise FileError(f"{folder.describe(file)} was truncated while it was being read")
        return data

    return StoredTensor(name, entry.shape, entry.dtype, read)


class Checkpoint(ABC):
    name: str
    source: str = ""
    """What would open it again: a Hub id, or an absolute path."""
    lora: "LoRA | None" = None
    """One that came with it, as in a PEFT folder, or that was asked for."""
    chat_template: str = ""
    """The text of one that takes the place of all the checkpoint's own templates."""
    _tokenizer_folder: Folder | None = None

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

    @property
    def pooling(self) -> Pooling | None:
        """For a model that embeds or scores texts."""
        return None

    @property
    def is_multimodal(self) -> bool:
        """Whether transformers keeps the text model inside a larger one."""
        return False

    def has_read(self, path: Path) -> bool:
        """Whether `path` is one of the files that it has read so far."""
        return False

    @abstractmethod
    def fetch(self) -> None:
        """Download whatever of the weights is not on this machine."""

    @abstractmethod
    def require_unchanged(self) -> None:
        """Raise if a file has changed since it was first read."""

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer: ...

    def use_tokenizer_of(self, folder: Folder) -> None:
        self._tokenizer_folder = folder
        self._read_tokenizer_again()

    def use_chat_template(self, text: str) -> None:
        self.chat_template = text
        self._read_tokenizer_again()

    @property
    def has_other_template(self) -> bool:
        """Whether its template was given, or came with a LoRA, and so is not found in its own files."""
        return bool(self.chat_template or self._tokenizer_folder)

    def _read_tokenizer_again(self) -> None:
        vars(self).pop("_tokenizer_or_fault", None)
        self.tokenizer  # noqa: B018 (it was asked for, so a fault in it shows now)

    @functools.cached_property
    def _tokenizer_or_fault(self) -> Tokenizer | FileError | UnsupportedError:
        try:
            if self._tokenizer_folder:
                return hf_tokenizer.build_tokenizer(self._tokenizer_folder, self.chat_template)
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

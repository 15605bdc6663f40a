"""What the two checkpoint formats have in common. Settings go by transformers' names, and tensors by the model's."""

import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.io.family import Families, Family
from gpuffn.io.files import DownloadError
from gpuffn.io.lora import LoRA
from gpuffn.io.pooling import Pooling
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import StoredTensor
from gpuffn.io.vision import TowerFiles
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """In this block, arguments come from a file. So a wrong one is that file's fault."""
    try:
        yield
    except ArgumentError as error:
        raise FileError(f"{origin}: {error}") from error


class Checkpoint(ABC):
    name: str
    families: Families
    """Those that it may belong to."""
    source: str = ""
    """What would open it again: a Hub id, or an absolute path."""
    lora: LoRA | None = None
    """One that came with it, as in a PEFT folder, or that was asked for."""
    chat_template: str = ""
    """The text of one that takes the place of all the checkpoint's own templates."""
    given_template: str | None = None
    """The text of one that the user gave, which also takes the place of any LoRA's."""
    vision: bool | TowerFiles = True
    """Whether its own vision tower is wanted, or else the one that was named in its place."""
    _other_tokenizer: Callable[[str], Tokenizer] | None = None

    @property
    @abstractmethod
    def model_type(self) -> str: ...

    @property
    def family(self) -> Family:
        if self.model_type not in self.families:
            raise UnsupportedError(
                f"{self.name}: the architecture {self.model_type!r} is not supported; "
                f"these are: {', '.join(self.families)}"
            )
        return self.families[self.model_type]

    @property
    def generates(self) -> bool:
        """Whether it is a language model, and not one that embeds or scores texts."""
        return self.family.generates and not self.pooling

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
    def own_tensors(self) -> Mapping[str, StoredTensor]:
        """The tensors as the files have them, under the files' names."""
        return self.tensors

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.name, self.tensors)

    @property
    def pooling(self) -> Pooling | None:
        """For a model that embeds or scores texts."""
        return None

    @property
    def is_multimodal(self) -> bool:
        """Whether transformers keeps the text model inside a larger one."""
        return False

    @property
    def module_prefix(self) -> str:
        """What transformers and PEFT put before the names of the text model's modules."""
        return "model.language_model." if self.is_multimodal else self.family.prefix

    def towers(self) -> list[Callable[[], TowerFiles]]:
        """For each vision tower that may be its own, a function that reads the headers."""
        return []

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

    def use_tokenizer(self, build: Callable[[str], Tokenizer]) -> None:
        """Take another tokenizer than its own. `build` makes that from the text of a chat template, if one is given."""
        self._other_tokenizer = build
        self._read_tokenizer_again()

    def use_chat_template(self, text: str) -> None:
        self.chat_template = text
        self._read_tokenizer_again()

    def without_lora(self) -> Self:
        """A copy with neither the LoRA, nor the tokenizer or the template that came with that. It shares the headers."""
        self.tensors  # noqa: B018 (read now, so that no copy reads them again)
        base = copy.copy(self)
        base.lora = None
        given = self.given_template or ""
        if self._other_tokenizer or self.chat_template != given:
            base._other_tokenizer = None
            base.chat_template = given
            vars(base).pop("_tokenizer_or_fault", None)
        return base

    @property
    def has_other_tokenizer(self) -> bool:
        """Whether its tokenizer came with a LoRA, and so is not found in its own files."""
        return self._other_tokenizer is not None

    @property
    def has_other_template(self) -> bool:
        """Whether its template was given, or came with a LoRA, and so is not found in its own files."""
        return bool(self.chat_template) or self.has_other_tokenizer

    def _read_tokenizer_again(self) -> None:
        vars(self).pop("_tokenizer_or_fault", None)
        self.tokenizer  # noqa: B018 (it was asked for, so a fault in it shows now)

    @functools.cached_property
    def _tokenizer_or_fault(self) -> Tokenizer | FileError | UnsupportedError:
        try:
            if self._other_tokenizer:
                return self._other_tokenizer(self.chat_template)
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

"""What the two checkpoint formats have in common. Settings and tensors go by transformers' names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gpuffn.checks import Array
from gpuffn.llm.checkpoints.settings import Settings
from gpuffn.llm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class StoredTensor:
    name: str
    """As the file has it."""
    shape: tuple[int, ...]
    dtype: str
    """A weight dtype, or the file's name for one that gpuffn lacks."""
    read: Callable[[int, int], Array]
    """Entries [start, stop) of the first axis, as ggml's bytes."""

    def rows(self, first: int, count: int) -> "StoredTensor":
        shape = (count, *self.shape[1:])
        return replace(self, shape=shape, read=lambda start, stop: self.read(first + start, first + stop))


class Checkpoint(ABC):
    name: str
    is_gguf: bool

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
        """Download whatever of the weights and the tokenizer is not on this machine."""

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer: ...

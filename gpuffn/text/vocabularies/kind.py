"""What the kinds of vocabulary share: the two forms between which they translate, and the usual rules."""

import abc
import enum
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Closing

Keys = dict[str, Any]
"""These are values for a GGUF's metadata. A key whose value is None is not written."""

TEMPLATE_KEYS = "tokenizer.chat_template", "tokenizer.chat_template.tool_use", "gpuffn.response_template"
"""These keys hold the fields of `Templates`, in their order."""

# Many vocabularies do not mark these tokens as special.
_CONTROL_SPELLINGS = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")


class TokenType(enum.IntEnum):
    """A token's type decides whether llama.cpp matches it whole, and whether it shows it.

    The gguf package has these numbers too, but importing it would slow every start.
    """

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class StoredVocabulary:
    """A vocabulary as a GGUF holds it."""

    def __init__(self, metadata: Settings, tokens: list[str], types: list[int]) -> None:
        self.metadata = metadata
        self.tokens = tokens
        self.types = types

    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def scores(self) -> list[float]:
        return self.metadata.items("tokenizer.ggml.scores", (int, float), len(self.tokens))

    def merges(self) -> list[tuple[str, str]]:
        pairs = []
        for merge in self.metadata.items("tokenizer.ggml.merges", str):
            if merge:
                space = merge.find(" ", 1)  # The first token may itself be a space.
                pairs.append((merge[:space], merge[space + 1 :]))
        return pairs


def _nested_steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield a normalizer or a pre-tokenizer, and those within it."""
    if step:
        yield step
        for inner in step.get("normalizers", step.get("pretokenizers", ())):
            yield from _nested_steps(inner)


class SourceVocabulary:
    """A tokenizer of the `tokenizers` library that is to be written, for a model with `size` rows of embeddings."""

    def __init__(self, core: Any, origin: str, size: int) -> None:
        self.core = core
        self.origin = origin
        spellings = [core.id_to_token(index) for index in range(size)]
        self.tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(spellings)]
        self._description = json.loads(core.to_str())
        self.model: dict[str, Any] = self._description["model"]

    def step(self, kind: str) -> dict[str, Any]:
        """Give the settings of the last normalizer or pre-tokenizer of this type. They are empty if there is none."""
        steps = [*_nested_steps(self._description["normalizer"]), *_nested_steps(self._description["pre_tokenizer"])]
        return next((step for step in reversed(steps) if step["type"] == kind), {})

    def merges(self) -> list[str]:
        # llama.cpp needs the key, and the gguf package writes no empty list. An empty merge joins nothing.
        return [" ".join(pair) for pair in self.model["merges"]] or [""]


class Kind(abc.ABC):
    """One way to turn text into tokens. A subclass overrides the rules in which it differs."""

    name: ClassVar[str]
    """A GGUF has this name in tokenizer.ggml.model."""
    usual_ids: ClassVar[Mapping[str, int]] = {}
    """llama.cpp takes these ids for the special tokens that a file does not name."""
    has_byte_tokens: ClassVar[bool] = False

    @abc.abstractmethod
    def read(self, stored: StoredVocabulary) -> Any:
        """Build a tokenizer of the `tokenizers` library, as yet without its added tokens."""

    def named_id(self, stored: StoredVocabulary, role: str) -> int:
        """Give the id of the special token with a role such as "bos", or -1 if there is none."""
        usual = self.usual_ids.get(role, -1)
        return stored.metadata.integer(f"tokenizer.ggml.{role}_token_id", usual, minimum=-1, maximum=2**32)

    def adds_bos(self, stored: StoredVocabulary) -> bool:
        return bool(stored.metadata.get("tokenizer.ggml.add_bos_token", True))

    def adds_space(self, stored: StoredVocabulary) -> bool:
        """Say whether a text that starts with a space gets another."""
        return False

    def strips_space_after(self, stored: StoredVocabulary, token: str) -> bool:
        """Say whether an added token swallows the white space that follows it."""
        return False

    def closing(self, stored: StoredVocabulary) -> Closing:
        end = self.named_id(stored, "eos")
        if stored.metadata.get("tokenizer.ggml.add_eos_token") and 0 <= end < len(stored.tokens):
            return Closing(last=(end,), between=(end,))
        return Closing()

    @abc.abstractmethod
    def write(self, source: SourceVocabulary) -> Keys:
        """Give the keys that only this kind has."""

    def written_tokens(self, source: SourceVocabulary, types: list[TokenType]) -> list[str]:
        """Spell the tokens as a GGUF does."""
        return source.tokens

    def added_type(self, token: Any) -> TokenType:
        """Give the type that llama.cpp's converter gives to an `AddedToken`."""
        if token.special or _CONTROL_SPELLINGS.fullmatch(token.content):
            return TokenType.CONTROL
        return TokenType.USER_DEFINED

"""A tokenizer under llama.cpp's keys, for a GGUF's metadata."""

import re
from typing import Protocol

from gpuffn.errors import UnsupportedError
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.vocabularies.byte_level import ByteLevel
from gpuffn.text.vocabularies.kind import TEMPLATE_KEYS, Keys, Kind, SourceVocabulary, TokenType
from gpuffn.text.vocabularies.sentencepiece import MergedSentencePiece, ScoredSentencePiece
from gpuffn.text.vocabularies.unigram import Unigram
from gpuffn.text.vocabularies.wordpiece import WordPiece

# These are transformers' names for the special tokens, and then GGUF's, with its spelling.
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
_FURTHER_END_KEYS = "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Checkpoint(Protocol):
    """This much of a checkpoint bears on its vocabulary."""

    @property
    def name(self) -> str: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def generation(self) -> Settings: ...

    @property
    def pooling(self) -> object:
        """It is None for a model that generates text."""


def _kind_of(source: SourceVocabulary, architecture: str) -> Kind:
    algorithm = source.model["type"]
    if algorithm == "WordPiece":
        return WordPiece()
    if algorithm == "Unigram":
        return Unigram()
    if algorithm != "BPE":
        raise UnsupportedError(f"{source.origin}: a {algorithm} tokenizer cannot be written to GGUF")
    if not source.model["byte_fallback"]:
        return ByteLevel()
    return MergedSentencePiece() if architecture == "gemma4" else ScoredSentencePiece()


def _named_ids(tokenizer: Tokenizer, size: int) -> Keys:
    keys = {}
    for name, role in _ROLES.items():
        index = tokenizer.core.token_to_id(tokenizer.named_tokens.get(name, ""))
        if index is not None and index < size:
            keys[f"tokenizer.ggml.{role}_token_id"] = index
    return keys


def _token_types(kind: Kind, source: SourceVocabulary, unknown_id: int | None) -> list[TokenType]:
    added = source.core.get_added_tokens_decoder()

    def token_type(index: int) -> TokenType:
        spelling = source.core.id_to_token(index)
        if spelling is None:
            return TokenType.UNUSED
        if index == unknown_id:
            return TokenType.UNKNOWN
        if index in added:
            return kind.added_type(added[index])
        if kind.has_byte_tokens and _BYTE.fullmatch(spelling):
            return TokenType.BYTE
        return TokenType.NORMAL

    return [token_type(index) for index in range(len(source.tokens))]


def _token_keys(tokenizer: Tokenizer, source: SourceVocabulary, kind: Kind) -> Keys:
    """Give the kind of vocabulary, the special tokens' ids, and each token's spelling and type."""
    keys: Keys = {"tokenizer.ggml.model": kind.name}
    keys |= _named_ids(tokenizer, len(source.tokens))
    keys |= kind.write(source)
    unknown_id = keys.get("tokenizer.ggml.unknown_token_id")
    if unknown_id in (tokenizer.eos_id, tokenizer.bos_id):  # Such a token must stay a control token.
        unknown_id = None
    types = _token_types(kind, source, unknown_id)
    keys["tokenizer.ggml.tokens"] = kind.written_tokens(source, types)
    keys["tokenizer.ggml.token_type"] = [int(token_type) for token_type in types]
    return keys


def _closing_keys(tokenizer: Tokenizer) -> Keys:
    """Give the keys by which llama.cpp frames an encoder's texts."""
    closing = tokenizer.closing
    # Between the texts of a pair llama.cpp puts the closing token, and then perhaps a separator.
    keys: Keys = {"tokenizer.ggml.add_sep_token": len(closing.between) > len(closing.last)}
    if closing.last:  # llama.cpp closes a text with its EOS, or with its separator.
        keys["tokenizer.ggml.eos_token_id"] = closing.last[0]
        keys["tokenizer.ggml.seperator_token_id"] = closing.last[0]
    return keys


def _end_keys(ends: list[int], eos_id: int) -> Keys:
    """Give the keys of the tokens that end a generation. llama.cpp has three, and a list holds any more."""
    others = [end for end in ends if end != eos_id]
    keys: Keys = {"tokenizer.ggml.eos_token_id": eos_id}
    keys.update(zip(_FURTHER_END_KEYS, others, strict=False))
    if len(others) > len(_FURTHER_END_KEYS):
        keys["tokenizer.ggml.eos_token_ids"] = ends
    return keys


def template_keys(tokenizer: Tokenizer) -> Keys:
    """Give the keys of the chat templates."""
    return {key: template or None for key, template in zip(TEMPLATE_KEYS, tokenizer.template.templates, strict=True)}


def vocabulary_keys(checkpoint: Checkpoint, architecture: str, size: int) -> Keys:
    """`architecture` is llama.cpp's name for the model's family, and `size` counts the rows of its embedding."""
    tokenizer = checkpoint.tokenizer
    source = SourceVocabulary(tokenizer.core, checkpoint.name, size)
    keys = _token_keys(tokenizer, source, _kind_of(source, architecture))
    keys["tokenizer.ggml.add_bos_token"] = bool(tokenizer.opening)
    keys["tokenizer.ggml.add_eos_token"] = bool(tokenizer.closing.last)
    ends = [end for end in dict.fromkeys(checkpoint.generation.listed("eos_token_id", int)) if 0 <= end < size]
    if checkpoint.pooling:
        keys |= _closing_keys(tokenizer)
    elif ends:
        keys |= _end_keys(ends, keys.get("tokenizer.ggml.eos_token_id", ends[0]))
    keys["tokenizer.ggml.suppress_tokens"] = checkpoint.generation.listed("suppress_tokens", int) or None
    return keys | template_keys(tokenizer)

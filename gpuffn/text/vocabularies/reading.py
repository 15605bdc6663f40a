"""A tokenizer from the vocabulary in a GGUF's metadata."""

from typing import Any

from gpuffn.errors import FileError, MissingFileError, UnsupportedError
from gpuffn.settings import Settings
from gpuffn.text.chat import Templates
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.vocabularies.byte_level import ByteLevel
from gpuffn.text.vocabularies.end_tokens import HARMONY_MESSAGE_END, TURN_MARKERS, ends_in_vocabulary
from gpuffn.text.vocabularies.kind import TEMPLATE_KEYS, Kind, StoredVocabulary, TokenType
from gpuffn.text.vocabularies.repairs import repaired
from gpuffn.text.vocabularies.sentencepiece import MergedSentencePiece, ScoredSentencePiece
from gpuffn.text.vocabularies.unigram import Unigram
from gpuffn.text.vocabularies.wordpiece import WordPiece

_KINDS = {
    kind.name: kind for kind in (ByteLevel(), ScoredSentencePiece(), MergedSentencePiece(), WordPiece(), Unigram())
}
# These are transformers' names for the special tokens, and then GGUF's.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ADDED_TYPES = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}


def named_end_tokens(metadata: Settings) -> list[int]:
    """Give the ids of the end tokens that the file's keys name."""
    keys = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
    named = [metadata.integer(key, minimum=-1, maximum=2**32) for key in keys if key in metadata.values]
    named += metadata.listed("tokenizer.ggml.eos_token_ids", int)
    if metadata.get("general.architecture") == "gpt-oss":
        tokens = metadata.listed("tokenizer.ggml.tokens", str)
        return [index for index in named if tokens[index : index + 1] != [HARMONY_MESSAGE_END]]
    return named


def _stored_vocabulary(metadata: Settings) -> StoredVocabulary:
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if "tokenizer.ggml.token_type" in metadata.values:
        types = metadata.items("tokenizer.ggml.token_type", int, len(tokens))
    # Some converters mark a model's turn markers as ordinary added tokens.
    types = [TokenType.CONTROL if token in TURN_MARKERS else own for token, own in zip(tokens, types, strict=True)]
    return StoredVocabulary(metadata, tokens, types)


def _added_tokens(kind: Kind, stored: StoredVocabulary) -> list[Any]:
    import tokenizers

    added = []
    for token, token_type in zip(stored.tokens, stored.types, strict=True):
        if token_type in _ADDED_TYPES and token:
            special = token_type != TokenType.USER_DEFINED
            rstrip = kind.strips_space_after(stored, token)
            added.append(tokenizers.AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    return added


def _core(kind: Kind, stored: StoredVocabulary) -> Any:
    try:
        core = kind.read(stored)
        core.add_tokens(_added_tokens(kind, stored))
    except (FileError, UnsupportedError):
        raise
    except Exception as error:  # The library raises plain Exception.
        raise FileError(f"{stored.metadata.origin}: its vocabulary is damaged: {error}") from error
    return core


def _named_tokens(kind: Kind, stored: StoredVocabulary) -> dict[str, str]:
    named = {}
    for name, role in _ROLES.items():
        index = kind.named_id(stored, role)
        if 0 <= index < len(stored.tokens):
            named[name] = stored.tokens[index]
    return named


def build_tokenizer(metadata: Settings, chat_template: str = "") -> Tokenizer:
    """`chat_template` takes the place of all the file's templates."""
    metadata = repaired(metadata)
    name = metadata.text("tokenizer.ggml.model", "none")
    if name in ("none", "no_vocab") or "tokenizer.ggml.tokens" not in metadata.values:
        raise MissingFileError(f"{metadata.origin} has no tokenizer, so it takes token ids only")
    stored = _stored_vocabulary(metadata)
    if name not in _KINDS:
        raise UnsupportedError(f"{metadata.origin}: tokenizer.ggml.model = {name!r} is not implemented")
    kind = _KINDS[name]
    is_gemma = isinstance(kind, MergedSentencePiece) or "<start_of_turn>" in stored.tokens
    own_templates = Templates(*(metadata.text(key, "") for key in TEMPLATE_KEYS))
    return Tokenizer(
        _core(kind, stored),
        metadata.origin,
        _named_tokens(kind, stored),
        add_bos=kind.adds_bos(stored),
        templates=Templates(chat_template) if chat_template else own_templates,
        end_spellings=ends_in_vocabulary(stored.tokens, is_gemma),
        adds_space=kind.adds_space(stored),
        closing=kind.closing(stored),
    )

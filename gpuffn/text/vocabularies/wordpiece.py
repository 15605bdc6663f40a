"""WordPiece, as BERT has it. It marks the later pieces of a word with ##, and a GGUF marks the first with ▁."""

from collections.abc import Mapping
from typing import Any, ClassVar

from gpuffn.text.tokenizer import Closing
from gpuffn.text.vocabularies.kind import Keys, Kind, SourceVocabulary, StoredVocabulary, TokenType


def _is_marker(token: str) -> bool:
    return token.startswith("[") and token.endswith("]")


def _read_piece(token: str) -> str:
    if token.startswith("▁"):
        return token.removeprefix("▁")
    return token if _is_marker(token) else f"##{token}"


def _written_piece(token: str) -> str:
    if token.startswith("##"):
        return token.removeprefix("##")
    return token if _is_marker(token) else f"▁{token}"


def _has_capitals(tokens: list[str]) -> bool:
    return any(token.startswith("▁") and token.isascii() and token != token.lower() for token in tokens)


class WordPiece(Kind):
    name = "bert"
    # GGUF spells the separator so.
    usual_ids: ClassVar[Mapping[str, int]] = {"bos": 101, "seperator": 102, "unknown": 100, "padding": 0}

    def read(self, stored: StoredVocabulary) -> Any:
        import tokenizers as lib

        pieces = [_read_piece(token) for token in stored.tokens]
        ids = {piece: index for index, piece in enumerate(pieces)}
        core = lib.Tokenizer(lib.models.WordPiece(ids, unk_token=pieces[self.named_id(stored, "unknown")]))
        lowercase = stored.metadata.get("tokenizer.ggml.normalizer.lowercase", not _has_capitals(stored.tokens))
        strip_accents = stored.metadata.get("tokenizer.ggml.normalizer.strip_accents")
        core.normalizer = lib.normalizers.BertNormalizer(lowercase=bool(lowercase), strip_accents=strip_accents)
        core.pre_tokenizer = lib.pre_tokenizers.BertPreTokenizer()
        core.decoder = lib.decoders.WordPiece()
        return core

    def adds_bos(self, stored: StoredVocabulary) -> bool:
        return True

    def closing(self, stored: StoredVocabulary) -> Closing:
        separator = self.named_id(stored, "seperator")
        if 0 <= separator < len(stored.tokens):
            return Closing(last=(separator,), between=(separator,), second_type=1)
        return Closing()

    def write(self, source: SourceVocabulary) -> Keys:
        return {"tokenizer.ggml.normalizer.lowercase": bool(source.step("BertNormalizer").get("lowercase"))}

    def written_tokens(self, source: SourceVocabulary, types: list[TokenType]) -> list[str]:
        return [_written_piece(token) for token in source.tokens]

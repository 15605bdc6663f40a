"""SentencePiece's BPE, which writes a space as ▁ and falls back on bytes. A GGUF holds its scores or its merges."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from gpuffn.text.vocabularies.kind import Keys, Kind, SourceVocabulary, StoredVocabulary, TokenType

_LONGEST_PIECE = 256  # The time to derive a piece's merges is quadratic in its length.
_GEMMA4_REPLY_MARKERS = re.compile(
    r'<\|"\|>|<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>'
)


def _tokenizer(ids: dict[str, int], merges: list[tuple[str, str]], adds_space: bool) -> Any:
    import tokenizers as lib

    unknown = "<unk>" if "<unk>" in ids else None
    core = lib.Tokenizer(lib.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    core.normalizer = lib.normalizers.Replace(" ", "▁")
    decoders = [lib.decoders.Replace("▁", " "), lib.decoders.ByteFallback(), lib.decoders.Fuse()]
    if adds_space:
        # Text after a special token gets a space if it has none. Mistral's vocabularies with [INST] never add that one.
        scheme = "first" if "[INST]" in ids else "always"
        core.pre_tokenizer = lib.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        decoders.append(lib.decoders.Strip(" ", left=1))
    core.decoder = lib.decoders.Sequence(decoders)
    return core


def _merges_from_scores(stored: StoredVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best. So every way to make a piece is a merge."""
    entries = zip(stored.tokens, stored.scores(), stored.types, strict=True)
    scores = {token: score for token, score, token_type in entries if token_type == TokenType.NORMAL}
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in reversed(range(1, min(len(piece), _LONGEST_PIECE))):
            if piece[:cut] in scores and piece[cut:] in scores:
                merges.append((piece[:cut], piece[cut:]))
    return merges


def _scores_from_merges(source: SourceVocabulary) -> list[float]:
    """The earlier a merge makes a piece, the better that piece scores."""
    merges = source.model["merges"]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in source.tokens]


class ScoredSentencePiece(Kind):
    name = "llama"
    usual_ids: ClassVar[Mapping[str, int]] = {"bos": 1, "eos": 2, "unknown": 0}
    has_byte_tokens = True

    def read(self, stored: StoredVocabulary) -> Any:
        return _tokenizer(stored.ids(), _merges_from_scores(stored), self.adds_space(stored))

    def adds_space(self, stored: StoredVocabulary) -> bool:
        return bool(stored.metadata.get("tokenizer.ggml.add_space_prefix", True))

    def strips_space_after(self, stored: StoredVocabulary, token: str) -> bool:
        """Phi-3's markers swallow the white space after them, which a GGUF cannot record."""
        is_phi3 = stored.metadata.get("general.architecture") == "phi3"
        return bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>")

    def write(self, source: SourceVocabulary) -> Keys:
        first_piece = source.core.encode("a", add_special_tokens=False).tokens[0]
        return {
            "tokenizer.ggml.scores": _scores_from_merges(source),
            "tokenizer.ggml.add_space_prefix": first_piece.startswith("▁"),
        }

    def written_tokens(self, source: SourceVocabulary, types: list[TokenType]) -> list[str]:
        """llama.cpp looks for the user-defined tokens in a text before it has turned spaces into ▁."""
        return [
            token.replace("▁", " ") if token_type == TokenType.USER_DEFINED else token
            for token, token_type in zip(source.tokens, types, strict=True)
        ]


class MergedSentencePiece(Kind):
    name = "gemma4"
    has_byte_tokens = True

    def read(self, stored: StoredVocabulary) -> Any:
        return _tokenizer(stored.ids(), stored.merges(), adds_space=False)

    def write(self, source: SourceVocabulary) -> Keys:
        return {"tokenizer.ggml.merges": source.merges()}

    def added_type(self, token: Any) -> TokenType:
        if _GEMMA4_REPLY_MARKERS.fullmatch(token.content):
            return (
                TokenType.USER_DEFINED
            )  # llama.cpp hides control tokens from its parser of replies, which needs these.
        if token.special:
            return TokenType.CONTROL
        # The merges make the runs of spaces, and only a normal token's ▁ is shown as a space.
        return TokenType.NORMAL if "▁" in token.content else TokenType.USER_DEFINED

"""SentencePiece's unigram model, as T5 and XLM-RoBERTa have it."""

import base64
from collections.abc import Mapping
from typing import Any, ClassVar

from gpuffn.text.tokenizer import Closing
from gpuffn.text.vocabularies.kind import Keys, Kind, SourceVocabulary, StoredVocabulary

_PADDING_SCORE = -1e4  # No text is ever split into a token with so low a score.


class Unigram(Kind):
    name = "t5"
    usual_ids: ClassVar[Mapping[str, int]] = {"eos": 1, "unknown": 2, "padding": 0}

    def read(self, stored: StoredVocabulary) -> Any:
        import tokenizers as lib

        metadata = stored.metadata
        scored = list(zip(stored.tokens, stored.scores(), strict=True))
        core = lib.Tokenizer(lib.models.Unigram(scored, self.named_id(stored, "unknown")))
        table = metadata.listed("tokenizer.ggml.precompiled_charsmap", int)
        if table:  # Some converters write its bytes as signed.
            core.normalizer = lib.normalizers.Precompiled(bytes(byte % 256 for byte in table))
        scheme = "always" if metadata.get("tokenizer.ggml.add_space_prefix", True) else "never"
        steps: list[Any] = [lib.pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        if metadata.get("tokenizer.ggml.remove_extra_whitespaces"):
            steps.insert(0, lib.pre_tokenizers.WhitespaceSplit())
        core.pre_tokenizer = lib.pre_tokenizers.Sequence(steps)
        core.decoder = lib.decoders.Metaspace(prepend_scheme=scheme)
        return core

    def closing(self, stored: StoredVocabulary) -> Closing:
        end = self.named_id(stored, "eos")
        if stored.metadata.get("tokenizer.ggml.add_eos_token", True) and 0 <= end < len(stored.tokens):
            return Closing(last=(end,), between=(end, end))
        return Closing()

    def write(self, source: SourceVocabulary) -> Keys:
        scores = [float(score) for _, score in source.model["vocab"]]
        scores += [_PADDING_SCORE] * (len(source.tokens) - len(scores))
        table = base64.b64decode(source.step("Precompiled").get("precompiled_charsmap") or "")
        return {
            "tokenizer.ggml.scores": scores,
            "tokenizer.ggml.unknown_token_id": source.model["unk_id"],
            "tokenizer.ggml.add_space_prefix": True,
            "tokenizer.ggml.remove_extra_whitespaces": True,
            "tokenizer.ggml.precompiled_charsmap": table or None,
        }

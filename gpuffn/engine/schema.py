"""Output that follows a JSON schema, through llguidance."""

import json
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.text.tokenizer import Tokenizer

_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, Any]" = weakref.WeakKeyDictionary()


class SchemaHook:
    """A logits hook that bans each token with which the text could no longer match."""

    def __init__(
        self, schema: object, tokenizer: Tokenizer, size: int, end_tokens: Collection[int], prompt_length: int
    ) -> None:
        try:
            import llguidance
        except ImportError as error:
            raise UnsupportedError(
                "schema needs llguidance: install gpuffn with its serve extra, gpuffn[serve]"
            ) from error
        if not isinstance(schema, Mapping):
            raise ArgumentTypeError(f"schema must be a JSON schema as a dict, got {type(schema).__name__}")
        if tokenizer not in _VOCABULARIES:
            ends = sorted(token for token in end_tokens if 0 <= token < size)
            try:
                _VOCABULARIES[tokenizer] = llguidance.LLTokenizer(
                    tokenizer.core.to_str(), max(size, tokenizer.core.get_vocab_size()), ends
                )
            except ValueError as error:
                raise UnsupportedError(f"schema cannot be used with this model's tokenizer: {error}") from error
        try:
            # With free white space a small model can write nothing else until its tokens run out.
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                json.dumps(dict(schema)),
                defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                overrides={"lenient": False},
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"schema must be a JSON schema: {error}") from error
        self._matcher = llguidance.LLMatcher(_VOCABULARIES[tokenizer], grammar, log_level=0)
        self._consumed = prompt_length
        self._require_sound()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise ArgumentError(f"schema must be one that llguidance can follow: {self._matcher.get_error()[:500]}")

    def __call__(self, history: list[int], logits: Array) -> None:
        # The count changes along with the matcher, so Ctrl-C cannot make it consume a token twice.
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(history[self._consumed :])
        self._matcher, self._consumed = matcher, len(history)
        allowed = np.unpackbits(
            np.frombuffer(self._matcher.compute_bitmask(), np.uint8), count=len(logits), bitorder="little"
        )
        self._require_sound()
        logits[allowed == 0] = -np.inf

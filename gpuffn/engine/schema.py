"""Output that follows a JSON schema, through llguidance."""

import functools
import json
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.text.tokenizer import Tokenizer

_COMPILERS: "weakref.WeakKeyDictionary[Tokenizer, Callable[[str], Any]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _require_sound(matcher: Any) -> None:
    if matcher.is_error():
        raise ArgumentError(f"schema must be one that llguidance can follow: {matcher.get_error()[:500]}")


def _compiler(tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> Callable[[str], Any]:
    try:
        import llguidance
    except ImportError as error:
        raise UnsupportedError("schema needs llguidance: install gpuffn with its serve extra, gpuffn[serve]") from error
    ends = sorted(token for token in end_tokens if 0 <= token < size)
    try:
        vocabulary = llguidance.LLTokenizer(tokenizer.core.to_str(), max(size, tokenizer.core.get_vocab_size()), ends)
    except ValueError as error:
        raise UnsupportedError(f"schema cannot be used with this model's tokenizer: {error}") from error

    @functools.lru_cache(maxsize=32)
    def matcher_at_the_start(schema: str) -> Any:
        # With free white space a small model can write nothing else until its tokens run out.
        grammar = llguidance.LLMatcher.grammar_from_json_schema(
            schema,
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            overrides={"lenient": False},
        )
        _require_sound(matcher := llguidance.LLMatcher(vocabulary, grammar, log_level=0))
        return matcher

    return matcher_at_the_start


class Schema:
    """It holds only its text until it is asked for a mask, since a batch may have thousands of these waiting."""

    def __init__(self, schema: object, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        if not isinstance(schema, Mapping):
            raise ArgumentTypeError(f"schema must be a JSON schema as a dict, got {type(schema).__name__}")
        with _lock:
            if tokenizer not in _COMPILERS:
                _COMPILERS[tokenizer] = _compiler(tokenizer, size, end_tokens)
        self._compile, self._progress = _COMPILERS[tokenizer], (None, 0)
        try:
            self._text = sys.intern(json.dumps(dict(schema)))
            self._compile(self._text)
        except ArgumentError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"schema must be a JSON schema: {error}") from error

    def mask(self, tokens: list[int]) -> bytes:
        """A bit for each token with which the text of `tokens` could still match."""
        earlier, consumed = self._progress
        # On a copy, so that Ctrl-C cannot make it consume a token twice.
        matcher = (earlier or self._compile(self._text)).deep_copy()
        matcher.consume_tokens(tokens[consumed:])
        self._progress = matcher, len(tokens)
        mask = bytes(matcher.compute_bitmask())
        _require_sound(matcher)
        return mask

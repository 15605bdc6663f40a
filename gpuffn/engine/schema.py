"""Output that follows a JSON schema or a grammar, through llguidance."""

import functools
import json
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.text.tokenizer import Tokenizer

_COMPILERS: "weakref.WeakKeyDictionary[Tokenizer, Callable[[str, bytes], Any]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def json_schema(schema: Any) -> Mapping[str, Any]:
    """Return the JSON schema that a dict or a pydantic class stands for."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise ArgumentTypeError(
            f"schema must be a JSON schema as a dict, or a pydantic class, got {type(schema).__name__}"
        )
    return schema


def _require_sound(matcher: Any) -> None:
    if matcher.is_error():
        raise ArgumentError(f"Each schema must be one that llguidance can follow: {matcher.get_error()[:500]}")


def _compiler(tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> Callable[[str, bytes], Any]:
    try:
        import llguidance
    except ImportError as error:
        raise UnsupportedError(
            "A schema, a strict tool and a forced call need llguidance: install gpuffn with its serve extra, gpuffn[serve]"
        ) from error
    ends = sorted(token for token in end_tokens if 0 <= token < size)
    description = json.loads(tokenizer.core.to_str())
    for token in description["added_tokens"]:
        if token["content"] in tokenizer.reply_markers:
            token["special"] = True  # No free text can then have a marker in it.
    try:
        vocabulary = llguidance.LLTokenizer(json.dumps(description), max(size, tokenizer.core.get_vocab_size()), ends)
    except ValueError as error:
        raise UnsupportedError(f"schema cannot be used with this model's tokenizer: {error}") from error

    @functools.lru_cache(maxsize=32)
    def matcher_at_the_start(grammar: str, salt: bytes) -> Any:
        """`salt` is only part of the key: a quick answer must not show that someone else has used the same tools."""
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        _require_sound(matcher)
        return matcher

    return matcher_at_the_start


class Constraint:
    """Holds one sequence to a grammar. It has no matcher until it is asked for a mask, since thousands may be waiting."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, size: int, end_tokens: Collection[int], salt: bytes) -> None:
        with _lock:
            if tokenizer not in _COMPILERS:
                _COMPILERS[tokenizer] = _compiler(tokenizer, size, end_tokens)
        self._matcher_at_the_start = functools.partial(_COMPILERS[tokenizer], sys.intern(grammar), salt)
        self._matcher_at_the_start()  # A bad grammar is refused now, and not at the first draw.
        self._matcher: Any = None
        self._consumed = 0

    def mask(self, tokens: list[int]) -> bytes:
        """Return a bit for each token with which the text of `tokens` could still match."""
        # The matcher is put aside while it changes, so that Ctrl-C cannot make it consume a token twice.
        matcher = self._matcher
        self._matcher = None
        if matcher is None:
            matcher = self._matcher_at_the_start().deep_copy()
            self._consumed = 0
        matcher.consume_tokens(tokens[self._consumed :])
        self._consumed = len(tokens)
        self._matcher = matcher
        mask = bytes(matcher.compute_bitmask())
        _require_sound(matcher)
        return mask

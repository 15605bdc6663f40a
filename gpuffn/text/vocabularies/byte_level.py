"""BPE over bytes, as GPT-2 has it. Its families differ in how they split a text before the merges."""

from dataclasses import dataclass
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.text.vocabularies.kind import Keys, Kind, SourceVocabulary, StoredVocabulary

PROBE = (
    "Hello, World! It's 12345 o'CLOCK; they'VE paid $3.50/day...\n\n  def camelCase(x_1):\r\n\treturn x**2  # /\n/ ok\n"
    "Cafe\u0301 naïve Ünï 日本語 한국어 नमस्ते 🦩 (+=)   end"
)
"""The families split this text in different ways."""

# GGUF takes this setting from a vocabulary's family, and not every vocabulary follows its family.
_IGNORE_MERGES_KEY = "gpuffn.ignore_merges"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
# These are the letters that have a case, less those that DeepSeek's list of them leaves out.
_OLD_CASED = (
    "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U00016e7f\U0001d400-\U0001dfff]]"
)


def _words(digits: str = "", marks: str = "") -> str:
    """`digits` says how often a digit may repeat in one piece, and `marks` what else counts as a letter."""
    return rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str = "", ending: str = "") -> str:
    """In this pattern, a capital after a small letter starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Family:
    names: list[str]
    """A GGUF has one of these in tokenizer.ggml.pre. We write the first."""
    patterns: list[str]
    """These split a text, one after another."""
    ignore_merges: bool = False
    """A piece that is a token is taken whole."""
    adds_bos: bool = False
    composes: bool = False
    """A text is first brought to Unicode's NFC."""

    def tokenizer(self, ids: dict[str, int], merges: list[tuple[str, str]]) -> Any:
        import tokenizers as lib

        core = lib.Tokenizer(lib.models.BPE(ids, merges, ignore_merges=self.ignore_merges))
        splits = [lib.pre_tokenizers.Split(lib.Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = lib.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = lib.pre_tokenizers.Sequence([*splits, to_bytes])
        core.decoder = lib.decoders.ByteLevel()
        if self.composes:
            core.normalizer = lib.normalizers.NFC()
        return core


_FAMILIES = [
    _Family(["llama-bpe", "llama3", "llama-v3"], [_words(digits="{1,3}")], ignore_merges=True, adds_bos=True),
    _Family(["dbrx", "smaug-bpe"], [_words(digits="{1,3}")]),
    _Family(["qwen2", "deepseek-r1-qwen"], [_words()], composes=True),
    _Family(["qwen35"], [_words(marks=r"\p{M}")], composes=True),
    _Family(["gpt-2"], [_GPT2]),
    _Family(["smollm", "starcoder", "refact"], [r"\p{N}", _GPT2]),
    _Family(["deepseek-coder"], [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}"]),
    _Family(
        ["deepseek-llm"], [r"[\r\n]", rf"\s?{_OLD_CASED}+", rf"\s?{_PUNCTUATION}+", r"\s+\z", _EAST_ASIAN, r"\p{N}+"]
    ),
    _Family(["tekken"], [_cased_words()], ignore_merges=True, adds_bos=True),
    _Family(["gpt-4o"], [_cased_words(digits="{1,3}", ending=f"{_CONTRACTION}?")]),
]


def _named_family(stored: StoredVocabulary) -> _Family:
    families = {name: family for family in _FAMILIES for name in family.names}
    name = stored.metadata.text("tokenizer.ggml.pre", "(missing)")
    if name not in families:
        raise UnsupportedError(
            f"{stored.metadata.origin}: tokenizer.ggml.pre = {name!r} is not one of {sorted(families)}"
        )
    return families[name]


def _pieces_of_probe(core: Any) -> list[str]:
    text = core.normalizer.normalize_str(PROBE) if core.normalizer else PROBE
    if not core.pre_tokenizer:
        return [text]
    return [piece for piece, _ in core.pre_tokenizer.pre_tokenize_str(text)]


def _matching_family(source: SourceVocabulary) -> _Family:
    pieces = _pieces_of_probe(source.core)
    matches = [family for family in _FAMILIES if _pieces_of_probe(family.tokenizer({}, [])) == pieces]
    if not matches:
        raise UnsupportedError(f"{source.origin}: its tokenizer splits text in a way that has no known name in GGUF")
    # Some families differ only in ignore_merges. gpt-oss has it, though its family in llama.cpp does not.
    exact = [family for family in matches if family.ignore_merges == source.core.model.ignore_merges]
    return (exact or matches)[0]


class ByteLevel(Kind):
    name = "gpt2"

    def read(self, stored: StoredVocabulary) -> Any:
        family = _named_family(stored)
        core = family.tokenizer(stored.ids(), stored.merges())
        core.model.ignore_merges = bool(stored.metadata.get(_IGNORE_MERGES_KEY, family.ignore_merges))
        return core

    def adds_bos(self, stored: StoredVocabulary) -> bool:
        return bool(stored.metadata.get("tokenizer.ggml.add_bos_token", _named_family(stored).adds_bos))

    def write(self, source: SourceVocabulary) -> Keys:
        return {
            "tokenizer.ggml.pre": _matching_family(source).names[0],
            "tokenizer.ggml.merges": source.merges(),
            _IGNORE_MERGES_KEY: source.core.model.ignore_merges,
        }

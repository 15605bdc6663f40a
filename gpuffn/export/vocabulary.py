"""A `tokenizers` tokenizer under llama.cpp's keys."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from gpuffn.errors import UnsupportedError
from gpuffn.export.settings import Keys
from gpuffn.export.token_types import token_types
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf.tokenizer import FAMILIES, IGNORE_MERGES_KEY, TEMPLATE_KEYS, byte_level
from gpuffn.text.tokenizer import Tokenizer

PROBE = (
    "Hello, World! It's 12345 o'CLOCK; they'VE paid $3.50/day...\n\n  def camelCase(x_1):\r\n\treturn x**2  # /\n/ ok\n"
    "Cafe\u0301 naïve Ünï 日本語 한국어 नमस्ते 🦩 (+=)   end"
)
"""Text on which the families of vocabularies differ."""
# These are GGUF's names for the special tokens, with its spelling, and then transformers'.
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}


def _steps(step: Any) -> Iterator[dict[str, Any]]:
    """A normalizer or a pre-tokenizer, and those within it."""
    if step:
        yield step
        for inner in step.get("normalizers", step.get("pretokenizers", ())):
            yield from _steps(inner)


def _family(origin: str, core: Any) -> str:
    """The name under which llama.cpp knows its way of splitting text."""

    def pieces(each: Any) -> list[str]:
        text = each.normalizer.normalize_str(PROBE) if each.normalizer else PROBE
        return [piece for piece, _ in each.pre_tokenizer.pre_tokenize_str(text)]

    known = {family: byte_level(family, {}, []) for family in FAMILIES}
    matches = [family for family, each in known.items() if core.pre_tokenizer and pieces(each) == pieces(core)]
    if not matches:
        raise UnsupportedError(f"{origin}: its tokenizer splits text in a way that has no known name in GGUF")
    # Some families differ only in ignore_merges. gpt-oss has it, though its family in llama.cpp does not.
    return next(
        (family for family in matches if known[family].model.ignore_merges == core.model.ignore_merges), matches[0]
    )


def _kind(tokenizer: Tokenizer, origin: str, description: dict[str, Any], tokens: list[str], architecture: str) -> Keys:
    model = description["model"]
    steps = {step["type"]: step for key in ("normalizer", "pre_tokenizer") for step in _steps(description[key])}
    if model["type"] == "WordPiece":
        marked = [
            token[2:] if token.startswith("##") else token if re.fullmatch(r"\[.*\]", token) else f"▁{token}"
            for token in tokens
        ]
        return {
            "model": "bert",
            "tokens": marked,
            "normalizer.lowercase": bool(steps.get("BertNormalizer", {}).get("lowercase")),
        }
    if model["type"] == "Unigram":
        scores = [float(score) for _, score in model["vocab"]]
        table = base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or "")
        keys: Keys = {
            "model": "t5",
            "scores": scores + [-1e4] * (len(tokens) - len(scores)),
            "unknown_token_id": model["unk_id"],
        }
        return keys | {
            "add_space_prefix": True,
            "remove_extra_whitespaces": True,
            "precompiled_charsmap": table or None,
        }
    if model["type"] != "BPE":
        raise UnsupportedError(f"{origin}: a {model['type']} tokenizer cannot be written to GGUF")
    if not model["byte_fallback"] or architecture == "gemma4":
        family = (
            {"model": "gemma4"} if model["byte_fallback"] else {"model": "gpt2", "pre": _family(origin, tokenizer.core)}
        )
        # llama.cpp needs the key, and the gguf package writes no empty list. An empty merge joins nothing.
        return family | {"merges": [" ".join(pair) for pair in model["merges"]] or [""]}
    # SentencePiece joins the pair that makes the piece with the best score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    adds_space = tokenizer.core.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {"model": "llama", "scores": scores, "add_space_prefix": adds_space}


def _tokens(tokenizer: Tokenizer, origin: str, architecture: str, size: int) -> Keys:
    """The kind of vocabulary, the special tokens' ids, and each token's spelling and type."""
    core = tokenizer.core
    spellings = [core.id_to_token(index) for index in range(size)]
    tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(spellings)]
    keys: Keys = {"tokens": tokens}
    for key, name in _NAMED_TOKENS.items():
        index = core.token_to_id(tokenizer.named_tokens.get(f"{name}_token", ""))
        if index is not None and index < size:
            keys[f"{key}_token_id"] = index
    keys |= _kind(tokenizer, origin, json.loads(core.to_str()), tokens, architecture)
    unknown_id = keys.get("unknown_token_id")
    if unknown_id in (tokenizer.eos_id, tokenizer.bos_id):
        unknown_id = None
    types = token_types(core, keys["model"], size, unknown_id)
    keys["token_type"] = list(map(int, types))
    if keys["model"] == "llama":  # llama.cpp looks for these in the text before it has turned spaces into ▁.
        keys["tokens"] = [
            token.replace("▁", " ") if kind == TokenType.USER_DEFINED else token
            for token, kind in zip(tokens, types, strict=True)
        ]
    return keys


def vocabulary_keys(checkpoint: Checkpoint, architecture: str, size: int) -> Keys:
    tokenizer = checkpoint.tokenizer
    keys = _tokens(tokenizer, checkpoint.name, architecture, size)
    keys["add_bos_token"] = bool(tokenizer.opening)
    keys["add_eos_token"] = bool(tokenizer.closing.last)
    if checkpoint.pooling:  # Between the texts of a pair llama.cpp puts the closing token, and then perhaps this one.
        keys["add_sep_token"] = len(tokenizer.closing.between) > len(tokenizer.closing.last)
    if checkpoint.pooling and tokenizer.closing.last:  # llama.cpp closes a text with its EOS, or with its separator
        keys |= dict.fromkeys(["eos_token_id", "seperator_token_id"], tokenizer.closing.last[0])
    ends = [end for end in dict.fromkeys(checkpoint.generation.listed("eos_token_id", int)) if 0 <= end < size]
    if ends and not checkpoint.pooling:
        others = [end for end in ends if end != keys.setdefault("eos_token_id", ends[0])]
        keys |= dict(zip(["eot_token_id", "eom_token_id"], others, strict=False))
        keys["eos_token_ids"] = ends if len(others) > 2 else None
    keys["suppress_tokens"] = checkpoint.generation.listed("suppress_tokens", int) or None
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if keys["model"] == "gpt2":
        own[IGNORE_MERGES_KEY] = tokenizer.core.model.ignore_merges
    return own | {key: text or None for key, text in zip(TEMPLATE_KEYS, tokenizer.template.templates, strict=True)}

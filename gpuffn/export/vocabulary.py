"""A `tokenizers` tokenizer under llama.cpp's keys."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.export.settings import Keys
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.gguf_tokenizer import FAMILIES, TEMPLATE_KEYS, byte_level
from gpuffn.text.tokenizer import Tokenizer

PROBE = (
    "Hello, World! It's 12345 o'CLOCK; they'VE paid $3.50/day...\n\n  def camelCase(x_1):\r\n\treturn x**2  # /\n/ ok\n"
    "Cafe\u0301 naïve Ünï 日本語 한국어 नमस्ते 🦩 (+=)   end"
)
"""Text on which the families of vocabularies differ."""
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)


def _steps(step: Any) -> Iterator[dict[str, Any]]:
    """A normalizer or a pre-tokenizer, and those within it."""
    if step:
        yield step
        for inner in step.get("normalizers", step.get("pretokenizers", ())):
            yield from _steps(inner)


def _family(origin: str, core: Any) -> str:
    """The name under which llama.cpp knows its way of splitting text."""

    def behaviour(each: Any) -> object:
        text = each.normalizer.normalize_str(PROBE) if each.normalizer else PROBE
        return each.model.ignore_merges, [piece for piece, _ in each.pre_tokenizer.pre_tokenize_str(text)]

    for family in FAMILIES if core.pre_tokenizer else ():
        if behaviour(byte_level(family, {}, [])) == behaviour(core):
            return family
    raise UnsupportedError(f"{origin}: its tokenizer splits text in a way that has no known name in GGUF")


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
        return family | {"merges": [" ".join(pair) for pair in model["merges"]]}
    # SentencePiece joins the pair that makes the piece with the best score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    adds_space = tokenizer.core.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {"model": "llama", "scores": scores, "add_space_prefix": adds_space}


def vocabulary_keys(checkpoint: Checkpoint, architecture: str, size: int) -> Keys:
    tokenizer = checkpoint.tokenizer
    core, added = tokenizer.core, tokenizer.core.get_added_tokens_decoder()
    description = json.loads(core.to_str())
    spellings = [core.id_to_token(index) for index in range(size)]
    tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(spellings)]
    named = {
        f"{key}_token_id": index
        for key, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}.items()
        if (index := core.token_to_id(tokenizer.named_tokens.get(f"{name}_token", ""))) is not None and index < size
    }

    def token_type(index: int) -> int:
        if index == named.get("unknown_token_id") and index not in (tokenizer.eos_id, tokenizer.bos_id):
            return _UNKNOWN
        if index in added:
            return _CONTROL if added[index].special else _USER_DEFINED
        is_byte = description["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", tokens[index])
        return _UNUSED if spellings[index] is None else _BYTE if is_byte else _NORMAL

    keys: Keys = {"tokens": tokens, "token_type": list(map(token_type, range(size))), **named}
    keys |= {"add_bos_token": bool(tokenizer.opening), "add_eos_token": bool(tokenizer.closing.last)}
    if checkpoint.pooling and tokenizer.closing.last:  # llama.cpp closes a text with its EOS, or with its separator
        keys |= dict.fromkeys(["eos_token_id", "seperator_token_id"], tokenizer.closing.last[0])
    ends = [end for end in dict.fromkeys(checkpoint.generation.listed("eos_token_id", int)) if 0 <= end < size]
    if ends and not checkpoint.pooling:
        others = [end for end in ends if end != keys.setdefault("eos_token_id", ends[0])]
        keys |= dict(zip(["eot_token_id", "eom_token_id"], others, strict=False))
        keys["eos_token_ids"] = ends if len(others) > 2 else None
    keys["suppress_tokens"] = checkpoint.generation.listed("suppress_tokens", int) or None
    keys |= _kind(tokenizer, checkpoint.name, description, tokens, architecture)
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return own | {key: text or None for key, text in zip(TEMPLATE_KEYS, tokenizer.template.templates, strict=True)}

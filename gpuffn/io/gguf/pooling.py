"""The pooling of a GGUF. The format has only its mode, so `gpuffn quantize` writes the rest under keys of its own."""

from collections.abc import Collection
from typing import Any

from gpuffn.errors import UnsupportedError
from gpuffn.io.gguf_table import GGUFTable
from gpuffn.io.pooling import Pooling
from gpuffn.settings import Settings

POOLING_TYPES = {1: "mean", 2: "cls", 3: "lasttoken"}
RANK = 4
_PROMPT = "gpuffn.prompt."


def gpuffn_keys(pooling: Pooling) -> dict[str, Any]:
    values = {name: getattr(pooling, name) for name in ("normalize", "default_prompt", "include_prompt", "lowercase")}
    values["sigmoid"] = pooling.dense[-1] == "sigmoid" if pooling.task == "rerank" else None
    keys = {f"gpuffn.{name}": value for name, value in values.items() if value is not None}
    return keys | {_PROMPT + name: text for name, text in pooling.prompts.items()}


def read_pooling(metadata: Settings, tensors: Collection[str], table: GGUFTable) -> Pooling | None:
    """By default a vector is normalized, as llama.cpp does it, and a score goes through a sigmoid, as CrossEncoder's."""
    architecture = metadata.text("general.architecture")
    kind = metadata.integer(f"{architecture}.pooling_type", 0, -1, RANK)
    prompts = {key.removeprefix(_PROMPT): metadata.text(key) for key in metadata.values if key.startswith(_PROMPT)}
    metadata.require("gpuffn.default_prompt", *prompts)
    texts: dict[str, Any] = {
        "max_length": metadata.integer("gpuffn.max_length", metadata.get(f"{architecture}.context_length", 2**31)),
        "prompts": prompts,
        "default_prompt": metadata.get("gpuffn.default_prompt"),
        "include_prompt": bool(metadata.get("gpuffn.include_prompt", True)),
        "lowercase": bool(metadata.get("gpuffn.lowercase")),
    }
    if kind == RANK or "cls.output.weight" in tensors:
        if "cls" not in table.tensors:
            raise UnsupportedError(f"{metadata.origin}: reranking with a {architecture} model is not implemented")
        if "cls.weight" not in tensors:
            raise UnsupportedError(
                f"{metadata.origin} lacks the dense layer before its classifier, which llama.cpp's converter drops, "
                "so its scores would be wrong. Load the safetensors, or convert them with gpuffn quantize."
            )
        return Pooling(
            "rerank", ("cls",), ("tanh", "sigmoid" if metadata.get("gpuffn.sigmoid", True) else None), **texts
        )
    if kind not in POOLING_TYPES:
        return None
    dense = (None,) * sum(f"dense_{index}.weight" in tensors for index in (2, 3))
    return Pooling("embed", (POOLING_TYPES[kind],), dense, bool(metadata.get("gpuffn.normalize", True)), **texts)

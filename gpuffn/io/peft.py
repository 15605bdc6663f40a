"""A LoRA in PEFT's format: adapter_config.json and adapter_model.safetensors."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import regex

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.atomic import made_folder, replacing
from gpuffn.io.checkpoint import Checkpoint, StoredTensor, stored_tensor
from gpuffn.io.files import Folder
from gpuffn.io.lora import LoRA, Pair, read_factors
from gpuffn.io.safetensors_header import read_header
from gpuffn.io.settings import Settings
from gpuffn.text.fields import SECONDS, compiled

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FOLLOWED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "revision"}
# The tensors show what these led to, or they matter only in training.
_HARMLESS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "eva_config"}
_HARMLESS |= {"auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "runtime_config"}
_HARMLESS |= {"ensure_weight_tying", "merge_weights"}
_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others change the base too
}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+?)\.(?:lora_([AB])|base_layer)\.weight")
_TEXT_PREFIX = re.compile(r"^(?:model\.|language_model\.)*")
_OTHER_MODELS = re.compile(r"vision|visual|audio|multi_modal")


def _by_pattern(config: Settings, key: str, module: str, default: float) -> float:
    patterns = config.section(key)
    for pattern in patterns.values:
        try:
            if compiled(rf"(.*\.)?({pattern})$").match(module, timeout=SECONDS):
                return patterns.real(pattern, zero=True)
        except (ValueError, TimeoutError, regex.error) as error:
            raise FileError(f"{patterns.origin} has the pattern {pattern!r:.60}: {error}") from error
    return default


def _stored_factors(folder: Folder) -> dict[str, dict[str, StoredTensor]]:
    if folder.has("adapter_model.bin") and not folder.has(WEIGHTS):
        raise UnsupportedError(f"{folder} has only a pickled LoRA, which can run code: convert it to safetensors")
    folder.require(WEIGHTS)
    folder.fetch([WEIGHTS])
    with folder.open(WEIGHTS) as stream:
        entries = read_header(stream, folder.describe(WEIGHTS))
    stored: dict[str, dict[str, StoredTensor]] = {}
    for name, entry in entries.items():
        if _OTHER_MODELS.search(name):
            continue
        if not (match := _TENSOR.fullmatch(name)):
            raise UnsupportedError(f"{folder} changes {name}, which is not implemented for a LoRA")
        if match[2]:  # PEFT also saves a copy of a head that has a LoRA, though that stays frozen
            stored.setdefault(match[1], {})[match[2].lower()] = stored_tensor(folder, WEIGHTS, name, entry)
    return stored


def read_peft(folder: Folder) -> LoRA:
    config, pairs = folder.settings(CONFIG), {}
    for key in sorted(config.values.keys() - _FOLLOWED - _HARMLESS):
        config.require(key, *_VALUES.get(key, (False, [], {})))
    for module, stored in _stored_factors(folder).items():
        a, b = read_factors(str(folder), module, stored)
        if (rank := _by_pattern(config, "rank_pattern", module, config.integer("r", 8))) != len(a):
            raise FileError(f"{folder}: {module} has the rank {len(a)}, and {CONFIG} says {rank:g}")
        alpha = _by_pattern(config, "alpha_pattern", module, config.real("lora_alpha", 8, zero=True))
        pairs[_TEXT_PREFIX.sub("", module)] = Pair(a, b, alpha / (rank**0.5 if config.get("use_rslora") else rank))
    folder.require_unchanged()
    return LoRA(str(folder), pairs)


def _write_safetensors(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in arrays.items():
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [end, end := end + 4 * values.size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    file.writelines(values.astype("<f4").tobytes() for values in arrays.values())


def _config(pairs: Mapping[str, Pair], base: Checkpoint) -> dict[str, Any]:
    ranks = {module: len(pair.a) for module, pair in pairs.items()}
    alphas = {module: round(pair.scale * len(pair.a), 9) for module, pair in pairs.items()}
    alphas = {module: int(alpha) if alpha == int(alpha) else alpha for module, alpha in alphas.items()}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    kinds = sorted({module.rpartition(".")[2] for module in pairs})
    is_everywhere = sum(
        name.split(".")[-2:-1] in [[kind] for kind in kinds] for name in base.tensors if name.endswith(".weight")
    ) == len(pairs)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.source,
        "target_modules": kinds if is_everywhere else sorted(pairs),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "alpha_pattern": {module: each for module, each in alphas.items() if each != alpha},
    }


def write_peft(folder: Path, lora: LoRA, base: Checkpoint) -> None:
    prefix = "model.language_model." if "language_model" in base.tensors["embed_tokens.weight"].name else "model."
    pairs = {name if name == "lm_head" else prefix + name: pair for name, pair in lora.pairs.items()}
    arrays = {
        f"base_model.model.{module}.lora_{key}.weight": each
        for module, pair in pairs.items()
        for key, each in zip("AB", pair[:2], strict=True)
    }
    with (
        replacing(made_folder(folder) / CONFIG) as config,
        replacing(folder / WEIGHTS) as weights,
        weights.open("wb") as file,
    ):
        config.write_text(json.dumps(_config(pairs, base), indent=2), encoding="utf-8")
        _write_safetensors(file, arrays)

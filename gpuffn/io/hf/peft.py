"""A LoRA in PEFT's format: adapter_config.json and adapter_model.safetensors."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import regex

from gpuffn.errors import ArgumentError, FileError, UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.atomic import made_folder, replacing
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.files import Folder
from gpuffn.io.hf.header import read_header
from gpuffn.io.lora import LoRA, Pair, read_factors
from gpuffn.io.tensors import StoredTensor, stored_tensor
from gpuffn.settings import Settings
from gpuffn.text.fields import SECONDS, compiled

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
TEMPLATE = "chat_template.jinja"
_PICKLED_WEIGHTS = "adapter_model.bin"
_FOLLOWED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "revision"}
# The tensors show what these led to, or they matter only in training.
_HARMLESS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "eva_config"}
_HARMLESS |= {"auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "runtime_config"}
_HARMLESS |= {"ensure_weight_tying", "merge_weights"}
_HARMLESS |= {"fan_in_fan_out"}  # PEFT itself turns it off for a linear layer.
_TRAINERS_NOTE = "unsloth_"  # Unsloth's own keys only record how the LoRA was trained.
_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),  # These add no head of their own.
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # The others change the base too.
}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+?)\.(?:lora_([AB])|base_layer)\.weight")
_COPY = re.compile(r"(?:.*\.)?((?:embed_tokens|lm_head)\.weight)")
_TEXT_PREFIX = re.compile(r"^(?:model\.|language_model\.|text_model\.)*")
_OTHER_MODELS = re.compile(r"vision|visual|audio|multi_modal|connector")


def _by_pattern(config: Settings, key: str, module: str, default: float) -> float:
    """Give the value of the first pattern under `key` that matches the end of the module's name."""
    patterns = config.section(key)
    for pattern in patterns.values:
        try:
            if compiled(rf"(.*\.)?({pattern})$").match(module, timeout=SECONDS):
                return patterns.real(pattern, zero=True)
        except (ValueError, TimeoutError, regex.error) as error:
            raise FileError(f"{patterns.origin} has the pattern {pattern!r:.60}: {error}") from error
    return default


def _stored_tensors(folder: Folder) -> list[StoredTensor]:
    if folder.has(_PICKLED_WEIGHTS) and not folder.has(WEIGHTS):
        raise UnsupportedError(f"{folder} has only a pickled LoRA, which can run code: convert it to safetensors")
    folder.require(WEIGHTS)
    folder.fetch([WEIGHTS])
    with folder.open(WEIGHTS) as stream:
        entries = read_header(stream, folder.describe(WEIGHTS))
    return [stored_tensor(folder, WEIGHTS, name, entry) for name, entry in entries.items()]


def _changes_vision(tensor: StoredTensor) -> bool:
    """A LoRA that was put on every layer and trained on text alone still has zeros for each b of the tower."""
    if not _OTHER_MODELS.search(tensor.name) or re.search(r"audio|\.lora_A\.", tensor.name):
        return False
    return tensor.dtype not in FORMATS or not tensor.shape or bool(tensor.floats().any())


def _factors(folder: Folder, tensors: Iterable[StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """Give each module's factors, under "a" and "b"."""
    factors: dict[str, dict[str, StoredTensor]] = {}
    for tensor in tensors:
        if _COPY.fullmatch(tensor.name):
            continue
        match = _TENSOR.fullmatch(tensor.name)
        if not match:
            raise UnsupportedError(f"{folder} changes {tensor.name}, which is not implemented for a LoRA")
        module, factor = match.groups()
        if factor:  # PEFT also saves a copy of a head that has a LoRA, though that stays frozen.
            factors.setdefault(module, {})[factor.lower()] = tensor
    return factors


def read_peft(folder: Folder) -> LoRA:
    config = folder.settings(CONFIG)
    for key in sorted(config.values.keys() - _FOLLOWED - _HARMLESS):
        if not key.startswith(_TRAINERS_NOTE):
            config.require(key, *_VALUES.get(key, (False, [], {})))
    stored_tensors = _stored_tensors(folder)
    tensors = [tensor for tensor in stored_tensors if not _OTHER_MODELS.search(tensor.name)]
    changes_vision = any(map(_changes_vision, stored_tensors))
    pairs = {}
    for module, stored in _factors(folder, tensors).items():
        a, b = read_factors(str(folder), module, stored)
        rank = _by_pattern(config, "rank_pattern", module, config.integer("r", 8))
        if rank != len(a):
            raise FileError(f"{folder}: {module} has the rank {len(a)}, and {CONFIG} says {rank:g}")
        alpha = _by_pattern(config, "alpha_pattern", module, config.real("lora_alpha", 8, zero=True))
        scale = alpha / rank**0.5 if config.get("use_rslora") else alpha / rank
        pairs[_TEXT_PREFIX.sub("", module)] = Pair(a, b, scale)
    folder.require_unchanged()
    copies = tuple((match[1], tensor) for tensor in tensors if (match := _COPY.fullmatch(tensor.name)))
    return LoRA(str(folder), pairs, copies=copies, changes_vision=changes_vision, folder=folder)


def _target_modules(modules: Collection[str], base: Checkpoint) -> list[str]:
    """PEFT matches these with the ends of names, so a kind of projection stands for every one of that kind."""
    if base.is_multimodal:  # A vision tower has projections of the same kinds.
        return sorted(modules)
    kinds = {module.rpartition(".")[2] for module in modules}
    in_base = [name for name in base.tensors if name.endswith(tuple(f".{kind}.weight" for kind in kinds))]
    in_layers = [module for module in modules if module != base.family.head]
    return sorted(kinds if len(in_base) == len(in_layers) else modules)


def _alpha(pair: Pair) -> float:
    alpha = round(pair.scale * len(pair.a), 9)
    return int(alpha) if alpha == int(alpha) else alpha


def _most_common(values: Iterable[float]) -> float:
    return Counter(values).most_common(1)[0][0]


def _config(pairs: Mapping[str, Pair], base: Checkpoint) -> dict[str, Any]:
    ranks = {module: len(pair.a) for module, pair in pairs.items()}
    alphas = {module: _alpha(pair) for module, pair in pairs.items()}
    rank = _most_common(ranks.values())
    alpha = _most_common(alphas.values())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.source,
        "target_modules": _target_modules(pairs, base),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "alpha_pattern": {module: each for module, each in alphas.items() if each != alpha},
    }


def _template(base: Checkpoint) -> str:
    return base.tokenizer.chat_template if base.has_tokenizer else ""


def _has_other_template(folder: Path, base: Checkpoint) -> bool:
    path = folder / TEMPLATE
    return path.exists() and path.read_text(encoding="utf-8-sig", errors="replace").strip() != _template(base).strip()


def require_no_stray_template(folder: Path, base: Checkpoint) -> None:
    """A template beside a LoRA is loaded with it. One that is there with no LoRA is the user's own, and is never replaced."""
    if _has_other_template(folder, base) and not (folder / CONFIG).exists():
        raise ArgumentError(
            f"{folder} has a {TEMPLATE} that this model does not use, and that a LoRA there would be loaded with. "
            "Name another folder, or load the model with that chat_template."
        )


def _named_pairs(lora: LoRA, base: Checkpoint) -> dict[str, Pair]:
    """Give the LoRA's pairs under the names that transformers has for their modules."""
    head = base.family.head
    return {head if name == "lm_head" else base.module_prefix + name: pair for name, pair in lora.pairs.items()}


def _weights_file(pairs: Mapping[str, Pair]) -> bytes:
    import safetensors.numpy  # Only writing needs it, and loading a model should not wait for it.

    arrays = {}
    for module, pair in pairs.items():  # The library writes an array's memory, whatever its strides are.
        arrays[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(pair.a, np.float32)
        arrays[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(pair.b, np.float32)
    return safetensors.numpy.save(arrays, metadata={"format": "pt"})


def _files(lora: LoRA, base: Checkpoint) -> dict[str, bytes]:
    """Give the contents of each file of the LoRA's folder."""
    pairs = _named_pairs(lora, base)
    files = {CONFIG: json.dumps(_config(pairs, base), indent=2).encode(), WEIGHTS: _weights_file(pairs)}
    if base.has_other_template:
        files[TEMPLATE] = _template(base).encode()
    return files


def _has_weights(data: bytes, pairs: Mapping[str, Pair]) -> bool:
    """Say whether a safetensors file holds just these pairs, in any order."""
    import safetensors

    def tensors_of(file: bytes) -> dict[str, Any]:
        return dict(safetensors.deserialize(file))  # type: ignore[no-untyped-call]

    try:
        return tensors_of(data) == tensors_of(_weights_file(pairs))
    except safetensors.SafetensorError:
        return False


def _spelled_out(config: dict[str, Any], modules: Collection[str]) -> dict[str, Any]:
    """Give each module its own rank and alpha. Which of them are the config's defaults can depend on their order."""
    spelled = dict(config)
    spelled["rank_pattern"] = dict.fromkeys(modules, spelled.pop("r")) | config["rank_pattern"]
    spelled["alpha_pattern"] = dict.fromkeys(modules, spelled.pop("lora_alpha")) | config["alpha_pattern"]
    return spelled


def _has_config(data: bytes, pairs: Mapping[str, Pair], base: Checkpoint) -> bool:
    ours = _spelled_out(_config(pairs, base), pairs)
    try:
        return _spelled_out(json.loads(data), pairs) == ours
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def require_no_other_lora(path: Path, lora: LoRA, base: Checkpoint) -> None:
    """A folder that holds this very LoRA loses nothing when it is written again."""
    folder = Folder(path)
    pairs = _named_pairs(lora, base)
    require_no_stray_template(path, base)

    def is_ours(name: str) -> bool:
        if name == _PICKLED_WEIGHTS:
            return False
        with folder.open(name) as file:
            data = file.read()
        return _has_config(data, pairs, base) if name == CONFIG else _has_weights(data, pairs)

    for name in (CONFIG, WEIGHTS, _PICKLED_WEIGHTS):
        if folder.has(name) and not is_ours(name):
            raise ArgumentError(f"{path} has another LoRA's {name}. Name another folder, or pass overwrite=True.")
    if _has_other_template(path, base):
        raise ArgumentError(f"{path} has another LoRA's {TEMPLATE}. Name another folder, or pass overwrite=True.")


def write_peft(folder: Path, lora: LoRA, base: Checkpoint) -> None:
    files = _files(lora, base)
    made_folder(folder)
    require_no_stray_template(folder, base)
    if _has_other_template(folder, base):  # It is that of the LoRA which is being replaced.
        files[TEMPLATE] = _template(base).encode()
    elif (folder / TEMPLATE).exists():
        files.pop(TEMPLATE, None)
    with contextlib.ExitStack() as renames:  # No file is renamed until all have been written.
        for name, data in files.items():
            renames.enter_context(replacing(folder / name)).write_bytes(data)
    if files.get(TEMPLATE) == b"":
        (folder / TEMPLATE).unlink()

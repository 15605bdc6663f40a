"""The pooling of a Hugging Face folder: its sentence-transformers modules, or its classifier."""

from dataclasses import replace

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.files import Folder
from gpuffn.io.pooling import MODES, Pooling
from gpuffn.settings import Settings

_TRANSFORMER_CONFIG = "sentence_bert_config.json"
_OLD_MODE_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "Sigmoid": "sigmoid"}


def _activation(origin: str, path: str) -> str | None:
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedError(f"{origin}: the activation {path!r:.80} is not implemented")
    return _ACTIVATIONS[name]


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not folder.has("modules.json"):
        return []
    listed = Settings(origin := folder.describe("modules.json"), {"modules": folder.json("modules.json")})
    modules = [Settings(origin, each) for each in listed.items("modules", dict)]
    for module in modules:
        if not module.text("type").startswith("sentence_transformers."):
            module.require("type")
    return [(module.text("type").rpartition(".")[2], module.text("path")) for module in modules]


def dense_files(folder: Folder) -> list[str]:
    return [f"{path}/model.safetensors" for kind, path in _modules(folder) if kind == "Dense"]


def _modes(settings: Settings) -> tuple[str, ...]:
    old = [mode for mode, key in zip(MODES, _OLD_MODE_KEYS, strict=True) if settings.get(f"pooling_mode_{key}")]
    modes = settings.listed("pooling_mode", str) or old or ["mean"]
    for mode in modes:
        settings.updated({"pooling_mode": mode}).require("pooling_mode", *MODES)
    return tuple(modes)


def _dense(settings: Settings) -> str | None:
    settings.require("use_residual", False)
    for key in ("module_input_name", "module_output_name"):
        settings.require(key, "sentence_embedding")
    return _activation(settings.origin, settings.text("activation_function", "torch.nn.Tanh"))


def _embedding(folder: Folder, modules: list[tuple[str, str]]) -> Pooling:
    kinds = [kind for kind, _ in modules]
    normalize = kinds[-1] == "Normalize"
    if kinds != ["Transformer", "Pooling", *["Dense"] * (len(kinds) - 2 - normalize), *["Normalize"] * normalize]:
        raise UnsupportedError(f"{folder.describe('modules.json')}: the modules {kinds!r:.200} are not implemented")
    pooling, *dense = (folder.settings(f"{path}/config.json") for _, path in modules[1 : len(kinds) - normalize])
    include_prompt = bool(pooling.get("include_prompt", True))
    return Pooling("embed", _modes(pooling), tuple(map(_dense, dense)), normalize, include_prompt=include_prompt)


def _scoring(config: Settings, general: Settings) -> Pooling:
    older = config.section("sentence_transformers").get(
        "activation_fn", config.get("sbert_ce_default_activation_function")
    )
    return Pooling(
        "rerank",
        ("cls",),
        ("tanh", _activation(general.origin, general.text("activation_fn", older or "torch.nn.Sigmoid"))),
    )


def read_pooling(folder: Folder, config: Settings, is_encoder: bool) -> Pooling | None:
    """Only an encoder's classifier makes a reranker."""
    modules = _modules(folder)
    classifies = any(name.endswith("ForSequenceClassification") for name in config.listed("architectures", str))
    if len(modules) < 2 and not (classifies and is_encoder):
        return None
    general = folder.settings("config_sentence_transformers.json", optional=True)
    general.require("truncate_dim")
    pooling = _embedding(folder, modules) if len(modules) > 1 else _scoring(config, general)

    own = folder.settings(_TRANSFORMER_CONFIG, optional=True)
    own.require("transformer_task", "feature-extraction" if pooling.task == "embed" else "sequence-classification")
    own.section("modality_config").require_known(["text"])
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        own.require(key, {})
    tokenizer = folder.settings("tokenizer_config.json", optional=True)
    tokenizer.require("truncation_side", "right")
    stated = tokenizer.integer("model_max_length", 2**31, maximum=10**31)  # 10³⁰ stands for none
    prompts = {name: general.section("prompts").text(name, "") for name in general.section("prompts").values}
    if (default := general.get("default_prompt_name")) not in (None, *prompts):
        raise FileError(f"{general.origin}: default_prompt_name must be one of its prompts, got {default!r:.60}")
    return replace(
        pooling,
        max_length=own.integer("max_seq_length", min(stated, 2**31)),
        prompts={name: text for name, text in prompts.items() if text or name not in ("query", "document")},
        default_prompt=default if prompts.get(default) else None,
        lowercase=bool(own.get("do_lower_case")),
    )

"""A Hugging Face checkpoint: config.json, safetensors and tokenizer.json."""

import functools
import re
from pathlib import Path

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.checkpoint import LAYOUT_SETTINGS, Checkpoint, StoredTensor, TensorEntry, stored_tensor
from gpuffn.io.experts import with_stacked_experts
from gpuffn.io.files import Folder
from gpuffn.io.hf.generation_keys import FOLLOWED, REFUSED, REFUSED_IN_SAMPLING
from gpuffn.io.hf.header import read_header
from gpuffn.io.hf.pooling import ENCODERS, dense_files, read_pooling
from gpuffn.io.hf.tokenizer import build_tokenizer
from gpuffn.io.pooling import Pooling
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
"""In the order in which transformers looks for them."""
_SHARD = re.compile(r"(.*?)(\.safetensors)?-[0-9]{5}-of-[0-9]{5}\.safetensors")
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "")
_HEADS = ("lm_head.", "language_model.lm_head.")
_QUANTIZED_NAME = re.compile(r"(.+?)[-_]((unsloth-)?bnb-[48]bit|gptq(-int[48])?|awq|fp8(-dynamic)?)", re.IGNORECASE)
_CLASSIFIER = {
    "pooler.dense": "dense.0",
    "classifier.dense": "dense.0",
    "classifier.out_proj": "dense.1",
    "classifier": "dense.1",
}


def unquantized_name(name: str) -> str | None:
    """Publishers name a quantized copy of a model by adding the method to the original's name."""
    match = _QUANTIZED_NAME.fullmatch(name)
    return match[1] if match else None


def _encoder_name(stored: str, classifies: bool) -> str | None:
    """None for the heads of other tasks, and for tables that only count."""
    stem, _, kind = re.sub(r"^(bert|roberta)\.", "", stored).rpartition(".")
    if classifies and stem in _CLASSIFIER:
        return f"{_CLASSIFIER[stem]}.{kind}"
    is_wanted = stem.startswith(("embeddings.", "encoder."))
    return f"{stem}.{ {'gamma': 'weight', 'beta': 'bias'}.get(kind, kind) }" if is_wanted else None


def _as_transformers_reads(config: Settings) -> Settings:
    """It ignores keys such as nanotron's rope_interleaved, and makes Gemma 4's last layer a global one."""
    values = {key: value for key, value in config.values.items() if key not in LAYOUT_SETTINGS}
    types, is_gemma4 = values.get("layer_types"), values.get("model_type") in ("gemma4_text", "gemma4_unified_text")
    if is_gemma4 and isinstance(types, list) and types[-1:] == ["sliding_attention"]:
        values["layer_types"] = [*types[:-1], "full_attention"]
    return Settings(config.origin, values)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, named: str = "") -> None:
        """`named` is the file that the user named, if any: weights, an index of them, or a config."""
        self._folder, self._headers = folder, dict[str, dict[str, TensorEntry]]()
        self._named_weights = named if named.endswith((".safetensors", ".index.json")) else None
        is_config = named and not self._named_weights and "model_type" in folder.settings(named).values
        self._config_file = named if is_config else "config.json"
        self.name = folder.describe(named) if self._named_weights else str(folder)

    @functools.cached_property
    def _config(self) -> Settings:
        return self._folder.settings(self._config_file)

    @property
    def model_type(self) -> str:
        return self.settings.text("model_type")

    def _require_unquantized(self) -> None:
        method = self._config.section("quantization_config").get("quant_method")
        if self._config.get("model_type") == "gpt_oss" and method == "mxfp4":
            return
        try:
            self._config.require("quantization_config")
        except UnsupportedError as error:
            guess = f", probably {name}" if (name := unquantized_name(str(self._folder))) else ""
            raise UnsupportedError(
                f"{error}. Load the model that this was made from{guess}, with quantize to make it as small. "
                "If you have a LoRA for this one, give that as its lora."
            ) from error

    @property
    def is_multimodal(self) -> bool:
        return self._config.get("text_config") is not None

    @functools.cached_property
    def settings(self) -> Settings:
        config = self._config
        self._require_unquantized()
        if config.get("text_config") is None:
            return _as_transformers_reads(config)
        text = config.section("text_config").with_defaults(model_type=f"{config.get('model_type')}_text")
        text = text.updated({key: value for key in ["tie_word_embeddings"] if (value := config.get(key)) is not None})
        return _as_transformers_reads(text)

    @functools.cached_property
    def generation(self) -> Settings:
        if self._folder.has("generation_config.json"):
            generation = self._folder.settings("generation_config.json")
        else:  # older checkpoints have these in their config
            keys = {*FOLLOWED, *REFUSED, *REFUSED_IN_SAMPLING}
            generation = Settings(self._config.origin, {key: self._config.get(key) for key in keys})
        ends = [end for each in (generation, self._config, self.settings) for end in each.listed("eos_token_id", int)]
        return generation.updated({"eos_token_id": ends})

    @functools.cached_property
    def pooling(self) -> Pooling | None:
        return read_pooling(self._folder, self._config)

    def _weights_file(self) -> str:
        folder = self._folder
        if name := self._named_weights or self._config.text("transformers_weights", ""):
            return f"{shard[1]}.safetensors.index.json" if (shard := _SHARD.fullmatch(name)) else name
        if not any(map(folder.has, WEIGHT_FILES)) and any(
            name.endswith((".bin", ".pt", ".pth")) for name in folder.names()
        ):
            raise UnsupportedError(
                f"{folder} has only pickled weights, which can run code: convert them to safetensors"
            )
        return next(filter(folder.has, WEIGHT_FILES), WEIGHT_FILES[0])

    @functools.cached_property
    def _locations(self) -> dict[str, str]:
        """The file of each tensor."""
        if (file := self._weights_file()).endswith(".safetensors"):
            return dict.fromkeys(self._header(file), file)
        shards = self._folder.settings(file).section("weight_map")
        locations = {name: shards.text(name) for name in shards.values}
        if self._named_weights not in (None, file, *locations.values()):
            raise FileError(f"{self.name} is not among the shards that {file} lists")
        return locations

    def _header(self, file: str) -> dict[str, TensorEntry]:
        if file not in self._headers:
            with self._folder.open(file) as stream:
                self._headers[file] = read_header(stream, self._folder.describe(file))
        return self._headers[file]

    @functools.cached_property
    def _text_names(self) -> dict[str, str]:
        """The stored name of each of the text model's tensors. Vision and audio towers lie under other prefixes."""
        stored = self._locations
        if self.model_type in ENCODERS:
            classifies = bool(self.pooling and self.pooling.task == "rerank")
            return {short: name for name in stored if (short := _encoder_name(name, classifies))}
        prefix = next((each for each in _TEXT_PREFIXES if f"{each}embed_tokens.weight" in stored), "model.")
        names = {name.removeprefix(prefix): name for name in stored if name.startswith(prefix)}
        return names | {
            f"lm_head.{name.removeprefix(head)}": name for head in _HEADS for name in stored if name.startswith(head)
        }

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors = {}
        for short, name in self._text_names.items():
            file = self._locations[name]
            if name not in self._header(file):
                raise FileError(f"{self._folder.describe(file)} lacks {name}, which the index says that it has")
            tensors[short] = stored_tensor(self._folder, file, name, self._header(file)[name])
        for index, file in enumerate(dense_files(self._folder)):
            for name, entry in self._header(file).items():
                tensors[f"dense.{index}.{name.removeprefix('linear.')}"] = stored_tensor(
                    self._folder, file, name, entry
                )
        if self.model_type == "xlm-roberta" and (table := tensors.get(name := "embeddings.position_embeddings.weight")):
            first = min(self.settings.integer("pad_token_id", 1, 0) + 1, table.row_count)  # its first position
            tensors[name] = table.rows(first, table.row_count - first) if len(table.shape) == 2 else table
        return with_stacked_experts(self.name, tensors, as_gpt_oss=self.model_type == "gpt_oss")

    def has_read(self, path: Path) -> bool:
        return self._folder.has_read(path)

    def fetch(self) -> None:
        self._folder.fetch(
            sorted({self._locations[name] for name in self._text_names.values()}) + dense_files(self._folder)
        )

    def require_unchanged(self) -> None:
        self._folder.require_unchanged()

    def load_tokenizer(self) -> Tokenizer:
        return build_tokenizer(self._folder, self.chat_template)

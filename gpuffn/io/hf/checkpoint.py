"""A Hugging Face checkpoint: config.json, safetensors and tokenizer.json."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint, blaming
from gpuffn.io.family import Families
from gpuffn.io.files import Folder
from gpuffn.io.hf.generation_keys import FOLLOWED, REFUSED, REFUSED_IN_SAMPLING
from gpuffn.io.hf.header import read_header
from gpuffn.io.hf.pooling import dense_files, read_pooling
from gpuffn.io.hf.tokenizer import build_tokenizer
from gpuffn.io.pooling import Pooling
from gpuffn.io.tensors import TensorEntry, Tensors, stored_tensor
from gpuffn.io.vision import TowerFiles
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
"""In the order in which transformers looks for them."""
_SHARD = re.compile(r"(.*?)(\.safetensors)?-[0-9]{5}-of-[0-9]{5}\.safetensors")
_TEXT_MODEL = "model.text_model."
_MULTIMODAL_PREFIXES = ("model.language_model.", "language_model.model.", _TEXT_MODEL)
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


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, families: Families, folder: Folder, named: str = "") -> None:
        """`named` is the file that the user named, if any: weights, an index of them, or a config."""
        self.families = families
        self._folder = folder
        self._headers: dict[str, dict[str, TensorEntry]] = {}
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
        family = self.families.get(self._config.text("model_type", ""))
        if family and method in list(family.quant_methods):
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
            return config
        text = config.section("text_config").with_defaults(model_type=f"{config.get('model_type')}_text")
        is_tied = config.get("tie_word_embeddings")
        return text if is_tied is None else text.updated({"tie_word_embeddings": is_tied})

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
        return read_pooling(self._folder, self._config, is_encoder=not self.family.generates)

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
        prefixes = (*_MULTIMODAL_PREFIXES, self.family.prefix)
        prefix = next((each for each in prefixes if any(name.startswith(each) for name in stored)), "")
        is_reranker = self.pooling is not None and self.pooling.task == "rerank"
        heads = (f"{self.family.head}.", f"language_model.{self.family.head}.")
        names = {}
        for name in stored:
            stem, _, kind = name.removeprefix(prefix).rpartition(".")
            head = next(filter(name.startswith, heads), None)
            if is_reranker and stem in _CLASSIFIER:
                names[f"{_CLASSIFIER[stem]}.{kind}"] = name
            elif head and self.family.generates:
                names[f"lm_head.{name.removeprefix(head)}"] = name
            elif name.startswith(prefix):
                names[name.removeprefix(prefix)] = name
        return names

    @property
    def module_prefix(self) -> str:
        is_text_model = any(name.startswith(_TEXT_MODEL) for name in self._locations)
        return _TEXT_MODEL if is_text_model else super().module_prefix

    @functools.cached_property
    def own_tensors(self) -> Tensors:
        return self._stored(self._text_names.values())

    def _stored(self, names: Iterable[str]) -> Tensors:
        tensors = {}
        for name in names:
            file = self._locations[name]
            if name not in self._header(file):
                raise FileError(f"{self._folder.describe(file)} lacks {name}, which the index says that it has")
            tensors[name] = stored_tensor(self._folder, file, name, self._header(file)[name])
        return tensors

    @functools.cached_property
    def tensors(self) -> Tensors:
        tensors = {short: self.own_tensors[name] for short, name in self._text_names.items()}
        for index, file in enumerate(dense_files(self._folder)):
            for name, entry in self._header(file).items():
                short = f"dense.{index}.{name.removeprefix('linear.')}"
                tensors[short] = stored_tensor(self._folder, file, name, entry)
        convert = self.family.convert
        with blaming(self.name):
            return convert(tensors, self.settings) if convert else tensors

    def towers(self) -> list[Callable[[], TowerFiles]]:
        return [self._tower_files] if self._config.get("vision_config") is not None else []

    def _tower_files(self) -> TowerFiles:
        # Older checkpoints keep the image processor's settings in a file of their own.
        processor = self._folder.settings("processor_config.json", optional=True).get("image_processor")
        processor = processor or self._folder.settings("preprocessor_config.json").values
        text_names = set(self._text_names.values())
        names = [name for name in self._locations if name not in text_names]
        return TowerFiles(
            name=self.name,
            kind=self._config.text("model_type"),
            is_gguf=False,
            settings=self._config.updated({"image_processor": processor}),
            tensors=self._stored(names),
            folder=self._folder,
            files=sorted({self._locations[name] for name in names}),
        )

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

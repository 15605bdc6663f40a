"""A Hugging Face checkpoint: config.json, safetensors and tokenizer.json."""

import functools
from typing import Any

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, MissingFileError, UnsupportedError
from gpuffn.llm.checkpoints.checkpoint import Checkpoint, StoredTensor
from gpuffn.llm.checkpoints.files import Folder, Repository, refuse_pointer
from gpuffn.llm.checkpoints.settings import Settings
from gpuffn.llm.text.tokenizer import Tokenizer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "")
_HEADS = ("lm_head.", "language_model.lm_head.")


class SafetensorsCheckpoint(Checkpoint):
    is_gguf = False

    def __init__(self, folder: Folder) -> None:
        self._folder, self.name = folder, str(folder)

    @functools.cached_property
    def _config(self) -> Settings:
        return self._folder.settings("config.json")

    @property
    def model_type(self) -> str:
        return self.settings.text("model_type")

    @functools.cached_property
    def settings(self) -> Settings:
        config = self._config
        config.require("quantization_config")
        if config.get("text_config") is None:
            return config
        text = config.section("text_config").with_defaults(model_type=f"{config.get('model_type')}_text")
        return text.updated({key: value for key in ["tie_word_embeddings"] if (value := config.get(key)) is not None})

    @functools.cached_property
    def generation(self) -> Settings:
        generation = self._folder.settings("generation_config.json", optional=True)
        ends = []
        for settings in (generation, self._config, self.settings):
            if isinstance(settings.get("eos_token_id"), int):
                ends.append(settings.get("eos_token_id"))
            elif settings.get("eos_token_id") is not None:
                ends += settings.items("eos_token_id", int)
        return generation.updated({"eos_token_id": ends})

    @functools.cached_property
    def _locations(self) -> dict[str, str]:
        """The file of each tensor. An index decides, whatever else lies in the folder."""
        folder = self._folder
        if folder.has(_INDEX):
            shards = folder.settings(_INDEX).section("weight_map")
            return {name: shards.text(name) for name in shards.values}
        if not folder.has(_SINGLE) and any(name.endswith((".bin", ".pt", ".pth")) for name in folder.names()):
            raise UnsupportedError(
                f"{folder} has only pickled weights, which can run code: convert them to safetensors"
            )
        return dict.fromkeys(self._header(_SINGLE), _SINGLE)

    def _open(self, file: str) -> Any:
        import safetensors

        with self._folder.open(file) as stream:
            refuse_pointer(self._folder.describe(file), stream.read(32))
        try:
            with self._folder.reading(file):
                return safetensors.safe_open(self._folder.path(file), "numpy")
        except safetensors.SafetensorError as error:
            raise FileError(f"{self._folder.describe(file)} is truncated or damaged: {error}") from error

    def _header(self, file: str) -> dict[str, tuple[tuple[int, ...], str]]:
        folder = self._folder
        folder.require(file)
        if isinstance(folder, Repository) and not folder.is_local(file):
            from huggingface_hub import errors, parse_safetensors_file_metadata

            try:
                with folder.reading(file):
                    remote = parse_safetensors_file_metadata(folder.repo_id, file).tensors
            except errors.SafetensorsParsingError as error:
                raise FileError(f"{folder.describe(file)} is damaged: {error}") from error
            return {name: (tuple(info.shape), info.dtype) for name, info in remote.items()}
        opened = self._open(file)
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a mapping)
        return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}

    @functools.cached_property
    def _text_names(self) -> dict[str, str]:
        """The stored name of each of the text model's tensors. Vision and audio towers lie under other prefixes."""
        stored = self._locations
        prefix = next((each for each in _TEXT_PREFIXES if f"{each}embed_tokens.weight" in stored), "model.")
        names = {name.removeprefix(prefix): name for name in stored if name.startswith(prefix)}
        return names | {
            f"lm_head.{name.removeprefix(head)}": name for head in _HEADS for name in stored if name.startswith(head)
        }

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        header = functools.cache(self._header)
        tensors = {}
        for short, name in self._text_names.items():
            file = self._locations[name]
            if name not in header(file):
                raise FileError(f"{self._folder.describe(file)} lacks {name}, which {_INDEX} says that it has")
            shape, dtype = header(file)[name]
            tensors[short] = StoredTensor(name, shape, dtype.lower(), functools.partial(self._read, file, name))
        return tensors

    def _read(self, file: str, name: str, start: int, stop: int) -> Array:
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

        # Opened for each slice: pages that were read then leave the process along with the mapping.
        values: Array = np.ascontiguousarray(self._open(file).get_slice(name)[start:stop])
        return values.view(np.uint8)

    def fetch(self) -> None:
        weights = {self._locations[name] for name in self._text_names.values()}
        for name in [*filter(self._folder.has, _TOKENIZER_FILES), *sorted(weights)]:
            self._folder.path(name)

    def _template(self, config: Settings) -> str:
        if self._folder.has("chat_template.jinja"):
            return self._folder.text("chat_template.jinja")
        if isinstance(config.get("chat_template"), list):
            named = {entry.get("name") == "default": entry for entry in config.items("chat_template", dict)}
            return Settings(config.origin, named.get(True, {})).text("template", "")
        older = self._folder.settings("chat_template.json", optional=True)
        return config.text("chat_template", older.text("chat_template", ""))

    def load_tokenizer(self) -> Tokenizer:
        import tokenizers

        folder = self._folder
        if not folder.has("tokenizer.json"):
            raise MissingFileError(f"{folder.describe('tokenizer.json')} is missing, so the model takes token ids only")
        text = folder.text("tokenizer.json")
        try:
            core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises plain Exception
            raise FileError(f"{folder.describe('tokenizer.json')} is damaged: {error}") from error
        core.no_truncation()
        core.no_padding()

        config = folder.settings("tokenizer_config.json", optional=True)
        older = folder.settings("special_tokens_map.json", optional=True)
        named = {}
        for key, value in [*older.values.items(), *config.values.items()]:
            spelling = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(spelling, str):
                named[key] = spelling
        probe = core.encode("a")
        marked = probe.special_tokens_mask[:1] == [1]
        if marked:
            named.setdefault("bos_token", probe.tokens[0])
        return Tokenizer(core, str(folder), named, bool(config.get("add_bos_token", marked)), self._template(config))

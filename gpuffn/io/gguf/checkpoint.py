"""A GGUF checkpoint, in one file or several."""

import functools
import re
from pathlib import Path

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint, StoredTensor, TensorEntry, stored_tensor
from gpuffn.io.experts import with_stacked_experts
from gpuffn.io.files import Folder
from gpuffn.io.gguf import multimodal as gguf_multimodal
from gpuffn.io.gguf import names as gguf_names
from gpuffn.io.gguf.header import Header, read_header
from gpuffn.io.gguf.pooling import read_pooling
from gpuffn.io.gguf.repairs import OTHER_MODELS, repaired
from gpuffn.io.gguf.tensors import as_in_transformers
from gpuffn.io.pooling import Pooling
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.vocabularies.reading import build_tokenizer, named_end_tokens

SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GGUFCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, file: str, name: str | None = None) -> None:
        self._folder, self._files = folder, [file]
        if match := SHARD.fullmatch(file):
            self._files = [f"{match[1]}-{index + 1:05}-of-{match[3]}.gguf" for index in range(max(1, int(match[3])))]
        for each in self._files:
            folder.require(each)
        self.name = name or folder.describe(self._files[0])
        self.header = self._header(self._files[0])
        self._metadata = repaired(Settings(self.name, self.header.metadata), self.header.tensors)
        if (kind := self._metadata.get("general.type")) in ("adapter", "imatrix", "mmproj"):
            raise UnsupportedError(
                f"{self.name} is not a model: its general.type is {kind!r}"
                + ". Give it as the lora of its base." * (kind == "adapter")
            )
        if (count := self._metadata.integer("split.count", 1, 0)) > 1 and count != len(self._files):
            raise FileError(
                f"{self.name} is one of {count} shards, which must be named NAME-00001-of-{count:05}.gguf and so on"
            )

    def _header(self, name: str) -> Header:
        with self._folder.open(name) as file:
            return read_header(file, self._folder.describe(name))

    @functools.cached_property
    def _entries(self) -> dict[str, tuple[str, TensorEntry]]:
        headers = zip(self._files, [self.header, *map(self._header, self._files[1:])], strict=True)
        return {name: (file, entry) for file, header in headers for name, entry in header.tensors.items()}

    @property
    def model_type(self) -> str:
        return gguf_names.model_type(self._metadata)

    @functools.cached_property
    def settings(self) -> Settings:
        return gguf_names.translate_settings(self._metadata, self._entries)

    @functools.cached_property
    def generation(self) -> Settings:
        values = {new: self._metadata.get(f"general.sampling.{old}") for old, new in SAMPLING.items()}
        samples = any(values[key] is not None for key in ("temperature", "top_k", "top_p", "min_p"))
        values["suppress_tokens"] = self._metadata.get("tokenizer.ggml.suppress_tokens")
        return Settings(self.name, values | {"do_sample": samples, "eos_token_id": named_end_tokens(self._metadata)})

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        architecture, layers = self._metadata.text("general.architecture"), self.settings.integer("num_hidden_layers")
        tensors = {
            translated: as_in_transformers(translated, stored)
            for name, stored in self.own_tensors.items()
            if not name.startswith(OTHER_MODELS) and (translated := gguf_names.tensor_name(architecture, name, layers))
        }
        return with_stacked_experts(self.name, tensors, as_gpt_oss=False)

    @functools.cached_property
    def own_tensors(self) -> dict[str, StoredTensor]:
        """Under the file's own names."""
        return {name: stored_tensor(self._folder, file, name, entry) for name, (file, entry) in self._entries.items()}

    @functools.cached_property
    def pooling(self) -> Pooling | None:
        return read_pooling(self._metadata, self._entries)

    @property
    def is_multimodal(self) -> bool:
        return gguf_multimodal.is_multimodal(self._metadata, self._entries)

    def has_read(self, path: Path) -> bool:
        return self._folder.has_read(path)

    def fetch(self) -> None:
        self._folder.fetch(self._files)

    def require_unchanged(self) -> None:
        self._folder.require_unchanged()

    def load_tokenizer(self) -> Tokenizer:
        return build_tokenizer(self._metadata, self.chat_template)

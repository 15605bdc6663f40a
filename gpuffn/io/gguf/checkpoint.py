"""A GGUF checkpoint, in one file or several."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from gpuffn.errors import FileError, UnsupportedError
from gpuffn.io.checkpoint import Checkpoint, blaming
from gpuffn.io.family import Families
from gpuffn.io.files import Folder
from gpuffn.io.gguf.header import Header, read_header
from gpuffn.io.gguf.mmproj import mmproj_files, read_mmproj
from gpuffn.io.gguf.pooling import read_pooling
from gpuffn.io.gguf.repairs import OTHER_MODELS, respelled
from gpuffn.io.gguf_table import GGUFTable, decoding_blocks, own_keys
from gpuffn.io.pooling import Pooling
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import TensorEntry, Tensors, stored_tensor
from gpuffn.io.vision import TowerFiles
from gpuffn.settings import Settings
from gpuffn.text.tokenizer import Tokenizer
from gpuffn.text.vocabularies.reading import build_tokenizer, named_end_tokens

MULTIMODAL_KEY = "gpuffn.multimodal"
MODULE_PREFIX_KEY = "gpuffn.module_prefix"
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _find_table(families: Families, metadata: Settings) -> tuple[str, GGUFTable | None]:
    """A file's `model_type`, and its family's table. Of families that share an architecture, one may claim the file."""
    architecture = metadata.text("general.architecture", "")
    tables = [(name, table) for name, family in families.items() if (table := family.table_of(architecture))]
    claiming = [(name, table) for name, table in tables if table.claims and table.claims(own_keys(metadata))]
    others = [(name, table) for name, table in tables if not table.claims]
    return next(iter(claiming + others), (architecture, None))


def _shard_files(file: str) -> list[str]:
    match = SHARD.fullmatch(file)
    if not match:
        return [file]
    return [f"{match[1]}-{index + 1:05}-of-{match[3]}.gguf" for index in range(max(1, int(match[3])))]


class GGUFCheckpoint(Checkpoint):
    def __init__(self, families: Families, folder: Folder, file: str, name: str | None = None) -> None:
        self.families = families
        self._folder = folder
        self._files = _shard_files(file)
        for each in self._files:
            folder.require(each)
        self.name = name or folder.describe(self._files[0])
        self.header = self._header(self._files[0])
        metadata = Settings(self.name, self.header.metadata)
        self._model_type, self._table = _find_table(families, metadata)
        if self._table and self._table.repair:
            metadata = metadata.updated(self._table.repair(metadata, self.header.tensors))
        self._metadata = respelled(metadata)
        self._require_whole_model()

    def _require_whole_model(self) -> None:
        kind = self._metadata.get("general.type")
        if kind in ("adapter", "imatrix", "mmproj"):
            advice = ". Give it as the lora of its base." if kind == "adapter" else ""
            raise UnsupportedError(f"{self.name} is not a model: its general.type is {kind!r}{advice}")
        count = self._metadata.integer("split.count", 1, 0)
        if count > 1 and count != len(self._files):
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
        return self._model_type or self._metadata.text("general.architecture")

    @property
    def table(self) -> GGUFTable:
        model_type = self.family.model_type
        if not self._table:
            raise UnsupportedError(f"{self.name}: the family {model_type!r} has no table for this architecture of GGUF")
        return self._table

    @functools.cached_property
    def settings(self) -> Settings:
        return self.table.read_settings(own_keys(self._metadata), self._entries)

    @functools.cached_property
    def generation(self) -> Settings:
        values = {new: self._metadata.get(f"general.sampling.{old}") for old, new in SAMPLING.items()}
        samples = any(values[key] is not None for key in ("temperature", "top_k", "top_p", "min_p"))
        values["suppress_tokens"] = self._metadata.get("tokenizer.ggml.suppress_tokens")
        return Settings(self.name, values | {"do_sample": samples, "eos_token_id": named_end_tokens(self._metadata)})

    @functools.cached_property
    def tensors(self) -> Tensors:
        own = own_keys(self._metadata)
        predicting_further = (f"blk.{index}." for index in range(decoding_blocks(own), own.integer("block_count")))
        skipped = (*OTHER_MODELS, *predicting_further)
        table = self.table
        tensors = {
            table.model_name(name): stored for name, stored in self.own_tensors.items() if not name.startswith(skipped)
        }
        with blaming(self.name):
            return table.convert(tensors) if table.convert else tensors

    @functools.cached_property
    def own_tensors(self) -> Tensors:
        return {name: stored_tensor(self._folder, file, name, entry) for name, (file, entry) in self._entries.items()}

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.name, self.tensors, is_gguf=True, is_reordered=self.table.orders is not None)

    @functools.cached_property
    def pooling(self) -> Pooling | None:
        return read_pooling(self._metadata, self._entries, self.table)

    @property
    def is_multimodal(self) -> bool:
        if MULTIMODAL_KEY in self._metadata.values:
            return bool(self._metadata.get(MULTIMODAL_KEY))
        if any(name.startswith("v.") for name in self._entries):  # Ollama keeps the vision tower in the same file.
            return True
        return bool(self.table.is_multimodal and self.table.is_multimodal(self._metadata))

    @property
    def module_prefix(self) -> str:
        return self._metadata.text(MODULE_PREFIX_KEY, super().module_prefix)

    def towers(self) -> list[Callable[[], TowerFiles]]:
        return [
            functools.partial(read_mmproj, self._folder, file) for file in mmproj_files(self._folder, self._files[0])
        ]

    def has_read(self, path: Path) -> bool:
        return self._folder.has_read(path)

    def fetch(self) -> None:
        self._folder.fetch(self._files)

    def require_unchanged(self) -> None:
        self._folder.require_unchanged()

    def load_tokenizer(self) -> Tokenizer:
        return build_tokenizer(self._metadata, self.chat_template)

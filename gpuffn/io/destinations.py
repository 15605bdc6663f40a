"""Places where a write would damage a model, whatever the user has agreed to overwrite."""

from pathlib import Path

from gpuffn.errors import ArgumentError, FileError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.files import Folder
from gpuffn.io.gguf.checkpoint import SHARD
from gpuffn.io.gguf.header import read_header
from gpuffn.io.hf import peft
from gpuffn.io.hf.checkpoint import WEIGHT_FILES


def _is_gguf_model(folder: Folder, name: str) -> bool:
    if not name.lower().endswith(".gguf"):
        return False
    try:
        with folder.open(name) as file:
            return bool(read_header(file, name).metadata.get("general.type", "model") == "model")
    except FileError:
        return False


def _has_safetensors_model(folder: Folder) -> bool:
    if any(map(folder.has, WEIGHT_FILES)):
        return True
    try:
        return "model_type" in folder.settings("config.json").values
    except FileError:
        return False


def require_no_model(path: Path) -> None:
    """A LoRA in a model's folder would be applied whenever that model is loaded, by transformers too."""
    if not path.is_dir():
        return
    folder = Folder(path)
    if _has_safetensors_model(folder) or any(_is_gguf_model(folder, name) for name in folder.names()):
        raise ArgumentError(f"{path} holds a model, which would then load with the LoRA. Name another folder.")


def require_no_model_file(path: Path, source: Checkpoint) -> None:
    """A GGUF must not take the place of its source, or of one part of any model or LoRA."""
    if source.has_read(path):
        raise ArgumentError(f"{path} is a file of the model that is being read. Name another file.")
    if source.lora and source.lora.folder and source.lora.folder.has_read(path):
        raise ArgumentError(f"{path} is a file of the LoRA that is being read. Name another file.")
    if SHARD.fullmatch(path.name):
        raise ArgumentError(f"{path} has the name of one shard of a split model. Name another file.")
    folder = Folder(path.parent)
    is_named_gguf = path.suffix.lower() == ".gguf"
    is_in_model = not is_named_gguf and (_has_safetensors_model(folder) or folder.has(peft.CONFIG))
    if is_in_model or path.suffix in (".safetensors", ".json"):
        raise ArgumentError(f"{path} would be taken for a part of a model. Name another file, which ends in .gguf.")

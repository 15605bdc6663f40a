"""The families that `gf.load` knows."""

import importlib

from gpuffn.errors import ArgumentTypeError
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.family import Family
from gpuffn.io.source import Source, open_source
from gpuffn.io.vision import TowerFamily
from gpuffn.models.base import Decoder, TextEncoder

# Each of these files has a list `FAMILIES`, a list `TOWERS`, or both.
# Of two families with one GGUF architecture, the earlier reads its files.
_FILES = (
    "llama",
    "mistral",
    "qwen",
    "qwen3_5",
    "phi3",
    "gemma3",
    "gemma4",
    "granite",
    "gpt_oss",
    "smollm3",
    "smolvlm",
    "gpt2",
    "bert",
    "mpnet",
)
_MODULES = [importlib.import_module(f"gpuffn.models.{file}") for file in _FILES]
FAMILIES: dict[str, Family] = {
    family.model_type: family for module in _MODULES for family in getattr(module, "FAMILIES", ())
}
TOWERS: list[TowerFamily] = [tower for module in _MODULES for tower in getattr(module, "TOWERS", ())]


def register(family: Family) -> None:
    """Let this process load checkpoints of the family's `model_type`. It replaces any other family of that type."""
    if not isinstance(family, Family):
        raise ArgumentTypeError(f"family must be a gf.models.Family, got {family!r:.60}")
    if not (isinstance(family.model, type) and issubclass(family.model, Decoder | TextEncoder)):
        raise ArgumentTypeError(f"model must be a subclass of Decoder or of TextEncoder, got {family.model!r:.60}")
    FAMILIES[family.model_type] = family


def open_checkpoint(
    source: Source | Checkpoint,
    lora: Source | None = None,
    chat_template: Source | None = None,
    vision: bool | Source = True,
) -> Checkpoint:
    """Find a model's files, as `gf.load` does."""
    return open_source(FAMILIES, source, lora, chat_template, vision)

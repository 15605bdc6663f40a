"""The families of models, one file each, and what a family of your own is made from."""

from gpuffn.io.family import Family
from gpuffn.io.gguf_table import GGUFTable, Rule
from gpuffn.io.shapes import Shapes
from gpuffn.io.tensors import renamed, transposed
from gpuffn.models.base import Decoder, TextEncoder
from gpuffn.models.registry import register
from gpuffn.settings import Settings

__all__ = [
    "Decoder",
    "Family",
    "GGUFTable",
    "Rule",
    "Settings",
    "Shapes",
    "TextEncoder",
    "register",
    "renamed",
    "transposed",
]

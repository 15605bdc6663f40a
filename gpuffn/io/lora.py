"""A LoRA on the host, whatever file it came from."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.errors import FileError, UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.files import Folder
from gpuffn.io.tensors import StoredTensor

MAX_RANK = 4096


class Pair(NamedTuple):
    """It adds scale · b · a to one weight."""

    a: Array
    """[rank, in]"""
    b: Array
    """[out, rank]"""
    scale: float


class LoRA(NamedTuple):
    name: str
    pairs: Mapping[str, Pair]
    """By their projections' names within the model, such as "layers.0.mlp.up_proj"."""
    gguf_architecture: str | None = None
    """Where its names and the order of its rows are still those of a GGUF."""
    copies: tuple[tuple[str, StoredTensor], ...] = ()
    """Whole tensors of the base that were saved with it, each after its name within the model."""
    changes_vision: bool = False
    """It was also trained on the vision tower, to which gpuffn does not apply it."""
    folder: Folder | None = None
    """It was read from there, with any tokenizer or template that came with it."""


def read_factors(origin: str, name: str, stored: Mapping[str, StoredTensor]) -> tuple[Array, Array]:
    """`stored` should have an "a" and a "b"."""
    shapes = [stored[key].shape if key in stored else () for key in "ab"]
    if (
        list(map(len, shapes)) != [2, 2]
        or not 0 < shapes[0][0] == shapes[1][1] <= MAX_RANK
        or 0 in (*shapes[0], *shapes[1])
    ):
        raise FileError(
            f"{origin}: {name} must have factors of [rank, in] and [out, rank], with a rank up to {MAX_RANK}, "
            f"got {shapes[0] or 'none'} and {shapes[1] or 'none'}"
        )
    for each in stored.values():
        if each.dtype not in FORMATS:
            raise UnsupportedError(f"{origin}: {each.name} has the dtype {each.dtype}, which is not implemented")
    a, b = stored["a"].floats(), stored["b"].floats()
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise FileError(f"{origin}: {name} has values that are NaN or infinite")
    return a, b

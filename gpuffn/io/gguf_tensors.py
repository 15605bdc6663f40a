"""Tensors that llama.cpp's converter has reshaped or recomputed, as transformers has them."""

import math
from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats import convert
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import StoredTensor


def _a_log(stored: StoredTensor) -> StoredTensor:
    """The file holds DeltaNet's A, which is −exp(A_log)."""

    def read(start: int, stop: int) -> Array:
        count = (stop - start) * math.prod(stored.shape[1:])
        a = convert.decode_rows(stored.read(start, stop).reshape(1, -1), FORMATS[stored.dtype], count)
        with np.errstate(divide="ignore", invalid="ignore"):  # an A of 0 comes back from −∞
            logs: Array = np.log(-a, dtype=np.float32)
        return logs.reshape(-1).view(np.uint8)

    return replace(stored, dtype="f32", read=read)


def as_in_transformers(name: str, stored: StoredTensor) -> StoredTensor:
    """`name` is the tensor's name within the model."""
    if name.endswith("linear_attn.conv1d.weight"):
        return replace(stored, shape=(*stored.shape[:1], 1, *stored.shape[1:]))
    if name.endswith("linear_attn.A_log") and stored.dtype in FORMATS:
        return _a_log(stored)
    return stored

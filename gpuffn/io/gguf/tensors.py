"""Tensors that llama.cpp's converter has reshaped or recomputed, as transformers has them."""

from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import StoredTensor


def _a_log(a: Array) -> Array:
    """The file holds DeltaNet's A, which is −exp(A_log)."""
    with np.errstate(divide="ignore", invalid="ignore"):  # an A of 0 comes back from −∞
        return np.asarray(np.log(-a))


def as_in_transformers(name: str, stored: StoredTensor) -> StoredTensor:
    """`name` is the tensor's name within the model."""
    if name.endswith("linear_attn.conv1d.weight"):
        return replace(stored, shape=(*stored.shape[:1], 1, *stored.shape[1:]))
    if name.endswith("linear_attn.A_log") and stored.dtype in FORMATS:
        return stored.mapped(_a_log)
    # A matrix of one row is stored as a vector.
    if name.endswith(("shared_expert_gate.weight", "token_type_embeddings.weight", "dense.1.weight")):
        return replace(stored, shape=(1, *stored.shape)[-max(2, len(stored.shape)) :])
    return stored

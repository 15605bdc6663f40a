"""PEFT may save the base's embedding and head beside a LoRA. They can be left out only if they are unchanged."""

from collections.abc import Mapping

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.formats.table import FORMATS
from gpuffn.io.checkpoint import Checkpoint
from gpuffn.io.tensors import StoredTensor
from gpuffn.kernels.operands import chunks

_WEIGHTS_AT_ONCE = 1 << 20


def _rounding(dtype: str) -> float:
    """How far a row of this dtype may lie from the original, as a share of the row's length."""
    stored = FORMATS[dtype]
    if stored.block_size == 1:
        return 2.0**-8  # An f32 file may hold values that went through bf16.
    bits = 8 * stored.row_bytes(stored.block_size) / stored.block_size
    return float(2 ** (2.5 - bits))  # This covers a block whose one large weight sets its scale.


def _is_unchanged(copy: StoredTensor, own: StoredTensor) -> bool:
    # A copy with fewer rows was resized to its tokenizer, which only drops padding.
    if copy.dtype not in FORMATS or copy.shape[1:] != own.shape[1:] or copy.row_count > own.row_count:
        return False
    tolerance = _rounding(copy.dtype) + _rounding(own.dtype)
    for start, count in chunks(copy.row_count, max(1, _WEIGHTS_AT_ONCE // own.shape[-1])):
        theirs = copy.floats(start, start + count)
        ours = own.floats(start, start + count)
        # A 16-bit float flushes the tiny values of unused rows to zero.
        allowed = tolerance * np.linalg.norm(ours, axis=1) + 1e-4
        if not (np.linalg.norm(theirs - ours, axis=1) <= allowed).all():
            return False
    return True


def require_unchanged_copies(checkpoint: Checkpoint, tied_names: Mapping[str, str]) -> None:
    """`tied_names` has, for a weight that shares another's tensor, the name of that one."""
    if not checkpoint.lora:
        return
    for name, copy in checkpoint.lora.copies:
        own = checkpoint.tensors.get(tied_names.get(name, name))
        if not own or not _is_unchanged(copy, own):
            raise UnsupportedError(
                f"{checkpoint.lora.name} changes {copy.name}, which is not implemented for a LoRA: its copy differs "
                f"from that of {checkpoint.name}. Check that this is its base, or merge the two with PEFT."
            )

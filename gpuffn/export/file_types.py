"""The kinds of GGUF that gpuffn writes, as llama.cpp spells and numbers them."""

from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError


class FileType(NamedTuple):
    spelling: str
    """This is its name for llama-quantize."""
    number: int
    """A file has it in general.file_type."""


FILE_TYPES = {
    "q4_k": FileType("Q4_K_M", 15),
    "q5_0": FileType("Q5_0", 8),
    "q6_k": FileType("Q6_K", 18),
    "q8_0": FileType("Q8_0", 7),
    "f16": FileType("F16", 1),
    "bf16": FileType("BF16", 32),
    "f32": FileType("F32", 0),
}
"""They go by gpuffn's dtypes, from the smallest file to the largest."""


def dtype_named(name: str) -> str:
    """Give the dtype that llama.cpp's spelling or gpuffn's own stands for, in any letter case."""
    dtypes = {kind.spelling: dtype for dtype, kind in FILE_TYPES.items()}
    try:
        return checks.dtype("--type", dtypes.get(name.upper(), name), FILE_TYPES)
    except ArgumentError:
        raise ArgumentError(f"--type must be one that gpuffn can write ({', '.join(dtypes)}), got {name!r}") from None

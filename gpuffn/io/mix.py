"""The dtype that `quantize` gives each matrix. For q4_k it is llama.cpp's mix, Q4_K_M."""

import re

from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS

_SENSITIVE = re.compile(
    r"layers\.([0-9]+)\.(self_attn\.v_proj|self_attn\.qkv_proj|(mlp|experts)\.(\w+\.)?down_proj)\.weight"
)
# For rows that are not whole blocks of 256. Padding them would cost more than the finer dtype does.
_IN_BLOCKS_OF_32 = {"q4_k": "q5_0", "q6_k": "q8_0"}


def _gets_more_bits(name: str, layers: int) -> bool:
    """The values and the down projection of the first and last eighth of the layers, and of every third between."""
    if not (match := _SENSITIVE.fullmatch(name)):
        return False
    index = int(match[1])
    return not layers // 8 <= index < 7 * layers // 8 or (index - layers // 8) % 3 == 2


def target_format(
    wanted: Format, stored: Format, name: str, columns: int, *, layers: int, is_head: bool, is_table: bool
) -> Format:
    if wanted.is_float:
        return wanted
    dtype = wanted.name
    if dtype == "q4_k":
        dtype = "q6_k" if is_head or _gets_more_bits(name, layers) else dtype
    elif is_head or is_table:
        dtype = "q8_0"
    target = FORMATS[_IN_BLOCKS_OF_32.get(dtype, dtype) if columns % 256 else dtype]
    return stored if stored.bits <= target.bits else target  # Rounding again could only lose.

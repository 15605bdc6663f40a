"""The part of a packed weight that one dispatch can bind."""

from typing import NamedTuple

from gpuffn.formats.format import Format
from gpuffn.runtime.device import Device
from gpuffn.runtime.memory import Memory


class PackedRows(NamedTuple):
    """Consecutive rows of a weight, within one binding."""

    device: Device
    format: Format
    memory: Memory
    first: int
    rows: int
    columns: int

"""One tensor of a GGUF that is being written, whose rows are made a few at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats import convert
from gpuffn.formats.format import Format
from gpuffn.formats.table import FORMATS
from gpuffn.io.lora import Pair
from gpuffn.io.tensors import StoredTensor


@dataclass(frozen=True)
class Survival:
    """How much of a LoRA's change to some rows is still there once they are rounded."""

    wanted: float = 0.0
    """This is the product of the change with itself."""
    found: float = 0.0
    """This is the product of the change with what the written rows add to the base's."""

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(self.wanted + other.wanted, self.found + other.found)

    @property
    def share(self) -> float:
        """The strength at which the written rows hold the LoRA, as a least-squares fit gives it."""
        return self.found / self.wanted if self.wanted else 1.0


def _product(first: Array, second: Array) -> float:
    return float(np.einsum("ij,ij->", first, second, dtype=np.float64))


class Written(NamedTuple):
    """A tensor, and the dtype in which the file gets it."""

    stored: StoredTensor
    wanted: Format
    change: Pair | None = None
    """A LoRA adds this. Its rows and columns are in the order of `stored`."""

    @property
    def target(self) -> Format:
        """GGUF cannot pad a row to a whole block."""
        return FORMATS["f16"] if self.stored.shape[-1] % self.wanted.block_size else self.wanted

    @property
    def nbytes(self) -> int:
        return self.stored.row_count * self.target.row_bytes(self.stored.shape[-1])

    def rows(self, start: int, stop: int) -> tuple[Array, Survival]:
        """Give some rows as the file has them, uint8 [rows, bytes a row], and what they keep of the change."""
        if self.change is None:
            return self.stored.read_as(self.target, start, stop), Survival()
        base = self.stored.floats(start, stop)
        change = (self.change.scale * self.change.b[start:stop]) @ self.change.a
        rows = convert.encode_rows(base + change, self.target, f"{self.stored.name} with its LoRA")
        added = convert.decode_rows(rows, self.target, base.shape[1]) - base
        return rows, Survival(_product(change, change), _product(change, added))

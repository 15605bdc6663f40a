"""What a model is called on."""

from dataclasses import dataclass, field

from gpuffn.kernels.positions import Positions
from gpuffn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Packing:
    """Whole sequences, one after another, for encoding or training. They need no cache."""

    positions: Tensor
    """u32 [tokens]"""
    spans: Tensor
    """u32 [tokens, 2]: the first token of each one's sequence, and the token after its last."""
    types: Tensor
    """u32 [tokens]: which text of a pair each belongs to."""
    shared: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The keys and values that later layers read too."""


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, of one sequence or several. Each is a row of the hidden states."""

    ids: Tensor
    positions: Positions | Packing
    drawn: Tensor | None = None
    """The tokens that the previous step drew. An id of `DRAWN + i` stands for the i-th."""
    precision: str = "exact"
    """That of attention over the cache."""

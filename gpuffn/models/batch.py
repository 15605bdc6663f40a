"""What a model is called on."""

from dataclasses import dataclass

from gpuffn.kernels.positions import Positions
from gpuffn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, of one sequence or several. Each is a row of the hidden states."""

    ids: Tensor
    positions: Positions
    ids_by_slot: bool = False
    """`ids` has an entry for each slot of the cache, as the sampler leaves them, and not one for each token."""

"""What a model is called on."""

from dataclasses import dataclass

from gpuffn.kernels.positions import Positions
from gpuffn.runtime.tensor import Tensor


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, of one sequence or several. Each is a row of the hidden states."""

    ids: Tensor
    positions: Positions
    drawn: Tensor
    """The tokens that the previous step drew. An id of `DRAWN + i` stands for the i-th."""

"""Dropout."""

import secrets

from numpy.typing import ArrayLike

from gpuffn import checks, random
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import FeedForward
from gpuffn.nn.module import DropoutKey
from gpuffn.ops.dropout import dropout
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class Dropout(FeedForward):
    """Zeroes each element with probability `p`, and scales up the rest. After `eval()` it changes nothing.

    Each call, and each replay of one, draws a new mask from the layer's own key. A call that is given a `key` uses that.
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, key: ArrayLike | None = None, device: Device | None = None
    ) -> None:
        """`inplace` is PyTorch's way to save memory, and changes nothing here."""
        self.p = checks.real("p", p, 0.0, 1.0)
        super().__init__(device)
        self.dropout_key = DropoutKey(random.key(secrets.randbits(64)) if key is None else key, self.device)

    def __call__(
        self, input: Operand, *, key: Operand | None = None, recorder: CommandRecorder | None = None
    ) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            if not (self.training and self.p):
                return x
            return dropout(x, self.p, self.dropout_key.used() if key is None else key, advances=key is None)

        return self._apply(input, recorder, forward)

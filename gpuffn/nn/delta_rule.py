"""Linear attention, which keeps a state of fixed size in place of keys and values."""

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.errors import ArgumentError, UnsupportedError
from gpuffn.kernels import delta_net
from gpuffn.kernels.operands import Operand
from gpuffn.kernels.pages import Pages
from gpuffn.nn.batch import Batch
from gpuffn.nn.cache import RECURRENT, CacheSpec
from gpuffn.nn.inputs import PagedBatch
from gpuffn.nn.layer import FeedForward, Initializer
from gpuffn.nn.module import Parameter
from gpuffn.nn.placeholders import Scope, Source, constant, stored_as
from gpuffn.ops.delta_rule import delta_rule
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class RecurrentSpec(CacheSpec[delta_net.RecurrentState]):
    """One layer's recurrent state. A block is the whole state of a sequence, whatever its length."""

    group = RECURRENT

    def __init__(self, convolution_size: int, matrices_size: int) -> None:
        self._sizes = convolution_size, matrices_size

    def allocate(self, device: Device, context: int, dtype: str) -> delta_net.RecurrentState:
        return delta_net.RecurrentState(device, *self._sizes)

    def pages(self, state: delta_net.RecurrentState) -> list[Pages]:
        return state.pages


class DeltaRule(FeedForward):
    """Gated DeltaNet's recurrence, on a `PagedBatch`: a causal convolution of Q, K and V, and then the gated delta rule.

    Value heads use the key heads 0, 0, 1, 1, or with `tiled_heads` 0, 1, 0, 1. `conv1d` is [channels, taps]. The rows
    of `rates` are each value head's A, which is negative, and the bias of its step size. A checkpoint has them beside
    this layer, as "conv1d.weight", "A" and "dt_bias".
    """

    keeps_floats = True

    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int = 4,
        *,
        tiled_heads: bool = False,
        key: ArrayLike | None = None,
        device: Device | None = None,
    ) -> None:
        self.key_heads = checks.integer("key_heads", key_heads)
        self.value_heads = checks.integer("value_heads", value_heads)
        self.key_size = checks.integer("key_size", key_size, 1, 256)
        self.value_size = checks.integer("value_size", value_size, 1, 256)
        checks.integer("taps", taps, 2, 16)
        if key_size % 4 or value_size % 4 or value_heads % key_heads:
            raise ArgumentError(
                "linear attention needs head sizes that are multiples of 4, and key heads that divide the value heads, "
                f"got {key_size}, {value_size}, {key_heads} and {value_heads}"
            )
        super().__init__(device)
        self.tiled_heads = tiled_heads
        self.channels = 2 * key_heads * key_size + value_heads * value_size
        """Those of Q, K and V together."""
        self.conv1d = stored_as(
            Initializer(key, self.device).uniform((self.channels, taps), taps),
            sources=[Source("conv1d.weight", (self.channels, taps))],
            scope=Scope.PARENT,
        )
        self.rates = stored_as(
            Parameter(constant(-1.0, 2, value_heads), device=self.device),
            sources=[Source("A", (value_heads,)), Source("dt_bias", (value_heads,))],
            scope=Scope.PARENT,
            combine=np.stack,
        )
        self.state = RecurrentSpec(self.channels * (taps - 1), value_heads * key_size * value_size)

    def __call__(self, input: Operand, batch: Batch, *, recorder: CommandRecorder | None = None) -> Tensor:
        """From a row for each token to [tokens, value heads, value size].

        A row has Q, K and V, and then for each value head its β and its step size, before their activations.
        """
        if not isinstance(batch, PagedBatch):
            raise UnsupportedError("The delta rule needs an nn.PagedBatch, whose cache holds its state")
        rule = delta_net.DeltaRule(
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            key_size=self.key_size,
            value_size=self.value_size,
            tiled_heads=self.tiled_heads,
            convolution=self.conv1d,
            rates=self.rates,
        )

        def forward(x: Tensor) -> Tensor:
            checks.same_shape("input", x.shape, (len(batch.given_ids), self.channels + 2 * self.value_heads))
            batch.claim(self.state)
            return delta_rule(x, batch.places, rule, batch.cache[self.state])

        return self._apply(input, recorder, forward)

"""The Gated DeltaNet sublayer: linear attention, with a state of fixed size in place of a cache."""

import numpy as np

from gpuffn.errors import UnsupportedError
from gpuffn.io.settings import Settings
from gpuffn.kernels.delta_net import DeltaRule, RecurrentState, record_delta_net
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.models.parts.layers import Projection, Step, projection
from gpuffn.models.parts.loader import Loader
from gpuffn.runtime.device import Device
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify.uses import DeltaNetUse


class GatedDeltaNet:
    def __init__(self, loader: Loader, config: Settings, norm: Norm) -> None:
        key_heads, heads = config.integer("linear_num_key_heads", 16), config.integer("linear_num_value_heads", 32)
        key_size, size = (config.integer(f"linear_{kind}_head_dim", 128, maximum=256) for kind in ("key", "value"))
        if key_size % 4 or size % 4 or heads % key_heads:
            raise UnsupportedError(
                f"{config.origin}: linear attention needs head sizes that are multiples of 4, and key heads that divide "
                f"the value heads, got {key_size}, {size}, {key_heads} and {heads}"
            )
        hidden, taps = norm.weight.size, config.integer("linear_conv_kernel_dim", 4, 2, 16)
        channels = 2 * key_heads * key_size + heads * size
        rows = {"in_proj_qkv": channels, "in_proj_b": heads, "in_proj_a": heads}
        self._inputs = projection(loader, "delta_inputs", rows, hidden, norm)
        # A GGUF drops the convolution's middle axis, holds A and not log(−A), and has the value heads in another order.
        convolution = loader.values("conv1d.weight", *((channels, taps) if loader.is_gguf else (channels, 1, taps)))
        rate = loader.values("A", heads) if loader.is_gguf else -np.exp(loader.values("A_log", heads))
        tensors = convolution.reshape(channels, taps), np.stack([rate, loader.values("dt_bias", heads)])
        self._rule = DeltaRule(key_heads, heads, key_size, size, loader.is_gguf, *map(loader.tensor, tensors))
        self._norm = Norm(loader.tensor(loader.values("norm.weight", size)), norm.eps)
        self._gate = Projection(
            "delta_gate", [loader.matrix("in_proj_z", heads * size, hidden)], norm, Epilogue(activation="silu")
        )
        self._output = projection(loader, "delta_output", {"out_proj": hidden}, heads * size)
        loader.loading.stateful.append(self)

    def allocate(self, device: Device, slots: int, capacity: int) -> RecurrentState:
        return RecurrentState(device, self._rule, slots)

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rule = self._rule
        with step.proven(DeltaNetUse(rule.key_size, rule.convolution.shape[1], rule.tiled_heads)):
            recalled = record_delta_net(step.recorder, self._inputs(step, x), step.positions, rule, step.states[self])
        normed = step.normalize(recalled, self._norm).reshape(x.shape[0], -1)
        return self._output(step, self._gate(step, x, multiplier=Strided.of(normed)), residual=residual)

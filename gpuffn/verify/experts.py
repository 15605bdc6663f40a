"""A mixture of experts on random data, against the same in float64."""

from typing import NamedTuple

import numpy as np

from gpuffn.checks import Array
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.experts_forward import Layout, Mixture, record_experts
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked
from gpuffn.verify.weights import random_matrix

_USED_EXPERTS = 3
_CHOSEN = 2
_SCALE = 0.5
_SWIGLU_ALPHA = 1.7
_SWIGLU_LIMIT = 1.0


class Design(NamedTuple):
    """The sizes and the options of a mixture to check."""

    dtypes: tuple[str, ...]
    hidden: int
    width: int
    experts: int
    activation: str
    norm: bool
    biases: bool
    down_biases: bool
    scales: bool
    shared: bool
    residual: bool


class _RandomMixture:
    """The router only ever picks from the first few experts, which alone have weights.

    An option that the design lacks has values that change nothing, and the device does not get them.
    """

    def __init__(self, device: Device, design: Design, tokens: int) -> None:
        self.device = device
        self.design = design
        self.rng = np.random.default_rng(0)
        self.used = min(_USED_EXPERTS, design.experts)
        self.chosen = min(_CHOSEN, design.experts)
        self.x = self.rng.normal(size=(tokens, design.hidden))
        self.logits = self.rng.normal(size=(tokens, design.experts))
        self.logits[:, self.used :] -= 20
        self.norm_weight = 1 + self.random(design.norm, design.hidden) / 4
        self.gate_up_bias = self.random(design.biases, self.used, design.width, 2)
        self.down_bias = self.random(design.down_biases, self.used, design.hidden)
        self.scales = 1 + self.random(design.scales, design.experts)

        gate_dtype, up_dtype, down_dtype = design.dtypes
        gate, self.gate = self._random_stack(gate_dtype, design.width, design.hidden)
        up, self.up = self._random_stack(up_dtype, design.width, design.hidden)
        down, self.down = self._random_stack(down_dtype, design.hidden, design.width)
        self.on_device = Mixture(
            gate,
            up,
            down,
            self.chosen,
            self._gating(),
            norm=Norm(self.upload(self.norm_weight), 1e-6) if design.norm else None,
            down_bias=self.upload_if(design.down_biases, self.down_bias),
            scales=self.upload_if(design.scales, self.scales),
            scale=_SCALE,
        )

    def random(self, is_wanted: bool, *shape: int) -> Array:
        return self.rng.normal(size=shape) if is_wanted else np.zeros(shape)

    def upload(self, values: Array) -> Tensor:
        return tensor(values, "f32", device=self.device)

    def upload_if(self, is_wanted: bool, values: Array) -> Tensor | None:
        return self.upload(values) if is_wanted else None

    def _random_stack(self, dtype: str, rows: int, columns: int) -> tuple[Stack, Array]:
        """A stack, and its values."""
        shape = self.used, rows, columns
        matrix = random_matrix(dtype, self.used * rows, columns, self.rng)
        values = matrix.product(np.eye(columns)).T.reshape(shape)
        return Stack([matrix.upload(self.device)], self.used, shape), values

    def _gating(self) -> Epilogue:
        bias = self.upload_if(self.design.biases, self.gate_up_bias)
        if self.design.activation == "clamped_swiglu":
            return Epilogue(bias, "clamped_swiglu", gated=True, alpha=_SWIGLU_ALPHA, limit=_SWIGLU_LIMIT)
        return Epilogue(bias, self.design.activation, gated=True)

    def gate_and_up(self) -> tuple[Array, Array]:
        """Each is [experts, tokens, width]."""
        normed = references.normed(self.x) * self.norm_weight if self.design.norm else self.x
        gate = normed @ self.gate.transpose(0, 2, 1) + self.gate_up_bias[:, None, :, 0]
        up = normed @ self.up.transpose(0, 2, 1) + self.gate_up_bias[:, None, :, 1]
        return gate, up

    def gated(self, gate: Array, up: Array) -> Array:
        if self.design.activation == "clamped_swiglu":
            return references.clamped_swiglu(gate, up, _SWIGLU_ALPHA, _SWIGLU_LIMIT)
        product: Array = references.ACTIVATIONS[self.design.activation](gate) * up
        return product

    def results(self) -> Array:
        """Every expert's output, [experts, tokens, hidden]."""
        results: Array = self.gated(*self.gate_and_up()) @ self.down.transpose(0, 2, 1) + self.down_bias[:, None]
        return results

    def probabilities(self) -> Array:
        """[tokens, experts], with zeros for those that are not chosen."""
        least_chosen = np.sort(self.logits)[:, -self.chosen, None]
        return references.softmax(np.where(self.logits >= least_chosen, self.logits, -np.inf))

    def weights(self) -> Array:
        """The factor of each of `results`, [experts, tokens, 1]."""
        weights: Array = _SCALE * self.probabilities() * self.scales
        return weights.T[: self.used, :, None]


def forward(device: Device, design: Design, layout: Layout, tolerance: float) -> Case:
    tokens = 2 * layout.tile_size
    mixture = _RandomMixture(device, design, tokens)
    shared_output = mixture.random(design.shared, tokens, design.hidden)
    shared_gate = mixture.random(design.shared, tokens, 1)
    residual = mixture.random(design.residual, tokens, design.hidden)
    expected = (mixture.weights() * mixture.results()).sum(0) + _SCALE * shared_gate * shared_output + residual

    recorder = CommandRecorder(device)
    output = record_experts(
        recorder,
        mixture.upload(mixture.x),
        mixture.upload(mixture.logits),
        mixture.on_device,
        layout,
        shared_output=mixture.upload_if(design.shared, shared_output),
        shared_gate=mixture.upload_if(design.shared, shared_gate),
        residual=mixture.upload_if(design.residual, residual),
    )
    return checked(recorder, [(output, expected)], tolerance)

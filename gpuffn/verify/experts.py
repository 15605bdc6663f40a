"""A mixture of experts and its gradients on random data, against the same in float64."""

from dataclasses import dataclass, replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats.format import RUN
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.experts_backward import BackwardLayout, choose_backward_layout, record_experts_backward
from gpuffn.kernels.experts_forward import Layout, Mixture, choose_layout, record_experts
from gpuffn.kernels.matmul import Epilogue, Norm
from gpuffn.kernels.operands import power_of_two
from gpuffn.kernels.problem import Problem
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, tensor
from gpuffn.verify import references
from gpuffn.verify.case import Case, checked
from gpuffn.verify.products import tolerance_of
from gpuffn.verify.use import Use, options_on
from gpuffn.verify.weights import random_matrix

_USED_EXPERTS = 3
_CHOSEN = 2
_SCALE = 0.5
_SWIGLU_ALPHA = 1.7
_STEP = 1e-5  # of a central difference


@dataclass(frozen=True)
class ExpertsUse(Use):
    problem: Problem
    """As `choose_layout` takes it."""
    count: int
    chosen: int
    activation: str
    norm: bool = True
    biases: bool = False
    down_biases: bool = False
    scales: bool = False
    shared: bool = False
    residual: bool = False

    @property
    def summary(self) -> str:
        options = options_on(
            norm=self.norm,
            biases=self.biases,
            down_biases=self.down_biases,
            scales=self.scales,
            shared=self.shared,
            residual=self.residual,
            ragged=self.problem.columns % RUN,
            ragged_down=self.problem.rows % RUN,
        )
        words = ", ".join([*self.problem.dtypes, self.activation, *options])
        return f"up to {power_of_two(self.count)} experts of {words}"

    def layout(self, device: Device) -> Layout:
        return choose_layout(device, self.problem, self.count, self.chosen)

    def describe(self, device: Device) -> str:
        layout = self.layout(device)
        return f"{self.summary}: {layout.gate_up}; {layout.down}"

    def check(self, device: Device) -> Case:
        layout = self.layout(device)
        tokens = 2 * layout.tile_size
        mixture = _RandomMixture(device, self, tokens)
        shared_output = mixture.random(self.shared, *mixture.x.shape)
        shared_gate = mixture.random(self.shared, tokens, 1)
        residual = mixture.random(self.residual, *mixture.x.shape)
        expected = (mixture.weights() * mixture.results()).sum(0) + _SCALE * shared_gate * shared_output + residual

        recorder = CommandRecorder(device)
        output = record_experts(
            recorder,
            mixture.upload(mixture.x),
            mixture.upload(mixture.logits),
            mixture.on_device(),
            layout,
            shared_output=mixture.upload_if(self.shared, shared_output),
            shared_gate=mixture.upload_if(self.shared, shared_gate),
            residual=mixture.upload_if(self.residual, residual),
        )
        return checked(recorder, [(output, expected)], max(tolerance_of(layout.gate_up), tolerance_of(layout.down)))


@dataclass(frozen=True)
class ExpertsBackwardUse(Use):
    forward: ExpertsUse
    renormalize: bool = True

    @property
    def _experts_alone(self) -> ExpertsUse:
        """Other ops take the gradients of the norm, the shared expert and the residual."""
        return replace(self.forward, norm=False, shared=False, residual=False)

    def layout(self, device: Device) -> BackwardLayout:
        return choose_backward_layout(device, self.forward.problem, self.forward.count, self.forward.chosen)

    def describe(self, device: Device) -> str:
        problem = self.forward.problem
        options = options_on(renormalized=self.renormalize, odd_width=problem.rows % 8, odd_hidden=problem.columns % 8)
        schedules = "; ".join(map(str, self.layout(device).schedules))
        return f"gradients of {', '.join([self._experts_alone.summary, *options])}: {schedules}"

    def check(self, device: Device) -> Case:
        layout = self.layout(device)
        mixture = _RandomMixture(device, self._experts_alone, 2 * layout.tile_size, self.renormalize)
        mixture.move_limit_into_a_gap()
        grad_output = mixture.rng.normal(size=mixture.x.shape)

        recorder = CommandRecorder(device)
        grads = record_experts_backward(
            recorder,
            mixture.upload(grad_output),
            mixture.upload(mixture.x),
            mixture.upload(mixture.logits),
            mixture.on_device(),
            layout,
        )
        results = [(grads.input, mixture.grad_input(grad_output)), (grads.logits, mixture.grad_logits(grad_output))]
        return checked(recorder, results, max(map(tolerance_of, layout.schedules)))


def _shortened(size: int) -> int:
    """A size that is quick to check, and as ragged as `size`."""
    return min(size, 9 * RUN + size % RUN)


class _RandomMixture:
    """The router only ever picks from the first few experts, which alone have weights.

    An option that the use lacks has values that change nothing, and the device does not get them.
    """

    def __init__(self, device: Device, use: ExpertsUse, tokens: int, renormalize: bool = True) -> None:
        width = _shortened(use.problem.rows)
        hidden = _shortened(use.problem.columns)
        self.device = device
        self.use = use
        self.renormalize = renormalize
        self.rng = np.random.default_rng(0)
        self.used = min(_USED_EXPERTS, use.count)
        self.chosen = min(_CHOSEN, use.count)
        self.limit = 1.0
        self.x = self.rng.normal(size=(tokens, hidden))
        self.logits = self.rng.normal(size=(tokens, use.count))
        self.logits[:, self.used :] -= 20
        self.norm_weight = 1 + self.random(use.norm, hidden) / 4
        self.gate_up_bias = self.random(use.biases, self.used, width, 2)
        self.down_bias = self.random(use.down_biases, self.used, hidden)
        self.scales = 1 + self.random(use.scales, use.count)
        gate_dtype, up_dtype, down_dtype = use.problem.dtypes
        self.gate_stack, self.gate = self._random_stack(gate_dtype, width, hidden)
        self.up_stack, self.up = self._random_stack(up_dtype, width, hidden)
        self.down_stack, self.down = self._random_stack(down_dtype, hidden, width)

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

    def on_device(self) -> Mixture:
        use = self.use
        gating = Epilogue(self.upload_if(use.biases, self.gate_up_bias), use.activation, gated=True)
        if use.activation == "clamped_swiglu":
            gating = replace(gating, alpha=_SWIGLU_ALPHA, limit=self.limit)
        return Mixture(
            self.gate_stack,
            self.up_stack,
            self.down_stack,
            self.chosen,
            gating,
            renormalize=self.renormalize,
            norm=Norm(self.upload(self.norm_weight), 1e-6) if use.norm else None,
            down_bias=self.upload_if(use.down_biases, self.down_bias),
            scales=self.upload_if(use.scales, self.scales),
            scale=_SCALE,
        )

    def move_limit_into_a_gap(self) -> None:
        """A slope jumps at the limit, so no sum may be within rounding of it. Some of the sums stay beyond it."""
        magnitudes = np.sort(np.abs(self.gate_and_up()), axis=None)[-200:-20]
        widest = np.diff(magnitudes).argmax()
        self.limit = float(magnitudes[widest : widest + 2].mean())

    def gate_and_up(self) -> tuple[Array, Array]:
        """Each is [experts, tokens, width]."""
        normed = references.normed(self.x) * self.norm_weight if self.use.norm else self.x
        gate = normed @ self.gate.transpose(0, 2, 1) + self.gate_up_bias[:, None, :, 0]
        up = normed @ self.up.transpose(0, 2, 1) + self.gate_up_bias[:, None, :, 1]
        return gate, up

    def gated(self, gate: Array, up: Array) -> Array:
        if self.use.activation == "clamped_swiglu":
            return references.clamped_swiglu(gate, up, _SWIGLU_ALPHA, self.limit)
        product: Array = references.ACTIVATIONS[self.use.activation](gate) * up
        return product

    def results(self) -> Array:
        """Every expert's output, [experts, tokens, hidden]."""
        results: Array = self.gated(*self.gate_and_up()) @ self.down.transpose(0, 2, 1) + self.down_bias[:, None]
        return results

    def is_chosen(self) -> Array:
        return self.logits >= np.sort(self.logits)[:, -self.chosen, None]

    def probabilities(self) -> Array:
        """[tokens, experts]"""
        return references.softmax(np.where(self.is_chosen(), self.logits, -np.inf) if self.renormalize else self.logits)

    def weights(self) -> Array:
        """The factor of each of `results`, [experts, tokens, 1]."""
        weights: Array = np.where(self.is_chosen(), _SCALE * self.probabilities() * self.scales, 0)
        return weights.T[: self.used, :, None]

    def grad_input(self, grad_output: Array) -> Array:
        """It is for a mixture with no norm. The slopes of the gating are central differences."""
        gate, up = self.gate_and_up()
        gate_slope = (self.gated(gate + _STEP, up) - self.gated(gate - _STEP, up)) / (2 * _STEP)
        up_slope = (self.gated(gate, up + _STEP) - self.gated(gate, up - _STEP)) / (2 * _STEP)
        grad_gated = (self.weights() * grad_output) @ self.down
        grad: Array = ((grad_gated * gate_slope) @ self.gate + (grad_gated * up_slope) @ self.up).sum(0)
        return grad

    def grad_logits(self, grad_output: Array) -> Array:
        terms = np.zeros_like(self.logits)
        terms[:, : self.used] = (self.weights() * self.results() * grad_output).sum(-1).T
        grad: Array = terms - self.probabilities() * terms.sum(-1, keepdims=True)
        return grad

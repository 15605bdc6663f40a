"""How a model uses each op. A use's check compiles the very shaders that the model will, and runs them on little data."""

from dataclasses import dataclass, replace

import numpy as np

from gpuffn.formats.format import RUN
from gpuffn.kernels.attention_schedules import NARROW_CONTEXT, SHORT_CONTEXT
from gpuffn.kernels.experts_forward import choose_layout
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.kernels.operands import power_of_two
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.sampling import Sampling
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.weight import Strided
from gpuffn.verify import experts, kernels, lora, ops, references, steps, weights
from gpuffn.verify.case import TOLERANCE, Case, checked
from gpuffn.verify.weights import random_matrix

# Rounding the activations moves a result by about a sixth of these.
TOLERANCES = {"f32": TOLERANCE, "int16": 3e-4, "f16": 3e-3, "int8": 3e-2}


@dataclass(frozen=True)
class Use:
    def describe(self, device: Device) -> str:
        """Uses with one description run the same shaders."""
        raise NotImplementedError

    def check(self, device: Device) -> Case:
        raise NotImplementedError


def tolerance_of(schedule: Schedule) -> float:
    return TOLERANCES[schedule.activations]


def _worst(*cases: Case) -> Case:
    return max(cases, key=lambda case: case.error)


def _named(**options: object) -> list[str]:
    return [name.replace("_", " ") for name, value in options.items() if value]


@dataclass(frozen=True)
class MatmulUse(Use):
    problem: Problem
    norm: bool = False
    bias: bool = False
    activation: str | None = None
    multiplier: bool = False
    soft_limit: bool = False
    residual: bool = False

    def _schedule(self, device: Device) -> Schedule:
        schedule = choose_schedule(device, self.problem)
        return schedule._replace(splits=min(schedule.splits, 2))  # their number is only a parameter

    def describe(self, device: Device) -> str:
        problem = self.problem
        options = _named(gated=problem.gated, ragged=problem.columns % RUN, norm=self.norm, bias=self.bias)
        options += _named(multiplier=self.multiplier, soft_limit=self.soft_limit, residual=self.residual)
        options += [self.activation] if self.activation else []
        return f"product of {', '.join([*problem.dtypes, *options])}: {self._schedule(device)}"

    def check(self, device: Device) -> Case:
        """A little over one workgroup's rows and, where the model's rows are as long, over one span of its columns."""
        problem, schedule, rng = self.problem, self._schedule(device), np.random.default_rng(0)
        columns = min(problem.columns, RUN * (schedule.span + 9) + problem.columns % RUN)
        tokens = 1 if problem.tokens == 1 else schedule.group_tokens + 1
        matrices = [random_matrix(dtype, schedule.group_rows + 3, columns, rng) for dtype in problem.dtypes]
        x, weight = kernels.normal(tokens, columns), 1 + kernels.normal(columns) / 4
        products = [matrix.product(references.normed(x) * weight if self.norm else x) for matrix in matrices]
        expected = products[0] if problem.gated else np.concatenate(products, 1)
        bias, (multiplier, residual) = kernels.normal(expected.shape[1]), kernels.normal(2, *expected.shape)

        epilogue = Epilogue(activation=self.activation, gated=problem.gated)
        if self.bias and problem.gated:  # as a LoRA gives it
            biases = kernels.normal(*expected.shape, 2)
            expected, products[1] = expected + biases[..., 0], products[1] + biases[..., 1]
            epilogue = replace(epilogue, bias=tensor(biases, device=device))
        elif self.bias:
            expected, epilogue = expected + bias, replace(epilogue, bias=tensor(bias, device=device))
        if self.activation:
            expected = references.ACTIVATIONS[self.activation](expected)
        if problem.gated:
            expected = expected * products[1]
        if self.multiplier:
            expected *= multiplier
            epilogue = replace(epilogue, multiplier=Strided.of(tensor(multiplier, device=device)))
        if self.soft_limit:
            expected, epilogue = 2 * np.tanh(expected / 2), replace(epilogue, limit=2.0, soft_limit=True)
        if self.residual:
            expected, epilogue = expected + residual, replace(epilogue, residual=tensor(residual, device=device))

        recorder = CommandRecorder(device)
        output = record_matmul(
            recorder,
            tensor(x, device=device),
            [matrix.upload(device) for matrix in matrices],
            recorder.empty(expected.shape),
            label="product",
            norm=Norm(tensor(weight, device=device), 1e-6) if self.norm else None,
            epilogue=epilogue,
            schedule=schedule,
        )
        return checked(recorder, [(output, expected)], tolerance_of(schedule))


@dataclass(frozen=True)
class AttentionUse(Use):
    head_size: int
    group_size: int
    interleaved: bool
    normed: bool
    cache_dtype: str = "f16"
    in_passes: bool = False
    sinks: bool = False
    on_matrices: bool = False

    def describe(self, device: Device) -> str:
        options = _named(interleaved=self.interleaved, normed=self.normed, in_passes=self.in_passes, sinks=self.sinks)
        options += _named(on_matrix_units=self.on_matrices)
        sizes = f"heads of {self.head_size} in groups of {self.group_size}"
        return ", ".join(["attention", sizes, f"{self.cache_dtype} cache", *options])

    def check(self, device: Device) -> Case:
        """Decode and prefill, each short and then long enough to be split."""
        heads = Heads(2 * self.group_size, 2, self.head_size, self.head_size**-0.5)
        options = self.interleaved, self.normed, self.cache_dtype, 1 + self.in_passes, self.sinks
        sizes = [(70, 1), (70, 9), (2 * SHORT_CONTEXT + 9, 1), (SHORT_CONTEXT + 9, 9)]
        if self.group_size > 4:  # a long context gives a workgroup more queries
            sizes.append((NARROW_CONTEXT + 9, 1))
        if self.on_matrices:
            sizes = [(70, 19), (SHORT_CONTEXT + 9, 19)]
        precision = "fast" if self.on_matrices else "exact"
        return _worst(
            *(steps.attention(device, heads, length, tokens, *options, precision) for length, tokens in sizes)
        )


@dataclass(frozen=True)
class RepackUse(Use):
    dtype: str

    def describe(self, device: Device) -> str:
        return f"repacking {self.dtype}"

    def check(self, device: Device) -> Case:
        return weights.repacking(device, self.dtype)


@dataclass(frozen=True)
class EmbeddingUse(Use):
    dtype: str
    with_drawn: bool

    def describe(self, device: Device) -> str:
        return ", ".join([f"embedding of {self.dtype}", *_named(with_drawn=self.with_drawn)])

    def check(self, device: Device) -> Case:
        return kernels.embedding(device, self.dtype, self.with_drawn)


@dataclass(frozen=True)
class ExpertsUse(Use):
    problem: Problem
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
    def _options(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in ("norm", "biases", "down_biases", "scales", "shared", "residual")}

    @property
    def _design(self) -> experts.Design:
        hidden, width = (min(size, 9 * RUN + size % RUN) for size in (self.problem.columns, self.problem.rows))
        return experts.Design(self.problem.dtypes, hidden, width, self.count, self.activation, **self._options)

    @property
    def _summary(self) -> str:
        problem = self.problem
        options = _named(**self._options, ragged=problem.columns % RUN, ragged_down=problem.rows % RUN)
        return f"up to {power_of_two(self.count)} experts of {', '.join([*problem.dtypes, self.activation, *options])}"

    def describe(self, device: Device) -> str:
        layout = choose_layout(device, self.problem, self.count, self.chosen)
        return f"{self._summary}: {layout.gate_up}; {layout.down}"

    def check(self, device: Device) -> Case:
        layout = choose_layout(device, self.problem, self.count, self.chosen)
        tolerance = max(tolerance_of(layout.gate_up), tolerance_of(layout.down))
        return experts.forward(device, self._design, layout, tolerance)


@dataclass(frozen=True)
class OpUse(Use):
    """One of the tensor ops. Its shaders vary a little with the shapes, so this checks the usual ones."""

    name: str

    def describe(self, device: Device) -> str:
        return f"tensor ops, forward: {self.name}"

    def check(self, device: Device) -> Case:
        return ops.forward(device, self.name)


@dataclass(frozen=True)
class LoRAUse(Use):
    norm: bool
    bias: bool

    def describe(self, device: Device) -> str:
        return ", ".join(["a LoRA", *_named(norm=self.norm, bias=self.bias)])

    def check(self, device: Device) -> Case:
        return lora.low_rank(device, self.norm, self.bias)


@dataclass(frozen=True)
class TrainingUse(Use):
    """The gradients that fine-tuning takes, through weights of these dtypes."""

    dtypes: tuple[str, ...]

    def describe(self, device: Device) -> str:
        return f"gradients through {', '.join(self.dtypes)}"

    def check(self, device: Device) -> Case:
        cases = [ops.with_gradients(device, name) for name in ("RoPE", "packed attention")]
        cases += [ops.adamw(device), lora.projection(device)]
        if device.capabilities.prefers_matrices:
            cases += [lora.fast_input_gradient(device, dtype) for dtype in self.dtypes]
        return _worst(*cases, *(lora.gradients(device, dtype) for dtype in self.dtypes))


@dataclass(frozen=True)
class PoolingUse(Use):
    modes: tuple[str, ...]

    def describe(self, device: Device) -> str:
        return f"pooling by {', '.join(self.modes)}"

    def check(self, device: Device) -> Case:
        return steps.pooling(device, self.modes)


@dataclass(frozen=True)
class GatherUse(Use):
    def describe(self, device: Device) -> str:
        return "the rows that need logits"

    def check(self, device: Device) -> Case:
        return steps.gather(device)


@dataclass(frozen=True)
class LogitsUse(Use):
    def describe(self, device: Device) -> str:
        return "penalties, masks and log-probabilities"

    def check(self, device: Device) -> Case:
        return steps.logits(device)


@dataclass(frozen=True)
class NormUse(Use):
    columns: int
    residual: bool

    def describe(self, device: Device) -> str:
        return ", ".join([f"RMSNorm of {self.columns}", *_named(residual=self.residual)])

    def check(self, device: Device) -> Case:
        return kernels.rmsnorm(device, 9, self.columns, self.residual)


@dataclass(frozen=True)
class DeltaNetUse(Use):
    key_size: int
    taps: int
    tiled_heads: bool

    def describe(self, device: Device) -> str:
        options = _named(tiled_heads=self.tiled_heads)
        return ", ".join([f"Gated DeltaNet, keys of {self.key_size} and {self.taps} taps", *options])

    def check(self, device: Device) -> Case:
        return steps.delta_net(device, self.key_size, self.taps, self.tiled_heads)


@dataclass(frozen=True)
class SamplingUse(Use):
    vocabulary: int

    def describe(self, device: Device) -> str:
        return f"sampling from {self.vocabulary:,}"

    def check(self, device: Device) -> Case:
        settings = [Sampling(), *(Sampling(0.8, k, p, seed=5) for k in (0, 40) for p in (1.0, 0.9))]
        return _worst(*(steps.sampling(device, min(self.vocabulary, 5003), each) for each in settings))

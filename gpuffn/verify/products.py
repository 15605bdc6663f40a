"""The uses of the matrix product."""

from dataclasses import replace

import numpy as np

from gpuffn.checks import Array
from gpuffn.formats.format import RUN
from gpuffn.kernels.dense_schedules import MOST_SPLITS, Sizes, dense_schedule
from gpuffn.kernels.families import family_of
from gpuffn.kernels.matmul import Epilogue, Norm, prefers_dense, record_matmul
from gpuffn.kernels.problem import Problem, Schedule
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.runtime.weight import Matrix, Strided
from gpuffn.verify import references
from gpuffn.verify.case import TOLERANCE, Case, checked, normal
from gpuffn.verify.use import Use, by_fields, options_on
from gpuffn.verify.weights import RandomMatrix, random_matrix

# Rounding the activations moves a result by about a sixth of these.
TOLERANCES = {"f32": TOLERANCE, "int16": 3e-4, "f16": 3e-3, "int8": 3e-2}


def tolerance_of(schedule: Schedule) -> float:
    return TOLERANCES[schedule.activations]


def _shortened(size: int, most: int) -> int:
    """A size of about `most` at most, which is as ragged as `size` is."""
    return min(size, most + size % RUN)


@by_fields
class MatmulUse(Use):
    problem: Problem
    norm: bool = False
    bias: bool = False
    activation: str | None = None
    multiplier: bool = False
    soft_limit: bool = False
    residual: bool = False
    plain: bool = False
    """The weights are tensors, and are not packed."""

    def _schedule(self, device: Device) -> Schedule:
        schedule = choose_schedule(device, self.problem)
        return schedule._replace(splits=min(schedule.splits, 2))  # Their number is only a parameter.

    def _is_dense(self, schedule: Schedule) -> bool:
        return self.plain and not self.norm and prefers_dense(self.problem, schedule)

    def _sizes(self, schedule: Schedule) -> tuple[int, int, int]:
        """The tokens, rows and columns of the check: a little over what one workgroup takes at a time."""
        problem = self.problem
        if self._is_dense(
            schedule
        ):  # The sizes choose a dense schedule, so they stay as they are where they are small.
            tokens = _shortened(max(1, problem.tokens), 4 * RUN)
            return tokens, _shortened(problem.rows, 4 * RUN), _shortened(problem.columns, 9 * RUN)
        tokens = 1 if problem.tokens == 1 else schedule.group_tokens + 1
        return tokens, schedule.group_rows + 3, _shortened(problem.columns, RUN * (schedule.span + 9))

    def describe(self, device: Device) -> str:
        problem = self.problem
        words = [*problem.dtypes, *options_on(plain=self.plain, gated=problem.gated, ragged=problem.columns % RUN)]
        words += options_on(norm=self.norm, bias=self.bias, multiplier=self.multiplier)
        words += options_on(soft_limit=self.soft_limit, residual=self.residual)
        if self.activation:
            words.append(self.activation)
        schedule = self._schedule(device)
        if self._is_dense(schedule):
            dense = dense_schedule(family_of(device), Sizes(1, *self._sizes(schedule)), True, MOST_SPLITS)
            return f"product of {', '.join(words)}: dense {dense.shader}, {dense.tile}"
        return f"product of {', '.join(words)}: {schedule}"

    def _epilogue(self, device: Device, products: list[Array]) -> tuple[Epilogue, Array]:
        """An epilogue with random operands, and what it makes of the weights' products."""
        gated = self.problem.gated
        epilogue = Epilogue(activation=self.activation, gated=gated)
        sums = np.stack(products, -1) if gated else np.concatenate(products, 1)
        if self.bias:
            bias = normal(*sums.shape) if gated else normal(sums.shape[1])
            sums = sums + bias
            epilogue = replace(epilogue, bias=tensor(bias, device=device))
        expected = sums[..., 0] if gated else sums
        multiplier, residual = normal(2, *expected.shape)
        if self.activation:
            expected = references.ACTIVATIONS[self.activation](expected)
        if gated:
            expected = expected * sums[..., 1]
        if self.multiplier:
            expected = expected * multiplier
            epilogue = replace(epilogue, multiplier=Strided.of(tensor(multiplier, device=device)))
        if self.soft_limit:
            expected = 2 * np.tanh(expected / 2)
            epilogue = replace(epilogue, limit=2.0, soft_limit=True)
        if self.residual:
            expected = expected + residual
            epilogue = replace(epilogue, residual=tensor(residual, device=device))
        return epilogue, expected

    def _uploaded(self, device: Device, matrix: RandomMatrix) -> Matrix:
        if self.plain:
            return Strided.of(tensor(matrix.values(), "f32", device=device))
        return matrix.upload(device)

    def check(self, device: Device) -> Case:
        schedule = self._schedule(device)
        tokens, rows, columns = self._sizes(schedule)
        rng = np.random.default_rng(0)
        matrices = [random_matrix(dtype, rows, columns, rng) for dtype in self.problem.dtypes]
        x = normal(tokens, columns)
        norm_weight = 1 + normal(columns) / 4
        normed = references.normed(x) * norm_weight if self.norm else x
        epilogue, expected = self._epilogue(device, [matrix.product(normed) for matrix in matrices])

        recorder = CommandRecorder(device)
        output = record_matmul(
            recorder,
            tensor(x, device=device),
            [self._uploaded(device, matrix) for matrix in matrices],
            recorder.empty(expected.shape),
            label="product",
            norm=Norm(tensor(norm_weight, device=device), 1e-6) if self.norm else None,
            epilogue=epilogue,
            schedule=None if self._is_dense(schedule) else schedule,
        )
        return checked(recorder, [(output, expected)], tolerance_of(schedule))


@by_fields
class TransposedUse(Use):
    """The gradient of a product with packed weights, for its input."""

    dtypes: tuple[str, ...]
    precision: str
    ragged: bool

    def describe(self, device: Device) -> str:
        on_matrices = self.precision == "fast" and device.capabilities.prefers_matrices
        words = [*self.dtypes, *options_on(ragged=self.ragged, on_matrix_units=on_matrices)]
        return f"transposed product of {', '.join(words)}"

    def check(self, device: Device) -> Case:
        """Its sum is long enough to be split."""
        rng = np.random.default_rng(0)
        columns = 163 if self.ragged else 160
        matrices = [random_matrix(dtype, 544, columns, rng) for dtype in self.dtypes]
        grad = normal(128, 544 * len(matrices))
        expected = grad @ np.concatenate([matrix.values() for matrix in matrices])

        recorder = CommandRecorder(device)
        weights = [matrix.upload(device) for matrix in matrices]
        output = record_transposed_matmul(recorder, tensor(grad, device=device), weights, self.precision)
        return checked(recorder, [(output, expected)], TOLERANCES["f16"] if self.precision == "fast" else TOLERANCE)

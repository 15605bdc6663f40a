"""Recorded work with its right answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gpuffn.checks import Array
from gpuffn.errors import DeviceError
from gpuffn.runtime.recorder import CommandRecorder

TOLERANCE = 1e-4


def relative_error(got: ArrayLike, expected: ArrayLike) -> float:
    """The largest difference, over the largest expected magnitude."""
    wanted = np.asarray(expected, np.float64)
    error = float(np.abs(np.asarray(got, np.float64) - wanted).max() / max(np.abs(wanted).max(), 1e-30))
    return math.inf if math.isnan(error) else error


def normal(*shape: int) -> Array:
    """Random f32 values, which are the same whenever the shape is."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


class WrongResultError(DeviceError):
    """A kernel ran on this adapter and disagreed with NumPy."""


def require_close(got: ArrayLike, expected: ArrayLike, tolerance: float = TOLERANCE) -> float:
    error = relative_error(got, expected)
    if error > tolerance:
        raise WrongResultError(f"a wrong result on this adapter: a relative error of {error:.1e}")
    return error


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    error: float
    repeats: int = 1
    """How often `run` does the op. The bytes and the multiply-adds are those of one op."""
    nbytes: int = 0
    """The fewest bytes that must be read and written."""
    multiply_adds: int = 0
    wait: Callable[[], object] = lambda: None
    """It waits for the end of the work, where `run` only queues that."""


def checked(
    recorder: CommandRecorder,
    results: Sequence[tuple[ArrayLike, ArrayLike]],
    tolerance: float = TOLERANCE,
    **sizes: int,
) -> Case:
    """Run the recording once, and compare each result with what is expected of it."""
    graph = recorder.capture()
    graph.replay()
    error = max(require_close(*pair, tolerance) for pair in results)
    return Case(graph.replay, error, wait=graph.device.synchronize, **sizes)

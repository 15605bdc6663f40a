"""Timing the candidate schedules on the adapter at hand."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuffn.bench import products
from gpuffn.bench.timing import seconds_each
from gpuffn.errors import DeviceError, ShaderError
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.schedules import candidates, default_recipe, make_schedule, problem_class
from gpuffn.runtime.device import Device

_WORTH_CHANGING = 0.95  # a smaller gain is noise


@dataclass(frozen=True)
class Tuned:
    problem: str
    choice: str
    default: str
    ms: dict[str, float]
    dropped: dict[str, str]
    """Candidates that failed or gave a wrong result, with the reason."""


def tune_problem(product: products.Product, batch: int) -> Tuned:
    device, dtypes = product.device, tuple(matrix.dtype for matrix in product.matrices)
    problem = Problem(batch, *product.matrices[0].shape, dtypes, len(dtypes) == 2)
    default, cases, dropped = default_recipe(device, problem), {}, {}
    for recipe in candidates(device, problem):
        try:
            cases[str(recipe)] = product.case(batch, products.fused(make_schedule(device, problem, recipe)))
        except (DeviceError, ShaderError) as error:
            dropped[str(recipe)] = str(error)
    if not cases:
        raise DeviceError(
            f"No schedule works for {problem_class(problem)}: {dropped}. Please report it, with gpuffn doctor."
        )
    ms = {name: 1e3 * seconds for name, seconds in seconds_each(cases, 0.3).items()}
    choice = min(ms, key=lambda name: ms[name] * (_WORTH_CHANGING if name == str(default) else 1))
    return Tuned(problem_class(problem), choice, str(default), ms, dropped)


def tune(device: Device) -> Iterator[Tuned]:
    """One problem of each class."""
    hidden, wide, large = (1024, 2048, 32) if device.info.is_software else (4096, 14336, 256)
    for dtype in ("q4_k", "q6_k", "f16"):
        for columns, rows, gated in [(hidden, wide, True), (hidden, wide, False), (wide, hidden, False)]:
            product = products.Product(device, dtype, columns, rows, gated)
            for batch in (1, 8, large):
                yield tune_problem(product, batch)

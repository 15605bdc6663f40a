"""An op is written once, as `record_x`. `run_x` is derived from it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from gpuffn.errors import ArgumentTypeError
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor
from gpuffn.runtime.weight import WeightBuffer

P = ParamSpec("P")
R = TypeVar("R")
Record = Callable[Concatenate[CommandRecorder, P], R]


def require_recorder(recorder: object) -> CommandRecorder:
    if not isinstance(recorder, CommandRecorder):
        raise ArgumentTypeError(f"recorder must be a CommandRecorder, got {type(recorder).__name__}")
    return recorder


def op(record: Record[P, R]) -> Record[P, R]:
    """Make `record` all or nothing."""
    signature = inspect.signature(record)

    @functools.wraps(record)
    def atomic(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with require_recorder(recorder).atomically():
            try:
                return record(recorder, *args, **kwargs)
            except TypeError:
                try:
                    signature.bind(recorder, *args, **kwargs)
                except TypeError as mismatch:
                    raise ArgumentTypeError(f"{record.__name__.removeprefix('record_')}: {mismatch}") from None
                raise

    return atomic


def device_of(operands: Iterable[object]) -> Device | None:
    for operand in operands:
        if isinstance(operand, Tensor | WeightBuffer):
            return operand.device
        if isinstance(operand, tuple) and (device := device_of(operand)):
            return device
    return None


def runner(record: Record[P, R]) -> Callable[P, R]:
    """The form that records, submits and returns without waiting. With no operand on a device, it takes `device=`."""

    @functools.wraps(record)
    def run(*args: Any, device: Device | None = None, **kwargs: Any) -> R:
        with CommandRecorder(device or device_of((*args, *kwargs.values())), run.__name__) as recorder:
            return record(recorder, *args, **kwargs)

    run.__name__ = run.__qualname__ = record.__name__.replace("record_", "run_", 1)
    signature = inspect.signature(record)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Device | None)
    parameters = [*signature.parameters.values()][1:]
    run.__signature__ = signature.replace(parameters=[*parameters, device])  # type: ignore[attr-defined]
    return cast(Callable[P, R], run)


@contextlib.contextmanager
def recording(recorder: CommandRecorder | None, device: Device | None, label: str) -> Iterator[CommandRecorder]:
    """For calls that take `recorder=`: a transaction on that recorder, or a new recorder that is then submitted."""
    with CommandRecorder(device, label) if recorder is None else require_recorder(recorder).atomically() as active:
        yield active

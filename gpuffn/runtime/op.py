"""An op is written once, as `record_x`. `run_x` is derived from it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from gpuffn.errors import ArgumentTypeError
from gpuffn.runtime.current import open_recorder, within
from gpuffn.runtime.device import Device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, require_device
from gpuffn.runtime.tracing import traced
from gpuffn.runtime.weight import WeightBuffer

P = ParamSpec("P")
R = TypeVar("R")
Record = Callable[Concatenate[CommandRecorder, P], R]
_MAX_LISTED = 8  # a longer list may be an array's values


def require_recorder(recorder: object) -> CommandRecorder:
    if not isinstance(recorder, CommandRecorder):
        raise ArgumentTypeError(f"recorder must be a CommandRecorder, got {type(recorder).__name__}")
    return recorder


def op(record: Record[P, R]) -> Record[P, R]:
    """Make `record` all or nothing, and trace it."""
    signature = inspect.signature(record)
    launch = traced(record)

    @functools.wraps(record)
    def atomic(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with require_recorder(recorder).atomically():
            try:
                return within(recorder, lambda: launch(recorder, *args, **kwargs))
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
        if isinstance(operand, tuple | list):
            device = device_of(operand[:_MAX_LISTED])
            if device:
                return device
    return None


def runner(record: Record[P, R]) -> Callable[P, R]:
    """The form that records, submits and returns without waiting. With no operand on a device, it takes `device=`."""

    @functools.wraps(record)
    def run(*args: Any, device: Device | None = None, **kwargs: Any) -> R:
        device = device or device_of((*args, *kwargs.values()))
        return submitted(device, run.__name__, lambda recorder: record(recorder, *args, **kwargs))

    run.__name__ = record.__name__.replace("record_", "run_", 1)
    run.__qualname__ = run.__name__
    signature = inspect.signature(record)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Device | None)
    parameters = [*signature.parameters.values()][1:]
    run.__signature__ = signature.replace(parameters=[*parameters, device])  # type: ignore[attr-defined]
    return cast(Callable[P, R], run)


def submitted(device: Device | None, label: str, work: Callable[[CommandRecorder], R]) -> R:
    """Record `work` by itself, whatever recorder is open, and queue it."""
    recorder = CommandRecorder(device, label)
    try:
        result = within(recorder, lambda: work(recorder))
        recorder.submit_soon()
    finally:
        recorder.abort()
    return result


def recording(
    recorder: CommandRecorder | None, device: Device | None, label: str, work: Callable[[CommandRecorder], R]
) -> R:
    """Record `work`, all or nothing: into `recorder`, or else the open one, or else one that is then submitted."""
    opened = open_recorder()
    if recorder is None and opened is None:
        return submitted(device, label, work)
    with require_recorder(opened if recorder is None else recorder).atomically() as active:
        if device is not None:
            require_device("each operand", device, active.device)
        return work(active) if active is opened else within(active, lambda: work(active))

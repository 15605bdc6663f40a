"""Working out a small op's commands takes far longer than the GPU takes to run them. So a call that repeats is traced.

The first call with some signature runs as written. The second does too, and leaves a `Trace`. Later ones only fill that
in. A call that uploads, reads back or submits anything, or that binds a tensor which is not among its arguments, is never
traced. Beyond those, a function that is traced must have no other effect than its commands and its result.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from gpuffn.runtime.device import Device
from gpuffn.runtime.fusion import fused
from gpuffn.runtime.recording import Recorder, Recording
from gpuffn.runtime.signatures import NoSignatureError, Signature
from gpuffn.runtime.trace import Call, EagerTrace, NoTraceError, RecordedTrace

P = ParamSpec("P")
R = TypeVar("R")

_MOST_COMMANDS = 256  # in one trace
_settings: list[ContextVar[Any]] = []


def depends_on(setting: ContextVar[Any]) -> None:
    """Make a context variable that launchers read a part of every signature."""
    _settings.append(setting)


def signature_of(
    function: object, recorder: Recording | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Signature | None:
    """The signature of a call within `recorder`, or with none of an eager call. It is None if the call cannot be traced."""
    signature = Signature(recorder.device if recorder else None, is_eager=recorder is None)
    try:
        signature.add(args)
        if kwargs:
            signature.add_mapping(kwargs)
    except NoSignatureError:
        return None
    device = signature.device
    if device is None:
        return None
    settings = device.capabilities, device.work_budget, device.adapter_cache.writes, *map(ContextVar.get, _settings)
    signature.key = function, signature.is_eager, settings, *signature.parts
    signature.trace = device.known_calls.traces.get(signature.key)
    return signature


def record_noting(recorder: Recording, signature: Signature | None, work: Callable[[], R]) -> R:
    """Record a call as it is written. If it has come before, leave a trace of it."""
    device = recorder.device
    if signature is None or signature.trace or not device.known_calls.should_trace(signature.key):
        return work()
    transfers = device.transfers
    versions = [memory.version for memory in signature.memories]
    commands = recorder.commands
    first_command = len(commands)
    outer_log = recorder.log
    log = [] if outer_log is None else outer_log
    first_entry = len(log)
    try:
        recorder.log = log
        result = work()
    finally:
        recorder.log = outer_log
    call = Call(signature, versions, log[first_entry:], commands[first_command:], result)
    # A recorder whose encoder the user holds encodes each op at once, and starts a new list.
    is_pure = device.transfers == transfers and recorder.commands is commands
    device.known_calls.add(signature.key, _trace_of(device, call) if is_pure else None)
    return result


def _trace_of(device: Device, call: Call) -> RecordedTrace | EagerTrace | None:
    with contextlib.suppress(NoTraceError):
        if len(call.commands) > _MOST_COMMANDS:
            return None
        if call.signature.is_eager:
            return EagerTrace(call._replace(commands=fused(device, call.commands)))
        return RecordedTrace(call)
    return None


def traced(record: Callable[Concatenate[Recorder, P], R]) -> Callable[Concatenate[Recorder, P], R]:
    """Trace a launcher's calls. A launcher tells the tape nothing, so its trace also serves while gradients are taken."""

    @functools.wraps(record)
    def launch(recorder: Recorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        signature = signature_of(record, recorder, args, kwargs)
        if signature and signature.trace:
            result: R = signature.trace.record(recorder, signature)
            return result
        return record_noting(recorder, signature, lambda: record(recorder, *args, **kwargs))

    return launch

"""Working out a small op's commands takes far longer than the GPU takes to run them. So a call that repeats is traced.

The first call with some signature runs as written. The second does too, and leaves a `Trace`. Later ones only fill that
in. A call that uploads, reads back or submits anything, or that binds a tensor which is not among its arguments, is never
traced. A function that is traced must have no other effect than its commands and its result.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from gpuffn.runtime.device import Device
from gpuffn.runtime.fusion import fused
from gpuffn.runtime.memory import QUEUED, Memory, clock
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.signatures import NoSignatureError, Signature
from gpuffn.runtime.trace import NoTraceError, Trace

P = ParamSpec("P")
R = TypeVar("R")
Record = Callable[Concatenate[CommandRecorder, P], R]

_MOST_COMMANDS = 256  # in one trace
_settings: list[ContextVar[Any]] = []


def depends_on(setting: ContextVar[Any]) -> None:
    """Make a context variable that launchers read a part of every signature."""
    _settings.append(setting)


def signature_of(
    function: object, device: Device | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Signature | None:
    """None for a call that cannot be traced. Otherwise it has a device and a key."""
    signature = Signature(device, [function])
    try:
        signature.add(args)
        if kwargs:
            signature.add_mapping(kwargs)
    except NoSignatureError:
        return None
    if (device := signature.device) is None:
        return None
    context = device.capabilities, device.work_budget, device.adapter_cache.writes
    signature.key = (*signature.parts, *context, *map(ContextVar.get, _settings))
    return signature


def record_traced(recorder: CommandRecorder, signature: Signature | None, work: Callable[[], R]) -> R:
    """Record `work`, or its trace if there is one."""
    if signature is None:
        return work()
    known = recorder.device.known_calls
    if trace := known.traces.get(signature.key):
        return cast(R, record_again(recorder, trace, signature))
    return _record_first(recorder, signature, work) if known.should_trace(signature.key) else work()


def _record_first(recorder: CommandRecorder, signature: Signature, work: Callable[[], R]) -> R:
    device = recorder.device
    transfers = device.transfers
    versions = [memory.version for memory in signature.memories]
    commands = recorder.commands
    first_command = len(commands)
    outer_log = recorder.log
    log = [] if outer_log is None else outer_log
    first_event = len(log)
    try:
        recorder.log = log
        result = work()
    finally:
        recorder.log = outer_log
    trace = None
    is_whole = recorder.commands is commands and len(commands) - first_command <= _MOST_COMMANDS
    has_flags = any(memory.overflow is not None for memory in signature.memories)
    if is_whole and device.transfers == transfers and not has_flags:
        with contextlib.suppress(NoTraceError):
            trace = Trace(signature, versions, log[first_event:], commands[first_command:], result)
    device.known_calls.add(signature.key, trace)
    return result


def record_again(recorder: CommandRecorder, trace: Trace, signature: Signature) -> Any:
    """All or nothing."""
    with recorder.atomically():
        operands = list(signature.memories)
        for number, writes in trace.uses:
            recorder.use_memory("An operand", operands[number], writes)
        for number in trace.restored:
            recorder.restore_on_replay(operands[number])
        commands, result = trace.instantiate(signature, recorder.allocate)
        recorder.commands += commands
    return result


def are_ready(signature: Signature) -> bool:
    """Whether no operand waits for a recording."""
    return not any(map(Memory.awaited, signature.memories))


def run_again(device: Device, trace: Trace, signature: Signature) -> Any:
    """Queue a trace with no recorder at all, which is most of the saving for an op by itself."""

    def allocate(nbytes: int) -> Memory:
        return Memory(device, device.take(nbytes), nbytes, QUEUED)

    # Intermediates become spares before their commands are queued. The lock keeps others' use of them for later.
    with device.lock:
        commands, result = trace.instantiate(signature, allocate)
        if trace.written:
            operands = list(signature.memories)
            for number in trace.written:
                operands[number].version += 1
                operands[number].written_at = next(clock)
        device.queue.gather(fused(device, commands) if len(commands) > 1 else commands)
    return result


def traced(record: Record[P, R]) -> Record[P, R]:
    """For a launcher. It makes nothing known to the tape, so its trace also serves while gradients are being taken."""

    @functools.wraps(record)
    def launch(recorder: CommandRecorder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        signature = signature_of(record, recorder.device, args, kwargs)
        return record_traced(recorder, signature, lambda: record(recorder, *args, **kwargs))

    return launch

"""An integer sum or product that left its 32 bits is an error when it is read, as is whatever was computed from it.

The host does not know whether one did. So such a tensor's memory has a flag on the GPU, and ops hand their operands'
flags on. No two memories share a flag, since a replay or a write may change one of them alone.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gpuffn.kernels.reduce import record_reduce
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.op import device_of
from gpuffn.runtime.tensor import Tensor, zeros

R = TypeVar("R")

# Wrapping moves a value by 2³² or more. A NaN is an infinity times zero, where the exact product is zero.
_HAS_WRAPPED = "!is_nan(b) && (!is_finite(b) || abs(a - b) >= 0x1p31f)"


def checked_for_overflow(accumulate: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`accumulate(x)`. That of integers is flagged where it is far from the same in f32."""
    result = accumulate(x)
    if x.dtype in ("i32", "u32") and x.size:
        recorder = open_recorder()
        estimate = accumulate(record_elementwise(recorder, "overflow", "a", [x], recorder.empty(x.shape)))
        wrapped = recorder.empty(result.shape, "u32")
        record_elementwise(recorder, "overflow", _HAS_WRAPPED, [result, estimate], wrapped, "f32")
        result.memory.overflow = record_reduce(recorder, "max", wrapped.span(0, 1, wrapped.size, 1)).span(0)
    return result


def _memories(values: Iterable[object]) -> list[Memory]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value.memory)
        elif isinstance(value, tuple | list) and device_of(value):
            found += _memories(value)
    return found


def _merged(flags: Sequence[Tensor]) -> Tensor:
    """A new flag, which is set if any of these is."""
    if len(flags) > 3:
        flags = [_merged(flags[0::2]), _merged(flags[1::2])]
    recorder = open_recorder()
    expression = " | ".join("abc"[: len(flags)]) or "0u"
    return record_elementwise(recorder, "overflow", expression, flags, recorder.empty((), "u32"))


def _set_flag(memory: Memory, sources: Iterable[Memory]) -> None:
    """Make the flag of `memory` tell whether that of any source is set."""
    recorder = open_recorder()
    is_older = memory.origin is not recorder.status
    if is_older and memory.overflow is None:
        # The flag outlives this recording. It is its own source, or a replay of `x += y` would forget the one before.
        memory.overflow = zeros((), "u32", device=memory.device)
        sources = [memory, *sources]
        if memory.born_in is recorder.status:
            recorder.restore_on_replay(memory.overflow.memory)
    merged = _merged([each.overflow for each in dict.fromkeys(sources) if each.overflow is not None])
    if is_older:
        recorder.move(merged, memory.overflow)
    else:
        memory.overflow = merged


def passing_flags_on(work: Callable[[], R], operands: Sequence[object], overwrites: bool) -> R:
    """Record `work`, and give its results the flags of its operands. With `overwrites`, it assigns to its first."""
    memories = _memories(operands)
    if all(memory.overflow is None for memory in memories):
        return work()
    versions = {memory: memory.version for memory in memories}
    results = work()
    target = operands[0]
    is_replaced = overwrites and isinstance(target, Tensor) and target.nbytes == target.memory.nbytes
    for memory in dict.fromkeys(_memories([results])):
        if versions.get(memory) != memory.version:  # Otherwise it is a view of an operand, with that one's flag.
            _set_flag(memory, memories[1:] if is_replaced else [memory, *memories])
    return results

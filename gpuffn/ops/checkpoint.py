"""Computing a function again in the backward pass, in place of keeping what its gradient needs."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from gpuffn.errors import StateError
from gpuffn.ops.common import recorder
from gpuffn.ops.gradients import gradients_of
from gpuffn.ops.opaque import distinct, require_callable, tensors_in, unshared
from gpuffn.ops.unread_tail import UnreadTail
from gpuffn.runtime.closure import Closure
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.tape import is_taping, track, track_without_rule, track_write, untracked
from gpuffn.runtime.tensor import Tensor, zeros

P = ParamSpec("P")
R = TypeVar("R")
_is_checkpointed = contextvars.ContextVar("is_checkpointed", default=False)


def is_checkpointed() -> bool:
    """Whether a checkpoint's function is running. A layer's own tape would then hold all that the checkpoint drops."""
    return _is_checkpointed.get()


def _run_marked(call: Callable[[], R]) -> R:
    def marked() -> R:
        _is_checkpointed.set(True)
        return call()

    return contextvars.copy_context().run(marked)


class _State:
    """The tensors that a function overwrote, such as dropout's keys and running statistics, with their earlier values."""

    def __init__(self, written: Sequence[Tensor], first_command: int) -> None:
        active = recorder()
        self._tensors = distinct([each.whole() for each in written])
        # These are not from the pool, whose storage the function's own commands may use.
        self._earlier = [zeros(each.shape, each.dtype, device=active.device) for each in self._tensors]
        # Only now is it known what the function writes, so the copies are recorded last and moved before it.
        end = len(active.commands)
        _move(self._tensors, self._earlier)
        active.commands[first_command:] = active.commands[end:] + active.commands[first_command:end]

    def rewound(self, work: Callable[[], R]) -> R:
        """Call `work` with the earlier values, and then put today's back."""
        latest = [recorder().empty(each.shape, each.dtype) for each in self._tensors]
        _move(self._tensors, latest)
        _move(self._earlier, self._tensors)
        result = work()
        _move(latest, self._tensors)
        return result


def _move(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        recorder().move(source, destination)


def _as_one_step(call: Callable[[], R], arguments: Sequence[Tensor]) -> R:
    first_command = len(recorder().commands)
    closure = Closure()
    result = untracked(lambda: closure.run(lambda: _run_marked(call)))
    outputs = list(tensors_in(result))
    # A result that the function got from outside may have passed through no op.
    inputs = distinct([*arguments, *closure.operands(), *filter(closure.is_from_outside, outputs)])
    written = [each for each in inputs if closure.has_written(each)]
    state = _State(written, first_command)
    returned = {each.memory for each in outputs}
    left_behind = [each for each in closure.results() if each.memory not in returned]
    result = unshared(result, inputs)
    outputs = list(tensors_in(result))
    shapes = [each.shape for each in outputs]

    def again() -> list[Tensor]:
        results = list(tensors_in(_run_marked(call)))
        if [each.shape for each in results] != shapes:
            raise StateError("A checkpoint's function gave results of other shapes in the backward pass")
        return [*results, *written]

    def gradients(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        tail = UnreadTail(recorder(), inputs)
        found = gradients_of(lambda: tail.watch(again), inputs, grads, wanted)
        tail.drop()
        return found

    def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
        return state.rewound(lambda: gradients(grads, wanted))

    # To the tape, a write's new values are one more result. Nothing reads that, so it needs no storage of its own.
    # It has no origin, so the storage that it borrows does not become a spare with it.
    new_values = [
        Tensor(Memory(each.device, each.memory.storage, each.nbytes), each.shape, each.dtype) for each in written
    ]
    saved = [each for each in (*inputs, *closure.read_from_outside()) if not closure.has_written(each)]
    track(inputs, [*outputs, *new_values], rule, saved)
    for target, source in zip(written, new_values, strict=True):
        track_write(target, source)
    track_without_rule("A tensor that a checkpoint's function made and did not return", inputs, left_behind)
    return result


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, with the same values and gradients in less memory: the backward pass computes its intermediates again.

    Gradients also reach the tensors that `fn` closes over, such as a module's parameters. Dropout draws the same masks
    again, and buffers are updated once. `fn` is recorded as one op, so it cannot read its own results on the host.
    """
    require_callable("fn", fn)

    @functools.wraps(fn, updated=())
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        call = functools.partial(fn, *args, **kwargs)
        if not is_taping():
            return _run_marked(call)
        arguments = list(tensors_in((args, kwargs)))
        return recording(None, device_of(arguments), "checkpoint", lambda _: _as_one_step(call, arguments))

    return checkpointed

"""The tape: what was computed from the tensors whose gradients are wanted, with the rule for each step."""

import contextvars
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from gpuffn.errors import UnsupportedError
from gpuffn.runtime.closure import is_watched, note_operands, note_write
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.memory import Memory
from gpuffn.runtime.saved import Saved, saved_from, write_keeping
from gpuffn.runtime.strides import ranges_overlap, reach
from gpuffn.runtime.tensor import Tensor

T = TypeVar("T")
Rule = Callable[[list[Any], list[bool]], Sequence[Tensor | None]]
"""From the outputs' gradients, and which inputs want one, to the inputs' gradients, all in f32. None stands for zeros."""
Key = tuple[Memory, int, tuple[int, ...], tuple[int, ...] | None]


def key_of(tensor: Tensor) -> Key:
    """Two objects for the same elements are one tensor."""
    return tensor.memory, tensor.start, tensor.shape, tensor.own_strides


class Step(NamedTuple):
    inputs: Sequence[Tensor | None]
    """An input that wants no gradient is None here."""
    outputs: Sequence[Tensor]
    rule: Rule
    saved: Sequence[Saved]


class Tape:
    def __init__(self, watched: Iterable[Tensor]) -> None:
        self.steps: list[Step] = []
        self._tracked: dict[Memory, dict[Key, Tensor]] = {}
        self._roots: dict[Memory, dict[Key, Tensor]] = {}
        """Of the tracked tensors, those that are no view of another."""
        self.saved: dict[Memory, list[Saved]] = {}
        self._follow(watched)
        self.watched = set(self._tracked)

    def _follow(self, tensors: Iterable[Tensor], viewed: Collection[Memory] = ()) -> None:
        for tensor in tensors:
            key = key_of(tensor)
            self._tracked.setdefault(tensor.memory, {})[key] = tensor
            if tensor.memory not in viewed:
                self._roots.setdefault(tensor.memory, {})[key] = tensor

    def run(self, work: Callable[[], T]) -> T:
        return _under((*_tapes.get(), self), work)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        for each in step.saved:
            self.saved.setdefault(each.memory, []).append(each)
        viewed = [each.memory for each in step.inputs if each is not None]
        self._follow([output for output in step.outputs if output.dtype.is_float], viewed)

    def add_write(self, target: Tensor, source: Tensor | None) -> None:
        """From here on the target's whole memory is a new tensor, and every view of it is a view of that one."""
        wanted = source if self.tracks(source) else None
        roots = list(self._roots.pop(target.memory, {}).values())
        if wanted is None and not roots:
            return
        whole = target.whole()
        self.steps.append(Step([wanted, *roots], [whole], _write_rule(target, roots), ()))
        self._tracked.pop(target.memory, None)
        self._follow([whole])

    def take_steps(self) -> list[Step]:
        """Hand over the steps and forget them, so that each step's tensors are freed once its gradient is taken."""
        steps = self.steps
        self.steps = []
        self._tracked = {}
        self._roots = {}
        self.saved = {}
        return steps

    def tracks(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return False
        known = self._tracked.get(value.memory)
        if not known:
            return False
        return key_of(value) in known or self._adopt(value, known.values())

    def _adopt(self, view: Tensor, relatives: Collection[Tensor]) -> bool:
        """Start to track a view that the tape did not see being made, such as a transpose from before the call."""
        own = reach(view)
        for base in relatives:
            if base.is_contiguous and base.start <= own.start and own.stop <= base.start + base.size:
                self.add(Step([base], [view], view_rule(base.shape, view.start - base.start, view.strides), ()))
                return True
        if any(ranges_overlap(own, reach(relative)) for relative in relatives):
            raise UnsupportedError(
                f"{view} overlaps a view whose gradient is wanted. Ask for that of the whole tensor."
            )
        return False


def view_rule(shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Rule:
    """The rule of a view with this offset and these strides into a contiguous tensor of `shape`."""

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        recorder = open_recorder()
        whole = recorder.empty(shape)
        repeats = [axis for axis, stride in enumerate(strides) if not stride and grads[0].shape[axis] > 1]
        grad = grads[0].sum(repeats, keepdims=True) if repeats else grads[0]
        if grad.size < whole.size:
            record_elementwise(recorder, "fill", "a", [0.0], whole)
        recorder.move(grad, whole.restrided(grad.shape, strides, offset))
        return [whole]

    return rule


def _write_rule(target: Tensor, roots: Sequence[Tensor]) -> Rule:
    """What was written gets the gradient of its place, and what was there before gets the rest."""

    def rule(grads: list[Any], _: list[bool]) -> list[Tensor]:
        recorder = open_recorder()
        whole = recorder.contiguous(grads[0])
        written = whole.restrided(target.shape, target.strides, target.start)
        if not roots:
            return [written]
        rest = recorder.empty(whole.shape)
        recorder.move(whole, rest)
        record_elementwise(recorder, "fill", "a", [0.0], rest.restrided(target.shape, target.strides, target.start))
        return [written, *(rest.restrided(root.shape, root.strides, root.start) for root in roots)]

    return rule


_tapes: contextvars.ContextVar[tuple[Tape, ...]] = contextvars.ContextVar("tapes", default=())


def _under(tapes: tuple[Tape, ...], work: Callable[[], T]) -> T:
    def run() -> T:
        _tapes.set(tapes)
        return work()

    return contextvars.copy_context().run(run)


def untracked(work: Callable[[], T]) -> T:
    """Call `work` with no tape."""
    return _under((), work) if _tapes.get() else work()


def is_taping() -> bool:
    """Whether anything takes note of the steps."""
    return bool(_tapes.get()) or is_watched()


def is_tracked(operands: Iterable[object]) -> bool:
    """Whether a tape wants the gradient of any of these."""
    return any(tape.tracks(operand) for operand in operands for tape in _tapes.get())


def track(inputs: Sequence[object], outputs: Sequence[Tensor], rule: Rule, saved: Sequence[object] = ()) -> None:
    """Note a step of the open recording. `saved` has the tensors whose values the rule reads."""
    if is_watched():
        note_operands(inputs, outputs)
        note_operands(saved)
    tapes = _tapes.get()
    if not (tapes and any(output.dtype.is_float for output in outputs)):
        return
    for tape in tapes:
        wanted = [value if isinstance(value, Tensor) and tape.tracks(value) else None for value in inputs]
        if any(each is not None for each in wanted):
            tape.add(Step(wanted, outputs, rule, saved_from(saved)))


def write_in_place(target: Tensor, write: Callable[[], object]) -> None:
    """Record `write`, which changes `target`, so that no gradient loses a value that it needs."""
    saved: list[Saved] = []
    for tape in _tapes.get():
        saved += tape.saved.get(target.memory, ())
    write_keeping(saved, target, write)


def track_write(target: Tensor, source: Tensor | None) -> None:
    """Note that `target` has been overwritten with `source`, which has its shape, or else with a constant."""
    note_write(target, source)
    if not (target.is_float and target.size):
        return
    for tape in _tapes.get():
        tape.add_write(target, source)


def track_upload(target: Tensor) -> None:
    """Note that an array has replaced what was computed. A watched tensor that gets its values that way stays watched."""
    if not (target.is_float and target.size):
        return
    for tape in _tapes.get():
        if target.memory not in tape.watched:
            tape.add_write(target, None)


def track_without_rule(name: str, inputs: Sequence[object], outputs: Sequence[Tensor]) -> None:
    """Note work that has no gradient. It is an error if the result depends on that work, and never a silent zero."""

    def refuse(*_: object) -> Sequence[Tensor]:
        raise UnsupportedError(f"{name} has no gradient. Use the tensor ops, or `detach` its inputs.")

    track(inputs, outputs, refuse)

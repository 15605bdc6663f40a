"""Running the tape backwards."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, overload

from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.ops.common import recorder
from gpuffn.ops.opaque import require_callable
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.op import recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.saved import with_saved_values
from gpuffn.runtime.tape import Key, Tape, key_of, track_without_rule, untracked
from gpuffn.runtime.tensor import Tensor

Aux = TypeVar("Aux")


def backpropagate(
    tape: Tape, seeds: Iterable[tuple[Tensor, Tensor | None]], tensors: Sequence[Tensor], frees: bool = False
) -> list[Tensor | None]:
    """From the gradients of some results to those of `tensors`. With `frees`, it empties the tape as it goes."""
    grads: dict[Key, Tensor] = {}

    def accumulate(tensor: Tensor | None, grad: Tensor | None) -> None:
        if tensor is not None and grad is not None:
            key = key_of(tensor)
            grads[key] = grads[key] + grad if key in grads else grad

    def run() -> None:
        for result, grad in seeds:
            accumulate(result if tape.tracks(result) else None, grad)
        steps = tape.take_steps() if frees else list(tape.steps)
        while steps:
            step = steps.pop()
            flowing = [grads.pop(key_of(output), None) for output in step.outputs]
            if any(grad is not None for grad in flowing):
                wanted = [each is not None for each in step.inputs]
                results = with_saved_values(step.saved, functools.partial(step.rule, flowing, wanted))
                for tensor, grad in zip(step.inputs, results, strict=True):
                    accumulate(tensor, grad)

    untracked(run)
    return [grads.get(key_of(tensor)) for tensor in tensors]


def owned(grads: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each contiguous and in memory of its own, so that writing one changes no other. None becomes zeros."""
    results = []
    seen = set()
    for grad, tensor in zip(grads, tensors, strict=True):
        if grad is None or not grad.is_contiguous or grad.memory in seen or grad.memory.origin is not recorder().status:
            grad = record_elementwise(
                recorder(), "copy", "a", [0.0 if grad is None else grad], recorder().empty(tensor.shape)
            )
        seen.add(grad.memory)
        results.append(grad)
    return results


def gradients_of(
    plain: Callable[[], Tensor | Sequence[Tensor]], inputs: Sequence[object], grads: list[Any], wanted: list[bool]
) -> list[Tensor | None]:
    """A rule that calls `plain` under a tape of its own. `grads` are those of its results."""
    tensors = [each for each, wants in zip(inputs, wanted, strict=True) if wants and isinstance(each, Tensor)]
    tape = Tape(tensors)
    results = tape.run(plain)
    seeds = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
    # A tensor that is given twice has its whole gradient at its first place.
    found = dict(zip(map(key_of, tensors), backpropagate(tape, seeds, tensors, frees=True), strict=True))
    return [found.pop(key_of(each), None) if isinstance(each, Tensor) else None for each in inputs]


@overload
def value_and_grad(
    fn: Callable[[], Tensor], tensors: Iterable[Tensor], has_aux: Literal[False] = False
) -> tuple[Tensor, list[Tensor]]: ...


@overload
def value_and_grad(
    fn: Callable[[], tuple[Tensor, Aux]], tensors: Iterable[Tensor], has_aux: Literal[True]
) -> tuple[tuple[Tensor, Aux], list[Tensor]]: ...


def value_and_grad(fn: Callable[[], Any], tensors: Iterable[Tensor], has_aux: bool = False) -> tuple[Any, list[Tensor]]:
    """Call `fn()`, which returns one value. Returns that, and its gradient for each of `tensors`, in f32 and in order.

    With `has_aux`, `fn` returns a pair of the value and anything else, and that pair takes the value's place.
    Within an open recorder all of it is recorded, so a whole training step can be captured.
    """
    watched = [] if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable) else list(tensors)
    if not watched or not all(isinstance(each, Tensor) and each.is_float for each in watched):
        raise ArgumentTypeError(f"tensors must be a list of float tensors that is not empty, got {tensors!r:.80}")
    tape = Tape(watched)
    result = tape.run(require_callable("fn", fn))
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError(f"fn must return a pair (value, aux) with has_aux, got {result!r:.80}")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor) or value.size != 1 or not value.is_float:
        raise ArgumentError(f"fn must return a float tensor of one value, got {value!r:.80}")

    def backward(active: CommandRecorder) -> list[Tensor]:
        seeds = [(value, record_elementwise(active, "fill", "a", [1.0], active.empty(value.shape)))]
        return owned(backpropagate(tape, seeds, watched, frees=True), watched)

    grads = recording(None, value.device, "backward", backward)
    track_without_rule("A gradient", [value], grads)
    return result, grads

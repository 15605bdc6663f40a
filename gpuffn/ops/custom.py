"""Functions with a gradient of the user's own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gpuffn.ops.common import float_operand, recorder
from gpuffn.ops.opaque import distinct, map_tensors, require_callable, tensors_in, unshared
from gpuffn.ops.widening import widened
from gpuffn.runtime.closure import Closure
from gpuffn.runtime.current import open_recorder
from gpuffn.runtime.elementwise import record_elementwise
from gpuffn.runtime.joining import joining
from gpuffn.runtime.op import recording
from gpuffn.runtime.tape import is_taping, key_of, track, track_without_rule, track_write, untracked
from gpuffn.runtime.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Vjp = Callable[[Any, Any, Any], Any]


class CustomFunction(Generic[P, R]):
    """What `custom_function` returns. Call it as the function itself."""

    def __init__(self, fn: Callable[P, R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = require_callable("fn", fn)
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._vjp: Vjp | None = None

    def vjp(self, rule: Vjp) -> Vjp:
        """Set the gradient. `rule(inputs, grad, output)` returns a gradient, or None, for each of `inputs`.

        `inputs` is a tuple of all the function's arguments. `grad` has an f32 tensor for each tensor of `output`.
        """
        self._vjp = require_callable("rule", rule)
        return rule

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it gets its object as the first argument."""
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if open_recorder():
            return recording(None, None, self._name, lambda _: self._call(args, kwargs))
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> R:
        def body() -> R:
            return joining(lambda: self._fn(*args, **kwargs))

        if self._vjp is None or not is_taping():
            return body()
        closure = Closure()
        result = untracked(lambda: closure.run(body))
        outputs = list(tensors_in(result))
        if not outputs:
            raise ArgumentTypeError(f"{self._name} must return a tensor or several, got {result!r:.60}")
        bound = inspect.signature(self._fn).bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = (*bound.args, *bound.kwargs.values())
        return recording(None, outputs[0].device, self._name, lambda _: self._tracked(inputs, result, closure))

    def _tracked(self, inputs: tuple[Any, ...], result: R, closure: Closure) -> R:
        given = list(tensors_in(inputs))
        # What the body wrote, such as a kernel's output, is no input.
        reached = [*closure.operands(), *filter(closure.is_from_outside, tensors_in(result))]
        known = set(map(key_of, given))
        closed_over = distinct(
            [each for each in reached if key_of(each) not in known and not closure.has_written(each)]
        )
        returned_keys = list(map(key_of, tensors_in(result)))
        result = unshared(result, [*given, *closed_over])
        outputs = list(tensors_in(result))

        written = distinct([each for each in given if each.is_float and closure.has_written(each)])

        def rule(grads: list[Any], wanted: list[bool]) -> list[Tensor | None]:
            if any(wanted[len(given) :]):
                raise UnsupportedError(
                    f"{self._name} uses a tensor whose gradient is wanted, and which is not among its arguments. "
                    "Pass it as one, or `detach` it."
                )
            seeds = map(_seed, grads, outputs)
            grad = map_tensors(lambda _: next(seeds), result)
            returned = joining(lambda: self._vjp and self._vjp(inputs, grad, result))
            return [*self._gradients(inputs, returned), *[None] * len(closed_over)]

        track(
            [*given, *closed_over], outputs, rule, [each for each in given if not closure.has_written(each)] + outputs
        )
        for target in written:
            if key_of(target) in returned_keys:
                track_write(target, outputs[returned_keys.index(key_of(target))])
            else:
                source = target.detach()
                track_without_rule(f"An argument that {self._name} overwrote and did not return", given, [source])
                track_write(target, source)
        return result

    def _gradients(self, inputs: Sequence[object], returned: object) -> list[Tensor | None]:
        """One for each tensor in `inputs`. The vjp may leave out the arguments that hold none."""
        by_input = [list(tensors_in(each)) for each in inputs]
        grads = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(grads) != len(inputs):
            by_input = [tensors for tensors in by_input if tensors]
        if len(grads) != len(by_input):
            raise ArgumentError(
                f"the vjp of {self._name} must return a gradient for each of {len(inputs)} inputs, got {len(grads)}"
            )
        return [
            _checked(f"a gradient from the vjp of {self._name}", grad, tensor)
            for tensors, own in zip(by_input, grads, strict=True)
            for tensor, grad in zip(tensors, self._spread(own, len(tensors)), strict=True)
        ]

    def _spread(self, grad: object, count: int) -> Sequence[object]:
        """The gradient of an argument that holds `count` tensors, as one for each."""
        if grad is None or not count:
            return [None] * count
        parts: Sequence[object] = list(tensors_in(grad)) or [grad]
        if len(parts) != count:
            raise ArgumentError(
                f"the vjp of {self._name} must return {count} tensors for an input of that many, got {len(parts)}"
            )
        return parts


def _seed(grad: Tensor | None, output: Tensor) -> Tensor:
    """A copy, since other steps may hold the same gradient and the vjp may write to it."""
    return record_elementwise(recorder(), "copy", "a", [0.0 if grad is None else grad], recorder().empty(output.shape))


def _checked(name: str, given: object, input: Tensor) -> Tensor | None:
    if given is None:
        return None
    grad = float_operand(name, given)
    checks.same_shape(name, grad.shape, input.shape)
    return widened(grad)


def custom_function(fn: Callable[P, R]) -> CustomFunction[P, R]:
    """Make `fn` one op, whose gradient you then give with `@fn.vjp`. Its body may run kernels of your own."""
    return CustomFunction(fn)

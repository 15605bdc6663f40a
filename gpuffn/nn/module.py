"""The tree of modules: named parameters, and a state dict."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import chunks
from gpuffn.ops.indexing import unpacked
from gpuffn.runtime.device import Device
from gpuffn.runtime.op import submitted
from gpuffn.runtime.tensor import Tensor, convert, require_device, tensor
from gpuffn.runtime.weight import WeightBuffer, weight


class Parameter(Tensor):
    """An f32 tensor that a module counts among its parameters. It starts as a copy of `array`."""

    __slots__ = ("is_attached",)

    def __init__(self, array: ArrayLike, *, device: Device | None = None) -> None:
        values = tensor(array, "f32", device=device)
        super().__init__(values.memory, values.shape, "f32")
        self.is_attached = False

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape})"

    @classmethod
    def of(cls, values: Tensor) -> "Parameter":
        """The tensor's own memory, with no copy."""
        parameter = cls.__new__(cls)
        Tensor.__init__(parameter, values.memory, values.shape, "f32")
        parameter.is_attached = False
        return parameter


Weight = Parameter | WeightBuffer


def _values(held: Weight) -> Array:
    if isinstance(held, Tensor):
        return held.numpy()
    pieces = chunks(held.shape[0], max(1, held.device.span_bytes // 4 // held.shape[1]))

    def read(rows: range) -> Array:
        return submitted(held.device, "unpack", lambda _: unpacked(held, rows)).numpy()

    return np.concatenate([read(range(first, first + count)) for first, count in pieces])


def _members(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if type(value) in (list, tuple, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)
    else:
        yield name, value


class Module:
    """A node of a model. A subclass sets its attributes, and writes `__call__`.

    Attributes that are parameters, packed weights or modules, or lists or dicts of those, are its children. They go by
    PyTorch's dotted names, such as "layers.0.mlp.up_proj.weight".
    """

    training = True

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        """New values for a parameter go into its memory, since optimizers and graphs hold that."""
        held = vars(self).get(name)
        if isinstance(held, Weight) and value is not held:
            value = _replacement(name, held, value)
        if isinstance(value, Parameter):
            value.is_attached = True
        super().__setattr__(name, value)

    def _children(self) -> Iterator[tuple[str, object]]:
        for name, value in vars(self).items():
            yield from _members(name, value)

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it. One that occurs twice has two names."""
        yield prefix, self
        for name, child in self._children():
            if isinstance(child, Module):
                yield from child.named_modules(f"{prefix}.{name}".lstrip("."))

    def _weights(self) -> dict[str, tuple["Module", str, Weight]]:
        return {
            f"{prefix}.{name}".lstrip("."): (module, name, child)
            for prefix, module in self.named_modules()
            for name, child in module._children()
            if isinstance(child, Weight)
        }

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Those that can be trained, each once. Packed weights are left out."""
        found: dict[object, tuple[str, Parameter]] = {}
        for name, (_, _, held) in self._weights().items():
            if isinstance(held, Parameter):
                found.setdefault(held.memory, (name, held))
        return list(found.values())

    def parameters(self) -> list[Parameter]:
        """In the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Array]:
        """Every parameter and packed weight, as float32 on the host."""
        return {name: _values(held) for name, (_, _, held) in self._weights().items()}

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike | WeightBuffer]) -> None:
        """Nothing changes unless all of it fits. A matrix may be a packed weight, which is then not trained."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"state_dict must be a mapping from names to arrays, got {type(state_dict).__name__}"
            )
        weights = self._weights()
        missing = [name for name in weights if name not in state_dict]
        unexpected = [name for name in state_dict if name not in weights]
        if missing or unexpected:
            raise ArgumentError(
                f"state_dict must have this layer's names, got {missing} missing and {unexpected} unexpected"
            )
        checked: dict[str, Array | WeightBuffer] = {}
        for name, (module, attribute, held) in weights.items():
            if isinstance(value := state_dict[name], WeightBuffer):
                require_device(name, value.device, held.device)
            if attribute not in vars(module) and (isinstance(value, WeightBuffer) or isinstance(held, WeightBuffer)):
                raise ArgumentError(f"{name} must be an attribute of a module to be packed, got an item of a list")
            checked[name] = value if isinstance(value, WeightBuffer) else convert(name, value, "f32")
            checks.same_shape(name, checked[name].shape, held.shape)
            if isinstance(held, Tensor):
                held.require_values()
        for name, (module, attribute, held) in weights.items():
            if isinstance(held, Tensor) and not isinstance(new := checked[name], WeightBuffer):
                held.write(new)
            else:
                setattr(module, attribute, checked[name])

    def quantize(self, dtype: str) -> Self:
        """Pack the matrices as `dtype`. Gradients still pass through them, but they are no longer trained."""
        held = {name: each for name, (module, attribute, each) in self._weights().items() if attribute in vars(module)}
        matrices = {id(each): each for each in held.values() if len(each.shape) == 2}
        packed = {key: weight(_values(each), dtype, device=each.device) for key, each in matrices.items()}
        for module, attribute, each in self._weights().values():
            if id(each) in packed and attribute in vars(module):
                setattr(module, attribute, packed[id(each)])
        return self

    def train(self, mode: bool = True) -> Self:
        """Turn `Dropout` on or off, all through the tree."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Turn `Dropout` off, all through the tree."""
        return self.train(False)


def _replacement(name: str, held: Weight, value: object) -> Weight | None:
    """What stands for a parameter after an assignment. Where that is other memory, graphs on the old refuse to run."""
    if value is not None and not isinstance(value, Weight):
        values = convert(name, value, "f32")
        checks.same_shape(name, values.shape, held.shape)
        if isinstance(held, Tensor):
            held.write(values)
            return held
        value = Parameter(values, device=held.device)
    if isinstance(held, WeightBuffer):
        held.retire()
    elif isinstance(held, Parameter):
        if (
            isinstance(value, Parameter)
            and not value.is_attached
            and (value.shape, value.device) == (held.shape, held.device)
        ):
            held.write(value.numpy())
            value.memory = held.memory
        elif not (isinstance(value, Parameter) and value.memory is held.memory):
            held.memory.retire()
    return value

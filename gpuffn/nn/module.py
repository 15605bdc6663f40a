"""The tree of modules: named parameters, and a state dict."""

import contextvars
import copy
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.experts import Stack
from gpuffn.kernels.operands import chunks
from gpuffn.nn.placeholders import Placeholder, is_sizing
from gpuffn.ops.indexing import unpacked
from gpuffn.ops.stacks import stacks_of, values_of
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.op import recording, submitted
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import untracked
from gpuffn.runtime.tensor import Tensor, convert, require_device, tensor, tensors_device
from gpuffn.runtime.weight import WeightBuffer, weight


def own_copy(array: ArrayLike, dtype: str, device: Device | None) -> Tensor:
    """A module's first values. They are not copied in the open recorder, whose every replay would put them back."""

    def work(recorder: CommandRecorder) -> Tensor:
        return untracked(lambda: tensor(array, dtype, device=recorder.device))

    if source := tensors_device(array):
        return submitted(device or source, "initialize", work)
    # With no recorder open, the memory counts as older than the recording, so that replays keep what they write to it.
    return contextvars.Context().run(tensor, array, dtype, device=resolve_device(device))


class Parameter(Tensor):
    """An f32 tensor that a module counts among its parameters. It starts as a copy of `array`."""

    __slots__ = ("is_attached",)

    def __new__(cls, array: ArrayLike = (), *, device: Device | None = None) -> Any:
        return Placeholder(np.shape(array)) if is_sizing() else super().__new__(cls)

    def __init__(self, array: ArrayLike, *, device: Device | None = None) -> None:
        values = own_copy(array, "f32", device)
        super().__init__(values.memory, values.shape, "f32")
        self.is_attached = False

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape})"

    def __deepcopy__(self, memo: Any) -> "Parameter":
        # Tied parameters may be two objects for one memory.
        if id(self.memory) not in memo:
            memo[id(self.memory)] = Parameter(self)
        copied: Parameter = memo[id(self.memory)]
        copied.is_attached |= self.is_attached
        return copied

    @classmethod
    def of(cls, values: Tensor) -> "Parameter":
        """The tensor's own memory, with no copy."""
        parameter = object.__new__(cls)
        Tensor.__init__(parameter, values.memory, values.shape, "f32")
        parameter.is_attached = False
        return parameter


class DropoutKey(Tensor):
    """The key of a layer's next masks. It is in the state dict once it is used, as an optimizer's state is."""

    __slots__ = ("is_used",)

    def __init__(self, key: ArrayLike, device: Device) -> None:
        own = own_copy(key, "u32", device)
        checks.same_shape("key", own.shape, (2,))
        super().__init__(own.memory, own.shape, own.dtype)
        self.is_used = False

    def __deepcopy__(self, memo: Any) -> "DropoutKey":
        copied = DropoutKey(self, self.device)
        copied.is_used = self.is_used
        return copied

    def used(self) -> Self:
        self.is_used = True
        return self


Weight = Parameter | WeightBuffer
_CONTAINERS = (list, tuple, dict)


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _values(held: Tensor | WeightBuffer | Stack) -> Array:
    if isinstance(held, Stack):
        return values_of(held)
    if isinstance(held, Tensor):
        return held.numpy()
    pieces = chunks(held.shape[0], max(1, held.device.span_bytes // 4 // held.shape[1]))

    def read(rows: range) -> Array:
        return submitted(held.device, "unpack", lambda _: unpacked(held, rows)).numpy()

    return np.concatenate([read(range(first, first + count)) for first, count in pieces])


def _members(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if type(value) in _CONTAINERS:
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
    keeps_floats = False
    """`quantize` leaves its own parameters as they are."""
    _buffer_names: Mapping[str, bool] = MappingProxyType({})
    """Whether each buffer is in the state dict. It is replaced and never changed, so `__init__` need not be called."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        """New values for a parameter go into its memory, since optimizers and graphs hold that."""
        held = vars(self).get(name)
        if name in self._buffer_names and value is not held:
            value = _buffer_replacement(name, held, value)
        elif isinstance(held, Weight) and value is not held:
            value = _replacement(name, held, value)
        if isinstance(value, Parameter):
            value.is_attached = True
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has parameters and buffers of its own. It shares the device and packed weights, which never change."""
        copied = memo[id(self)] = type(self).__new__(type(self))
        for _, child in self._children():
            if isinstance(child, Device | WeightBuffer | Stack):
                memo[id(child)] = child
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def register_buffer(self, name: str, tensor: Tensor | ArrayLike | None, persistent: bool = True) -> None:
        """Keep a tensor of any dtype that is not trained as the attribute `name`. If persistent, it is in the state dict.

        Assigning values of its shape writes into it, in the open recorder, so that graphs see them.
        """
        if not checks.text("name", name) or "." in name:
            raise ArgumentError(f"name must not be empty or have a dot, got {name!r}")
        if hasattr(self, name) and name not in self._buffer_names:
            raise ArgumentError(f"name must not be that of another attribute, got {name!r}")
        vars(self)[name] = _buffer_replacement(name, vars(self).get(name), tensor, rebinds=True)
        self._buffer_names = {**self._buffer_names, name: bool(persistent)}

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, held) for name in self._buffer_names if (held := vars(self).get(name)) is not None]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Those of the whole tree, each once."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.named_modules():
            for name, held in module._own_buffers():
                found.setdefault(id(held), (dotted(prefix, name), held))
        return list(found.values())

    def buffers(self) -> list[Tensor]:
        """In the order of `named_buffers`."""
        return [buffer for _, buffer in self.named_buffers()]

    def _children(self) -> Iterator[tuple[str, object]]:
        for name, value in vars(self).items():
            if type(value) in _CONTAINERS:
                yield from _members(name, value)
            else:
                yield name, value

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """This module and all below it. One that occurs twice has two names."""
        yield prefix, self
        for name, child in self._children():
            if isinstance(child, Module):
                yield from child.named_modules(dotted(prefix, name))

    def _weights(self) -> dict[str, tuple["Module", str, Weight]]:
        return {
            dotted(prefix, name): (module, name, child)
            for prefix, module in self.named_modules()
            for name, child in module._children()
            if isinstance(child, Weight)
        }

    def _state(self) -> dict[str, tuple["Module", str, Tensor | WeightBuffer | Stack]]:
        """What a state dict may hold, in PyTorch's order."""
        state: dict[str, tuple[Module, str, Tensor | WeightBuffer | Stack]] = {}
        for prefix, module in self.named_modules():
            own = [
                (name, child) for name, child in module._children() if isinstance(child, Weight | DropoutKey | Stack)
            ]
            buffers = [(name, held) for name, held in module._own_buffers() if module._buffer_names[name]]
            state |= {dotted(prefix, name): (module, name, held) for name, held in (*own, *buffers)}
        return state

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
        """On the host: parameters and packed weights as float32, buffers, and the keys that dropout has drawn from."""
        return {
            name: _values(held)
            for name, (_, _, held) in self._state().items()
            if not isinstance(held, DropoutKey) or held.is_used
        }

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike | WeightBuffer]) -> None:
        """Nothing changes unless all of it fits. A matrix may be a packed weight, which is then not trained."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"state_dict must be a mapping from names to arrays, got {type(state_dict).__name__}"
            )
        # A dropout key may be absent, as it is from PyTorch's state dicts.
        weights = {
            name: (module, attribute, held)
            for name, (module, attribute, held) in self._state().items()
            if name in state_dict or not isinstance(held, DropoutKey)
        }
        missing = [name for name in weights if name not in state_dict]
        unexpected = [name for name in state_dict if name not in weights]
        if missing or unexpected:
            raise ArgumentError(
                f"state_dict must have this layer's names, got {missing} missing and {unexpected} unexpected"
            )
        checked: dict[str, Array | Tensor | WeightBuffer] = {}
        for name, (module, attribute, held) in weights.items():
            if isinstance(value := state_dict[name], WeightBuffer):
                require_device(name, value.device, held.device)
                if not isinstance(held, Weight):
                    raise ArgumentTypeError(f"{name} must be an array, since it is a buffer, got a packed weight")
            if attribute not in vars(module) and (isinstance(value, WeightBuffer) or isinstance(held, WeightBuffer)):
                raise ArgumentError(f"{name} must be an attribute of a module to be packed, got an item of a list")
            dtype = held.dtype if isinstance(held, Tensor) else "f32"
            checked[name] = value if isinstance(value, WeightBuffer) else _new_values(name, value, dtype, held.device)
            checks.same_shape(name, checked[name].shape, held.shape)
            if isinstance(held, Tensor) and not isinstance(checked[name], Tensor):
                held.require_values()
        for name, (module, attribute, held) in weights.items():
            if isinstance(held, Tensor) and not isinstance(new := checked[name], WeightBuffer):
                held.write(new)
            elif isinstance(held, Stack):
                _repack(module, attribute, np.asarray(checked[name]), "f32")
            else:
                setattr(module, attribute, checked[name])
            if isinstance(held, DropoutKey):
                held.is_used = True

    def quantize(self, dtype: str) -> Self:
        """Pack the matrices as `dtype`. Gradients still pass through them, but they are no longer trained."""
        matrices = {
            id(each): each
            for module, attribute, each in self._weights().values()
            if len(each.shape) == 2 and attribute in vars(module) and not module.keeps_floats
        }
        packed = {key: weight(_values(each), dtype, device=each.device) for key, each in matrices.items()}
        for module, attribute, each in self._weights().values():
            if id(each) in packed and attribute in vars(module):
                setattr(module, attribute, packed[id(each)])
        for module, attribute, stack in self._state().values():
            if isinstance(stack, Stack):
                _repack(module, attribute, values_of(stack), dtype)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set training mode all through the tree. Dropout and batch norms follow it."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """End training mode all through the tree. Layers then keep nothing for `backward`."""
        return self.train(False)


def _repack(module: Module, attribute: str, values: Array, dtype: str) -> None:
    """Give a module another stack of experts. Graphs on the old one refuse to run."""
    old: Stack = vars(module)[attribute]
    vars(module)[attribute] = stacks_of([values], dtype, old.device)[0]
    for buffer in old.buffers:
        buffer.retire()


def _new_values(name: str, value: Any, dtype: str, device: Device) -> Array | Tensor:
    """A tensor stays on its device. It is copied, since it may be one of those that are about to be written."""
    return tensor(value, dtype, device=device) if tensors_device(value) is device else convert(name, value, dtype)


def _replacement(name: str, held: Weight, value: object) -> Weight | None:
    """What stands for a parameter after an assignment. Where that is other memory, graphs on the old refuse to run."""
    if value is not None and not isinstance(value, Weight):
        values = _new_values(name, value, "f32", held.device)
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
            # A new parameter is a first value, which the replays of an open recorder must not put back.
            submitted(held.device, "initialize", lambda recorder: recorder.move(value, held))
            value.memory = held.memory
        elif not (isinstance(value, Parameter) and value.memory is held.memory):
            held.memory.retire()
    return value


def _buffer_replacement(name: str, held: Tensor | None, value: Any, rebinds: bool = False) -> Tensor | None:
    """What stands for a buffer after an assignment. Where that is other memory, graphs on the old refuse to run."""
    if isinstance(value, Weight):
        raise ArgumentTypeError(f"{name} must be a plain tensor or an array, since it is a buffer, got {value!r}")
    new: Tensor | None = value
    if value is not None and not isinstance(value, Tensor):
        device = None if held is None else held.device
        new = tensor(value, None if held is None or rebinds else held.dtype, device=device)
    if held is None or new is held:
        return new
    if new is None or rebinds or new.shape != held.shape or (new.is_float and not held.is_float):
        held.memory.retire()
        return new
    source = new
    recording(None, held.device, "buffer", lambda recorder: recorder.copy(source.astype(held.dtype), held))
    return held

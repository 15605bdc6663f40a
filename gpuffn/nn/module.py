"""What all layers have: named parameters, a state dict and gradients."""

import secrets
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gpuffn import checks, random
from gpuffn.checks import Array
from gpuffn.errors import ArgumentError, ArgumentTypeError, StateError
from gpuffn.kernels.embedding import record_embedding
from gpuffn.runtime.device import Device, resolve_device
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor, convert, require_device, tensor
from gpuffn.runtime.weight import WeightBuffer, weight


def _unpacked(packed: WeightBuffer) -> Array:
    rows, columns = packed.shape
    step, pieces = max(1, packed.device.span_bytes // 4 // columns), []
    for ids in np.split(np.arange(rows), range(step, rows, step)):
        with CommandRecorder(packed.device) as recorder:
            values = record_embedding(recorder, packed, tensor(ids, "u32", device=packed.device))
        pieces.append(values.numpy())
    return np.concatenate(pieces)


class Module:
    """Parameters start as PyTorch's do, drawn by Threefry from `key`; with none, from a new random key."""

    def __init__(self, key: ArrayLike | None, device: Device | None) -> None:
        self._parameters: dict[str, Tensor | WeightBuffer] = {}
        self.device = resolve_device(device)
        self._key = random.key(secrets.randbits(64)) if key is None else key
        self._saved: Any = None
        self.grads: dict[str, Tensor] = {}
        """After `backward`, in the order of `parameters`."""

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_parameters", ()):
            return self._parameters[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def _add_uniform(self, name: str, shape: tuple[int, ...], fan_in: int) -> None:
        key, bound = random.fold_in(self._key, len(self._parameters)), fan_in**-0.5
        self._parameters[name] = random.uniform(key, shape, -bound, bound, device=self.device)

    def _last_call(self) -> Any:
        if self._saved is None:
            raise StateError(f"{type(self).__name__}.backward needs a forward call first")
        self.parameters()
        return self._saved

    def _trainable(self, name: str) -> Tensor:
        if isinstance(value := self._parameters[name], WeightBuffer):
            raise StateError(f"{name} is packed as {value.dtype}, and only f32 parameters can be trained")
        return value

    def parameters(self) -> list[Tensor]:
        return [self._trainable(name) for name in self._parameters]

    def state_dict(self) -> dict[str, Array]:
        return {
            name: each.numpy() if isinstance(each, Tensor) else _unpacked(each)
            for name, each in self._parameters.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike | WeightBuffer]) -> None:
        """Nothing changes unless all of it fits. A matrix may be a packed weight, which makes the layer forward-only."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(
                f"state_dict must be a mapping from names to arrays, got {type(state_dict).__name__}"
            )
        missing = [name for name in self._parameters if name not in state_dict]
        unexpected = [name for name in state_dict if name not in self._parameters]
        if missing or unexpected:
            raise ArgumentError(
                f"state_dict must have this layer's names, got {missing} missing and {unexpected} unexpected"
            )
        checked: dict[str, Array | WeightBuffer] = {}
        for name, current in self._parameters.items():
            if isinstance(value := state_dict[name], WeightBuffer):
                require_device(name, value.device, self.device)
            checked[name] = value if isinstance(value, WeightBuffer) else convert(name, value, "f32")
            checks.same_shape(name, checked[name].shape, current.shape)
            if isinstance(current, Tensor):
                current.require_values()
        for name, new in checked.items():
            if isinstance(new, WeightBuffer):
                self._parameters[name] = new
            elif isinstance(current := self._parameters[name], Tensor):
                current.write(new)  # in place: optimizers and graphs hold this tensor
            else:
                self._parameters[name] = tensor(new, device=self.device)
        self._saved = None

    def quantize(self, dtype: str) -> Self:
        """Pack the matrices as `dtype`, for the forward pass alone."""
        state = self.state_dict()
        self.load_state_dict(
            {name: weight(each, dtype, device=self.device) if each.ndim == 2 else each for name, each in state.items()}
        )
        return self

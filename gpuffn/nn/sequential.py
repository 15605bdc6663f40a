"""A chain of modules."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, cast

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.operands import Operand
from gpuffn.nn.layer import Layer
from gpuffn.nn.module import Module
from gpuffn.runtime.op import device_of, recording
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor


class Sequential(Module):
    """Calls its modules in order. They are named "0", "1" and so on, or by the keys of one dict of them."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        self._names: list[str] = []
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._add(checks.text("a module's name", name), module)
        else:
            for each in modules:
                self.append(each)

    def _add(self, name: str, module: object) -> None:
        if not callable(module):
            raise ArgumentTypeError(f"Sequential takes modules or functions, got {module!r:.60}")
        if not name or "." in name or hasattr(self, name):
            raise ArgumentError(f"a module's name must be a new one with no dot, got {name!r}")
        setattr(self, name, module)
        self._names.append(name)

    def append(self, module: object) -> Self:
        """Add a module at the end."""
        self._add(str(len(self)), module)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return list(self)[index]

    def __call__(self, input: Operand, *, recorder: CommandRecorder | None = None) -> Tensor:
        def forward(_: CommandRecorder) -> Tensor:
            x: Any = input
            for module in self:
                x = cast(Callable[[Any], Any], module)(x)
            return cast(Tensor, x)

        devices = (module.device for _, module in self.named_modules() if isinstance(module, Layer))
        return recording(recorder, next(devices, None) or device_of([input, self.parameters()]), "sequential", forward)

"""A use is one way of calling a kernel. Its check runs the same shaders on a little data whose answer is known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from gpuffn.runtime.device import Device
from gpuffn.verify.case import Case

T = TypeVar("T")


class Use:
    """A device remembers a use by its hash, so one that is made for each call is compared `by_fields`."""

    def describe(self, device: Device) -> str:
        """Uses with one description run the same shaders, and share a verdict. So it names no size that is a parameter."""
        raise NotImplementedError

    def check(self, device: Device) -> Case:
        """Raises `WrongResultError` if the device gives another answer than NumPy."""
        raise NotImplementedError


@dataclass_transform()
def by_fields(kind: type[T]) -> type[T]:
    """Make a dataclass with a hash. A frozen one takes twice as long to define, and `import gpuffn` defines many."""
    return dataclass(unsafe_hash=True, repr=False)(kind)


class FamilyUse(Use):
    """Any use of a family of kernels. One fixed case, with the usual dtypes and strides, stands for them all."""

    def __init__(self, name: str, case: Callable[[Device], Case]) -> None:
        self.name = name
        self.case = case

    def describe(self, device: Device) -> str:
        return self.name

    def check(self, device: Device) -> Case:
        return self.case(device)


def options_on(**options: object) -> list[str]:
    """The names of the options that are set, for a description."""
    return [name.replace("_", " ") for name, value in options.items() if value]

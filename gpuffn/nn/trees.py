"""Copies of a tree of modules that share its weights."""

from collections.abc import Callable
from typing import Any, TypeVar

from gpuffn.nn.module import Module, dotted

M = TypeVar("M", bound=Module)


class _Rebuilding:
    def __init__(self, change: Callable[[str, Any], Any], shared: tuple[type[Module], ...]) -> None:
        self._change = change
        self._shared = shared
        self._copies: dict[int, Any] = {}

    def visit(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self.visit(f"{name}.{key}", item) for key, item in value.items()}
        if kind is list or kind is tuple:
            return kind(self.visit(f"{name}.{index}", item) for index, item in enumerate(value))
        if not isinstance(value, Module) or isinstance(value, self._shared):
            return self._change(name, value)
        if id(value) not in self._copies:
            copy = object.__new__(kind)
            for attribute, child in vars(value).items():
                vars(copy)[attribute] = self.visit(dotted(name, attribute), child)
            self._copies[id(value)] = self._change(name, copy)
        return self._copies[id(value)]


def rebuilt(root: M, change: Callable[[str, Any], Any], shared: tuple[type[Module], ...] = ()) -> M:
    """A tree of new modules, in which `change(name, value)` takes the place of each module and each other attribute.

    It meets them in the order in which they were set, and a module after its children. A module that occurs twice is
    copied once, under its first name. Modules of the `shared` classes are not copied.
    """
    copy: M = _Rebuilding(change, shared).visit("", root)
    return copy

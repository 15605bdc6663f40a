"""Bind groups, which take several times as long to make as a dispatch takes to encode."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from gpuffn.runtime.commands import PARAMS_BYTES, Dispatch, Range
from gpuffn.runtime.storage import Storage

_MOST_KEPT = 8192
Key = tuple[object, ...]


def make_bind_group(gpu: Any, layout: Any, parameters: Any, ranges: Sequence[Range]) -> Any:
    """`parameters` is the buffer of parameter slots. A dispatch picks its own by a dynamic offset."""
    resources = [{"buffer": parameters, "offset": 0, "size": PARAMS_BYTES}]
    resources += [{"buffer": each.storage.buffer, "offset": each.offset, "size": each.size} for each in ranges]
    entries = [{"binding": index, "resource": resource} for index, resource in enumerate(resources)]
    return gpu.create_bind_group(layout=layout, entries=entries)


def bind_group_key(dispatch: Dispatch) -> Key:
    key = [dispatch.layout]
    for storage, offset, size, _ in dispatch.ranges:
        key += storage.serial, offset, size
    return tuple(key)


class BindGroups:
    """A cache of recent bind groups. A group keeps its buffers alive, so it is dropped when any of its storages goes."""

    def __init__(self) -> None:
        self._groups: dict[Key, Any] = {}
        self._users: dict[int, tuple[weakref.ref[Storage], list[Key]]] = {}
        """For each storage's serial, a watch on it and the keys that name it."""
        self._added = 0
        self.find = self._groups.get

    def add(self, key: Key, group: Any, ranges: Sequence[Range]) -> None:
        self._added += 1
        if self._added > _MOST_KEPT:
            self._groups.clear()
            self._users.clear()
            self._added = 0
        for each in ranges:
            serial = each.storage.serial
            if serial not in self._users:
                watch = weakref.ref(each.storage, functools.partial(self.forget, serial))
                self._users[serial] = (watch, [])
            _, keys = self._users[serial]
            keys.append(key)
        self._groups[key] = group

    def forget(self, serial: int, watch: object = None) -> None:
        """Drop the groups that use the storage with this serial."""
        _, keys = self._users.pop(serial, (None, ()))
        for key in keys:
            self._groups.pop(key, None)

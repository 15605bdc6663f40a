"""The dry run behind every memory plan: work is recorded on a device that only counts bytes, and never runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from gpuffn.engine.graphs import Graphs
from gpuffn.engine.isolation import isolated
from gpuffn.errors import OutOfMemoryError
from gpuffn.runtime.device import Device
from gpuffn.runtime.host import free_host_bytes


class Rehearsed(Protocol):
    """What has recorded its largest steps, and still holds all that it allocated for them."""

    @property
    def graphs(self) -> Graphs: ...


class Footprint(NamedTuple):
    """In bytes, beside the weights."""

    state: int
    """What lasts from one step to the next."""
    scratch: list[int]
    """The buffers of the intermediates, which all steps share."""

    @property
    def total(self) -> int:
        return self.state + sum(self.scratch)

    @property
    def buffers(self) -> list[int]:
        """The state counts as one."""
        return [*self.scratch, self.state]


def dry_run(device: Device, rehearse: Callable[[], Rehearsed]) -> Footprint:
    before = device.allocated_bytes
    rehearsed = isolated(rehearse)
    scratch = [storage.nbytes for storage in rehearsed.graphs.pool.free]
    return Footprint(device.allocated_bytes - before - sum(scratch), scratch)


def readable(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if nbytes >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes:,} bytes"


def in_gigabytes(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items())


@contextlib.contextmanager
def room_for(device: Device, nbytes: int, estimate: str, advice: str, host: int = 0) -> Iterator[None]:
    """Refuse, with the estimate, what is known not to fit, and what the driver will not allocate in this block.

    `host` is needed in the host's memory, beside `nbytes`.
    """
    try:
        if host and host > (free_on_host := free_host_bytes(0)):
            raise OutOfMemoryError(f"The host has room for {free_on_host / 1e9:,.2f} GB more")
        free = device.free_bytes
        if free is not None and nbytes + host > free:
            raise OutOfMemoryError(f"{device.info.name} has room for {free / 1e9:,.2f} GB more")
        yield
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{estimate}. {error}. {advice}") from error

"""The dry run behind every memory plan: work is recorded on a device that only counts bytes, and never runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

from gpuffn.engine.graphs import Graphs
from gpuffn.engine.isolation import isolated
from gpuffn.errors import OutOfMemoryError
from gpuffn.runtime.device import Device


class Rehearsed(Protocol):
    """What has recorded its largest steps, and still holds all that it allocated for them."""

    graphs: Graphs


class Footprint(NamedTuple):
    """In bytes, beside the weights."""

    state: int
    """What lasts from one step to the next."""
    scratch: list[int]
    """The buffers of the intermediates, which all steps share."""

    @property
    def total(self) -> int:
        return self.state + sum(self.scratch)


def dry_run(device: Device, rehearse: Callable[[], Rehearsed]) -> Footprint:
    before = device.allocated_bytes
    rehearsed = isolated(rehearse)
    scratch = [storage.nbytes for storage in rehearsed.graphs.pool.free]
    return Footprint(device.allocated_bytes - before - sum(scratch), scratch)


def in_gigabytes(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items())


@contextlib.contextmanager
def room_for(device: Device, nbytes: int, estimate: str, advice: str) -> Iterator[None]:
    """Refuse, with the estimate, what is known not to fit, and what the driver will not allocate in this block."""
    try:
        free = device.free_bytes
        if free is not None and nbytes > free:
            raise OutOfMemoryError(f"{device.info.name} has room for {free / 1e9:,.2f} GB more")
        yield
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{estimate}. {error}. {advice}") from error

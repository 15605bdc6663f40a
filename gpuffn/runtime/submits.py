"""From a list of commands to submits of bounded work, and from those to passes and copies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpuffn.runtime.backends.base import Backend
from gpuffn.runtime.commands import BUS_BYTE_COST, Command, Copy, Dispatch
from gpuffn.runtime.pass_counter import PassCounter
from gpuffn.runtime.passes import ComputePass, Launch

LEAST_COST = 1 << 20
"""Every command costs something however small it is, so a very long chain is cut too."""
# Metal makes two command buffers of each pass, and loses the device at 4,096 that have not been submitted.
MAX_PASSES = 512


class BufferCopy(NamedTuple):
    """The arguments of `copy_buffer_to_buffer`."""

    source: Any
    source_offset: int
    destination: Any
    destination_offset: int
    size: int

    @classmethod
    def of(cls, copy: Copy) -> "BufferCopy":
        source = copy.source
        destination = copy.destination
        return cls(source.storage.buffer, source.offset, destination.storage.buffer, destination.offset, source.size)


PassOrCopy = ComputePass | BufferCopy


def cost_of(command: Command) -> int:
    if type(command) is Dispatch:
        return command.cost if command.cost > LEAST_COST else LEAST_COST
    if type(command) is Copy and command.source.storage.on_host:
        return max(LEAST_COST, BUS_BYTE_COST * command.source.size)
    return LEAST_COST


def cut(commands: Iterable[Command], work_budget: int, is_timed: bool = False) -> Iterator[list[Command]]:
    """The commands of each submit. There is at least one. Timed dispatches have a pass each."""
    piece: list[Command] = []
    work = 0
    parts = 0
    for command in commands:
        cost = cost_of(command)
        if piece and (work + cost > work_budget or parts == MAX_PASSES):
            yield piece
            piece = []
            work = 0
            parts = 0
        if is_timed or not piece or isinstance(command, Copy) or isinstance(piece[-1], Copy):
            parts += 1
        work += cost
        piece.append(command)
    yield piece


def in_passes(backend: Backend, bound: Iterable[Launch | BufferCopy]) -> list[PassOrCopy]:
    """Group the launches into passes. Neighbouring launches share one."""
    parts: list[PassOrCopy] = []
    launches = None
    for each in bound:
        if isinstance(each, BufferCopy):
            parts.append(each)
            launches = None
        elif launches is None:
            compute_pass = ComputePass(backend, each, None)
            parts.append(compute_pass)
            launches = compute_pass.launches
        else:
            launches.append(each)
    return parts


def encode(encoder: Any, parts: Sequence[PassOrCopy], counter: PassCounter | None = None) -> int:
    """Add the passes and copies to an encoder. Returns the number of passes that add to `counter`."""
    passes = 0
    for part in parts:
        if isinstance(part, BufferCopy):
            encoder.copy_buffer_to_buffer(*part)
        elif part.encode(encoder, counter):
            passes += 1
    return passes

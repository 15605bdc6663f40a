"""Making one dispatch of a chain of elementwise ops."""

from collections.abc import Sequence

from gpuffn.runtime.commands import Command
from gpuffn.runtime.device import Device


def fused(device: Device, commands: Sequence[Command]) -> list[Command]:
    """Commands with the same effect on every tensor that is still held."""
    return list(commands)

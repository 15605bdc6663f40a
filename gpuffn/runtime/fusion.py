"""Making one dispatch of a chain of elementwise ops. What was decided for a recording serves all that are like it."""

import itertools
from collections.abc import Sequence
from typing import Any

from gpuffn.runtime.commands import Command, Copy, Dispatch, Range
from gpuffn.runtime.device import Device
from gpuffn.runtime.fusion_outline import Chain, Outline, Plan

_MOST_REMEMBERED = 1 << 15  # commands, in all the outlines of a device together


class _Plans:
    def __init__(self) -> None:
        self.by_outline: dict[Outline, Plan] = {}
        self._commands = 0

    def add(self, outline: Outline, plan: Plan) -> None:
        if self._commands > _MOST_REMEMBERED:
            self.by_outline.clear()
            self._commands = 0
        self.by_outline[outline] = plan
        self._commands += len(outline.kinds)


def _outline(device: Device, commands: Sequence[Command]) -> tuple[Outline, list[Range]]:
    kinds: list[Any] = []
    ranges: list[Range] = []
    for command in commands:
        if isinstance(command, Dispatch):
            kinds.append(command.formula or len(command.ranges))
            ranges += command.ranges
        elif isinstance(command, Copy):
            kinds.append("copy")
            ranges += command.source, command.destination
        else:
            kinds.append("raw")
    storages, offsets, sizes, owners = zip(*ranges, strict=True)
    # Every eager backward pass comes through here, so the loops over ranges are left to `map`.
    first_positions: dict[object, int] = {id(None): -1}
    held = [owner is None or owner() is not None or storage.is_exposed for storage, _, _, owner in ranges]
    outline = Outline(
        work_budget=device.work_budget,
        family=device.capabilities.family,
        kinds=tuple(kinds),
        storages=tuple(map(first_positions.setdefault, storages, itertools.count())),
        owners=tuple(map(first_positions.setdefault, map(id, owners), itertools.count())),
        offsets=offsets,
        sizes=sizes,
        held=tuple(held),
    )
    return outline, ranges


def _plan(device: Device, outline: Outline) -> Plan:
    plans = device.cache.get(_Plans) or device.cache.setdefault(_Plans, _Plans())
    plan: Plan | None = plans.by_outline.get(outline)
    if plan is None:
        from gpuffn.runtime.fusion_plan import planned  # A program that fuses nothing is spared this import.

        plan = planned(device, outline)
        plans.add(outline, plan)
    return plan


def _dispatch(chain: Chain, commands: Sequence[Any], ranges: Sequence[Range]) -> Dispatch:
    bound = [Range(ranges[at].storage, offset, size, ranges[at].owner) for at, offset, size in chain.ranges]
    params = b"".join([commands[at].params[:length] for at, length in chain.numbers]) + chain.params
    return Dispatch(chain.label, chain.pipeline, chain.layout, tuple(bound), params, chain.grid, chain.cost)


def fused(device: Device, commands: Sequence[Command]) -> list[Command]:
    """Commands with the same effect on every tensor that is still held."""
    if len(commands) < 2:
        return list(commands)
    formulas = [each for each in commands if isinstance(each, Dispatch) and each.formula]
    is_lone_op = len(formulas) == 1 and Copy not in map(type, commands)
    if not formulas or is_lone_op:
        return list(commands)
    outline, ranges = _outline(device, commands)
    plan = _plan(device, outline)
    return [commands[each] if isinstance(each, int) else _dispatch(each, commands, ranges) for each in plan]

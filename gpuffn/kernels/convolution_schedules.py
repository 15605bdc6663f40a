"""Which shader runs a convolution's product, and with what geometry. Costs are rough counts of instructions."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuffn.formats.format import RUN
from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.schedules import choose_schedule
from gpuffn.runtime.device import Device

MOST_TERMS = 1 << 15  # summed by one invocation, under the drivers' loop cap
TILED_TEMPLATE = {"products": (("windows",),), "gated": False}
NARROW_FEATURES = (4, 8, 16)
SOFTWARE_TEMPLATE = {"size": 8, "features": 32, "pixels": 7, "taps": 4}

_TILED_SIZE = 256  # In a smaller workgroup each invocation has more pixels than it has registers for.
_TILED_COST = 2  # of a multiply-add

_DIRECT_SIZE = 64
_DIRECT_COST = 24  # of a multiply-add
_DIRECT_PIXELS = 9  # They share the work of finding a tap. The gradient of a 3 × 3 filter has just as many.
_SOLO_DIRECT_PIXELS = 4
_LEAST_DIRECT_TERMS = 32  # worth an invocation of their own
_LEAST_SOLO_DIRECT_TERMS = 64
_BUSY_INVOCATIONS = 1024  # of the direct kernel, for each workgroup that a tiled product needs

_SOFTWARE_COST = 1  # of a multiply-add
_SOFTWARE_WORKGROUPS = 32  # keep a CPU's cores busy
_LEAST_SOFTWARE_TERMS = 256  # worth a workgroup of their own

_NARROW_SIZE = 64  # invocations, and taps in a run
_NARROW_HANDICAP = 1.3  # It reads each window more often than the tiled kernel does.
_MOST_NARROW_FEATURES = 32  # Up to here, a tile has too few features to repay copying its windows.
_TEAM_BITS = range(2, 7)  # A team has from 4 invocations to all 64.
_WINDOW_COST = 8  # of reading one value
_PLACE_COST = 60  # of finding a pixel or a tap
_REDUCE_COST = 2000  # An invocation runs this many instructions in the time of one more dispatch.


class Sizes(NamedTuple):
    """Each group multiplies [features, taps] by [taps, pixels]."""

    groups: int
    features: int
    pixels: int
    taps: int

    @property
    def results(self) -> int:
        return self.groups * self.features * self.pixels

    def tiles(self, features: int, pixels: int) -> int:
        return self.groups * groups(self.features, features) * groups(self.pixels, pixels)


class Launch(NamedTuple):
    shader: str
    template: Mapping[str, object]
    workgroups: int
    splits: int
    cost: int
    team_bits: int = 0
    """A team of the narrow kernel has 2 ** team_bits invocations."""


def _splits(device: Device, sizes: Sizes, wanted: int) -> int:
    """Enough for the loop cap, and no more than fit one binding."""
    most = max(1, device.span_bytes // 4 // sizes.results)
    return min(most, max(wanted, groups(sizes.taps, MOST_TERMS)))


def tiled_launch(device: Device, sizes: Sizes) -> Launch:
    problem = Problem(sizes.features, sizes.groups * sizes.pixels, sizes.taps, ("f32",), gated=False)
    schedule = choose_schedule(device, problem, "tiled", {"WORKGROUP_SIZE": _TILED_SIZE})
    tiles = sizes.tiles(schedule.group_tokens, schedule.group_rows)
    splits = _splits(device, sizes, schedule.splits)
    cost = _TILED_COST * tiles * schedule.group_tokens * schedule.group_rows * RUN * groups(sizes.taps, RUN)
    return Launch("tiled", {**schedule.template, **TILED_TEMPLATE}, tiles * splits, splits, cost)


def direct_launch(device: Device, sizes: Sizes) -> Launch:
    family = family_of(device)
    pixels = _DIRECT_PIXELS if family.cooperative else _SOLO_DIRECT_PIXELS
    least_terms = _LEAST_DIRECT_TERMS if family.cooperative else _LEAST_SOLO_DIRECT_TERMS
    invocations = sizes.tiles(1, pixels)
    busy = _BUSY_INVOCATIONS * family.busy_workgroups
    splits = _splits(device, sizes, min(sizes.taps // least_terms, groups(busy, invocations)))
    cost = _DIRECT_COST * sizes.results * sizes.taps
    return Launch("direct", {"pixels": pixels}, groups(invocations * splits, _DIRECT_SIZE), splits, cost)


def software_launch(device: Device, sizes: Sizes) -> Launch:
    features = SOFTWARE_TEMPLATE["features"]
    pixels = SOFTWARE_TEMPLATE["size"] * SOFTWARE_TEMPLATE["pixels"]
    tiles = sizes.tiles(features, pixels)
    splits = _splits(device, sizes, min(sizes.taps // _LEAST_SOFTWARE_TERMS, groups(_SOFTWARE_WORKGROUPS, tiles)))
    cost = _SOFTWARE_COST * tiles * features * pixels * sizes.taps
    return Launch("software", SOFTWARE_TEMPLATE, tiles * splits, splits, cost)


def _narrow_geometry(sizes: Sizes, features: int, team_bits: int, splits: int) -> Launch:
    teams = _NARROW_SIZE >> team_bits
    taps = groups(sizes.taps, splits)
    multiplying = 4 * groups(taps, 4 * teams) * 2 * (features + _WINDOW_COST)
    loading = groups(taps, _NARROW_SIZE) * (_PLACE_COST + 4 * features)
    storing = 4 * (_PLACE_COST + features)
    workgroups = sizes.tiles(features, 2 << team_bits) * splits
    cost = int(_NARROW_HANDICAP * workgroups * _NARROW_SIZE * (multiplying + loading + storing))
    return Launch("narrow", {"features": features}, workgroups, splits, cost, team_bits)


def narrow_launch(device: Device, sizes: Sizes) -> Launch:
    """Smaller teams and split sums both fill more of the GPU, and both add work."""
    busy = 2 * family_of(device).busy_workgroups

    def duration(launch: Launch) -> float:
        reducing = _REDUCE_COST if launch.splits > 1 else 0
        return launch.cost / _NARROW_SIZE / min(busy, launch.workgroups) + reducing

    features = min(NARROW_FEATURES, key=lambda count: groups(sizes.features, count) * (count + _WINDOW_COST))
    runs = groups(sizes.taps, _NARROW_SIZE)
    launches = []
    for team_bits in _TEAM_BITS:
        own_runs = max(1, runs * sizes.tiles(features, 2 << team_bits) // (2 * busy))
        for wanted in (1, groups(runs, own_runs)):
            launches.append(_narrow_geometry(sizes, features, team_bits, _splits(device, sizes, wanted)))
    return min(launches, key=duration)


def choose_launch(device: Device, sizes: Sizes) -> Launch:
    """The cheapest kernel, with its sums split until they fill the GPU."""
    family = family_of(device)
    direct = direct_launch(device, sizes)
    if family.cooperative:
        launches = [narrow_launch(device, sizes), direct]
        tiled = tiled_launch(device, sizes)
        if sizes.features > _MOST_NARROW_FEATURES and tiled.workgroups >= family.busy_workgroups:
            launches.insert(0, tiled)
    else:
        launches = [software_launch(device, sizes), direct]
    return min(launches, key=lambda launch: launch.cost)

"""The loop over time inside one kernel, for a GPU and a recurrent matrix that one workgroup can get through quickly."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuffn.kernels.families import family_of
from gpuffn.kernels.operands import groups
from gpuffn.kernels.rnn.recurrence import Recurrence, cell_kernels
from gpuffn.runtime.bindings import Read, Weights, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder

_MOST_TURNS = 20  # a step of more takes longer than a dispatch that has the whole GPU
_MOST_REREAD = 1 << 23  # weights a step, by all the workgroups together, for the same reason
_LEAST_STEPS = 3  # fewer do not repay arranging the weights
_LOOP_ITERATIONS = 60_000  # some drivers stop after 65,535 in all
_LEAST_STEP_WORK = 1 << 16  # a step's waits take a core about as long as this many multiply-adds

ARRANGE = builtin(
    "rnn/arrange.wgsl",
    {"weight": Weights(), "arranged": Write(quads=True)},
    dict.fromkeys(["rows", "columns", "direction"], "u32"),
)
PERSISTENT = cell_kernels(
    "rnn/persistent.wgsl", {"arranged": Read(quads=True), "timetable": Read("u32", quads=True)}, ["step_count", "turns"]
)


class Shares(NamedTuple):
    """How a workgroup shares out the matrix. See shaders/rnn/shares.wgsl."""

    row_lanes: int
    slices: int
    turns: int
    kept_turns: int
    """The turns whose weights stay in registers. The others' are read again at every step."""

    @property
    def workgroup_size(self) -> int:
        return self.row_lanes * self.slices

    @property
    def weights(self) -> int:
        """The size of an arranged matrix."""
        return 16 * self.turns * self.workgroup_size

    @property
    def workgroup_bytes(self) -> int:
        return 16 * self.slices * (self.row_lanes + self.turns)


def share_out(shape: tuple[int, int], invocations: int, kept_turns: int) -> Shares:
    """Among the fewest invocations that keep the whole matrix, or else among as many as there may be."""
    rows, columns = shape
    row_lanes = groups(rows, 4)
    quads = groups(columns, 4)
    turns = max(kept_turns, groups(quads, invocations // row_lanes))
    slices = max(groups(quads, turns), groups(min(shape), row_lanes))  # each hidden unit needs an invocation
    return Shares(row_lanes, slices, turns, kept_turns)


def fitting_shares(device: Device, recurrence: Recurrence) -> Shares | None:
    """None where a dispatch for each step is the better schedule, or the only one."""
    family = family_of(device)
    layout = recurrence.layout
    largest = min(
        family.recurrent_invocations,
        device.limits["max-compute-invocations-per-workgroup"],
        device.limits["max-compute-workgroup-size-x"],
    )
    if not family.cooperative or len(layout.steps) <= _LEAST_STEPS or recurrence.size > largest:
        return None
    if not recurrence.matrices_fit or recurrence.room < 3 * layout.batch:
        return None

    shares = share_out(recurrence.matrices[0].shape, largest, family.recurrent_weights // 16)
    reread = 16 * (shares.turns - shares.kept_turns) * shares.workgroup_size * layout.batch * layout.directions
    is_quick = shares.turns <= _MOST_TURNS and reread <= _MOST_REREAD
    fits = shares.workgroup_size <= largest and shares.workgroup_bytes <= device.capabilities.workgroup_bytes
    return shares if is_quick and fits and 4 * layout.directions * shares.weights <= device.span_bytes else None


def _step_cost(device: Device, shares: Shares, workgroups: int) -> int:
    """Too few workgroups to fill the GPU take as long as enough would."""
    return max(shares.weights, _LEAST_STEP_WORK) * max(workgroups, family_of(device).busy_workgroups)


def _stretches(device: Device, recurrence: Recurrence, shares: Shares) -> Iterator[range]:
    """The steps of each dispatch, in the order of time: as many as the loop cap, a submit and the bindings allow."""
    steps = recurrence.layout.steps
    iterations = 3 + shares.slices + shares.turns - shares.kept_turns  # of a step. An inner loop costs one extra.
    first = recurrence.first_step
    while first < len(steps):
        widest = steps[max(0, first - 1)].sequences
        affordable = device.work_budget // _step_cost(device, shares, widest * recurrence.layout.directions)
        bindable = min(recurrence.room // widest - 2, device.span_bytes // 16)
        count = max(1, min(_LOOP_ITERATIONS // iterations, affordable, bindable, len(steps) - first))
        yield range(first, first + count)
        first += count


def record_persistent(recorder: CommandRecorder, recurrence: Recurrence, shares: Shares) -> None:
    layout = recurrence.layout
    arranged = recorder.empty((layout.directions, shares.weights))
    for direction, matrix in enumerate(recurrence.matrices):
        rows, columns = matrix.shape
        ARRANGE.record(
            recorder,
            groups(shares.turns * shares.workgroup_size, 64),
            label="recurrent_weights",
            template={"shares": shares},
            weight=matrix.rows(0, rows),
            arranged=arranged,
            rows=rows,
            columns=columns,
            direction=direction,
        )

    stretches = list(_stretches(recorder.device, recurrence, shares))
    for stretch in reversed(stretches) if recurrence.is_backward else stretches:
        earliest = layout.steps[stretch[0]]
        workgroups = earliest.sequences * layout.directions
        PERSISTENT[recurrence.is_backward].record(
            recorder,
            workgroups,
            label=recurrence.label,
            template=recurrence.template | {"shares": shares, "size": recurrence.size},
            cost=len(stretch) * _step_cost(recorder.device, shares, workgroups),
            arranged=arranged,
            timetable=layout.timetable.span(4 * stretch.start, len(stretch), 4),
            step_count=len(stretch),
            turns=shares.turns,
            **recurrence.arguments(recurrence.touched(earliest, layout.steps[stretch[-1]])),
        )

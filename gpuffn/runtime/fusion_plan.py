"""Choosing the chains of a recording. A chain runs in the place of its last op, and the others are put off until then."""

from collections import defaultdict

from gpuffn.runtime.device import Device
from gpuffn.runtime.formula_kernel import dispatch_for, formula_cost
from gpuffn.runtime.formulas import Formula, Operand, Step, View, fewest_axes
from gpuffn.runtime.fusion_flow import WINDOW, DataFlow, Node, Use
from gpuffn.runtime.fusion_outline import Chain, Outline, Plan
from gpuffn.runtime.pipelines import free_bindings
from gpuffn.runtime.tensor import DTYPES
from gpuffn.runtime.traversal import NARROW

_MOST_STEPS = 32  # A longer shader saves little more, and is slow to compile.
_MOST_BINDINGS = 16


class _Group:
    """The ops that can be put off until `last`. It grows backwards, so it knows who reads each result."""

    def __init__(self, flow: DataFlow, last: Node) -> None:
        assert last.formula
        self._flow = flow
        self._last = last
        self.count = last.formula.count
        self.members = {last: True}
        """The ops from the last to the first, each with whether its result is stored."""
        self.overwritten: set[Use] = set()
        """The inputs that are gone by then, so the ops that compute them must be in the chain too."""
        self._passed: dict[int, list[Use]] = defaultdict(list)
        """By storage, the uses of the commands that will run before the chain."""

    def pass_over(self, node: Node) -> None:
        for use in node.uses:
            self._passed[use.storage].append(use)

    def take(self, node: Node) -> bool:
        """Make an op a member, if it can be put off. Returns whether it could."""
        assert node.formula
        *inputs, result = node.uses
        passed = [use for use in self._passed[result.storage] if use.overlaps(result)]
        if any(use.owner == result.owner for use in passed):
            return False  # A command that runs before the chain needs the result.
        is_stored = result.is_held or self._flow.may_be_used_after(result, self._last)
        is_handed_over = False
        for use in self._flow.uses_between(result, self._last):
            if use.node not in self.members:
                is_stored = True
            elif use.producer is node:
                is_handed_over = True
            elif not use.writes and use.producer not in self.members:
                return False  # An invocation would need the results of others.
        is_stored = is_stored or not is_handed_over
        if is_stored and passed:
            return False  # Another tensor has the storage by then.
        if node.formula.count != self.count and (is_stored or not node.is_uniform):
            return False  # Of an op of another size, a chain can compute only one value for all.
        for read in inputs:
            if any(use.writes and use.overlaps(read) for use in self._passed[read.storage]):
                self.overwritten.add(read)
        self.members[node] = is_stored
        return True


class _Bindings:
    """A chain's bindings: one for each distinct view."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._positions: dict[object, int] = {}
        self.uses: list[Use] = []
        self.views: list[View] = []

    def position(self, use: Use) -> int:
        assert use.view
        dtype, first, axes = use.view
        if use.view.is_one_value:  # It may be an input of an op of another size.
            axes = fewest_axes([self._count], [0])
        bound_as = dtype if dtype in NARROW else "word"
        key = (use.storage, bound_as, first, axes)
        if key not in self._positions:
            self._positions[key] = len(self.uses)
            self.uses.append(use)
            self.views.append(View(dtype, first - use.offset // DTYPES[dtype].itemsize, axes))
        return self._positions[key]

    def is_alone_in_its_storage(self, position: int) -> bool:
        return sum(use.storage == self.uses[position].storage for use in self.uses) == 1


def _chain(device: Device, group: _Group, nodes: list[Node]) -> Chain | None:
    """The dispatch for these members, which are in the order of the recording, if there can be one."""
    if formula_cost(group.count, len(nodes)) > device.work_budget:
        return None
    step_of = {node: index for index, node in enumerate(nodes)}
    bindings = _Bindings(group.count)
    steps: list[Step] = []
    stores: dict[int, int] = {}
    numbers: list[tuple[int, int]] = []
    number_count = 0
    labels = []
    for node in nodes:
        assert node.formula
        (step,) = node.formula.steps
        operands: list[Operand] = []
        for operand in step.operands:
            if operand.source == "number":
                operands.append(operand._replace(position=number_count + operand.position))
                continue
            read = node.uses[operand.position]
            if read.producer in step_of:
                operands.append(operand._replace(source="step", position=step_of[read.producer]))
            elif read in group.overwritten:
                return None
            else:
                operands.append(operand._replace(position=bindings.position(read)))
        if group.members[node]:
            stores[bindings.position(node.uses[-1])] = len(steps)
        steps.append(step._replace(operands=tuple(operands)))
        if node.formula.numbers:
            numbers.append((node.position, 4 * node.formula.numbers))
            number_count += node.formula.numbers
        labels.append(node.formula.label)

    if len(bindings.views) > min(free_bindings(device), _MOST_BINDINGS):
        return None
    # A buffer that is written cannot be bound again. An input may share it only by having the very same places.
    if not all(map(bindings.is_alone_in_its_storage, stores)):
        return None
    label = "+".join(dict.fromkeys(filter(None, labels))) or "copy"
    formula = Formula(
        label=label,
        count=group.count,
        views=tuple(bindings.views),
        numbers=number_count,
        steps=tuple(steps),
        stores=tuple(stores.items()),
    )
    found = dispatch_for(device, formula)
    if found is None:
        return None
    ranges = tuple((use.position, use.offset, use.size) for use in bindings.uses)
    return Chain(
        label=label,
        pipeline=found.pipeline,
        layout=found.layout,
        ranges=ranges,
        numbers=tuple(numbers),
        params=found.params,
        grid=found.grid,
        cost=found.cost,
    )


def _grown(flow: DataFlow, last: Node, taken: set[Node]) -> _Group:
    group = _Group(flow, last)
    first = last.first_relative()
    for node in reversed(flow.nodes[max(first.position, last.position - WINDOW) : last.position]):
        if node.is_raw or len(group.members) == _MOST_STEPS:
            break
        # An op that a later chain has taken runs after this one, so it is in nobody's way.
        if node in taken:
            continue
        has_joined = node.first_relative() is first and group.take(node)
        if not has_joined:
            group.pass_over(node)
    return group


def planned(device: Device, outline: Outline) -> Plan:
    flow = DataFlow(outline)
    taken: set[Node] = set()
    plan: Plan = []
    for last in reversed(flow.nodes):
        if last in taken:
            continue
        plan.append(last.position)
        if last.first_relative() is last:
            continue
        group = _grown(flow, last, taken)
        nodes = list(reversed(group.members))
        # A longer chain may fit where a shorter one does not, since it has fewer inputs.
        for first in range(len(nodes) - 1):
            if chain := _chain(device, group, nodes[first:]):
                plan[-1] = chain
                taken.update(nodes[first:])
                break
    return plan[::-1]

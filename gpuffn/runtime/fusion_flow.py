"""Which command of a recording reads the result of which."""

import bisect
from collections import defaultdict
from dataclasses import dataclass, field

from gpuffn.runtime.formulas import WGSL_TYPES, Formula, Operand, Step, View, fewest_axes
from gpuffn.runtime.fusion_outline import Outline
from gpuffn.runtime.storage import ALIGNMENT, storage_size
from gpuffn.runtime.tensor import DTYPES

WINDOW = 128
"""A chain's ops lie within so many commands, which bounds the time of the search."""


@dataclass(eq=False, slots=True)
class Use:
    """The bytes that a command reads or writes through one range."""

    node: "Node"
    position: int
    """The index among the outline's ranges."""
    storage: int
    owner: int
    is_held: bool
    offset: int
    size: int
    """`offset` and `size` are the binding's. The bytes that are used lie from `low` up to `high`."""
    low: int
    high: int
    writes: bool
    view: View | None = None
    """An elementwise op's view, which counts from the start of the storage."""
    producer: "Node | None" = None
    """The op that wrote these values, if it can hand each of them over within an invocation."""

    def overlaps(self, other: "Use") -> bool:
        return self.low < other.high and other.low < self.high


@dataclass(eq=False, slots=True)
class Node:
    """A command. If it has a formula, that has one step, and its last use is its result."""

    position: int
    formula: Formula | None = None
    is_raw: bool = False
    uses: list[Use] = field(default_factory=list)
    earlier_relative: "Node | None" = None

    @property
    def is_uniform(self) -> bool:
        """Whether all of its results are one value, as those of a fill or of an op on scalars are."""
        *inputs, _ = self.uses
        return all(use.view and use.view.is_one_value for use in inputs)

    def first_relative(self) -> "Node":
        """Ops are relatives if results are handed over between them, directly or through others."""
        first = self
        while first.earlier_relative:
            first = first.earlier_relative
        if first is not self:
            self.earlier_relative = first
        return first


def _set_view(use: Use, view: View) -> None:
    """Narrow a use to the bytes of `view`, which counts from the start of the range."""
    itemsize = DTYPES[view.dtype].itemsize
    first = use.offset // itemsize + view.first
    reaches = [(size - 1) * stride for size, stride in view.axes]
    use.view = view._replace(first=first)
    use.low = (first + sum(each for each in reaches if each < 0)) * itemsize
    use.high = (first + sum(each for each in reaches if each > 0) + 1) * itemsize


def _can_hand_over(written: Use, read: Use) -> bool:
    if not (written.view and read.view) or written.view.dtype != read.view.dtype:
        return False
    is_dense = all(stride == 1 for _, stride in written.view.axes)
    covers = is_dense and written.low <= read.low and read.high <= written.high
    return written.view == read.view or (covers and written.node.is_uniform)


def _give_formula(copy: Node, written: Use) -> None:
    """A copy of just what an op wrote is an elementwise op too. That is how an in-place operator ends."""
    formula = written.node.formula
    source = copy.uses[0]
    if not (formula and written.view and formula.owns_its_words):
        return
    if (source.low, source.high) != (written.low, -(-written.high // 4) * 4):
        return
    dtype = written.view.dtype
    for use in copy.uses:
        lead = use.offset % ALIGNMENT
        use.offset -= lead
        use.size = storage_size(lead + use.size)
        _set_view(use, View(dtype, lead // DTYPES[dtype].itemsize, fewest_axes([formula.count], [1])))
    step = Step("a", (Operand("a", "view", 0, dtype, WGSL_TYPES[dtype]),), dtype)
    copy.formula = Formula(
        label="", count=formula.count, views=(), numbers=0, steps=(step,), stores=(), owns_its_words=True
    )


class DataFlow:
    def __init__(self, outline: Outline) -> None:
        self.nodes: list[Node] = []
        self.uses_by_owner: dict[int, list[Use]] = defaultdict(list)
        self._outline = outline
        # Where a range names no owner, nothing tells which of a storage's values are meant.
        self._shared = {storage for storage, owner in zip(outline.storages, outline.owners, strict=True) if owner < 0}
        self._range_count = 0
        # The user's own dispatches may read any buffer.
        self._last_raw = max((at for at, kind in enumerate(outline.kinds) if kind == "raw"), default=-1)
        for position, kind in enumerate(outline.kinds):
            node = Node(position, is_raw=kind == "raw")
            if isinstance(kind, Formula):
                node.formula = kind
                for index, view in enumerate(kind.views):
                    _set_view(self._add_use(node, writes=index == len(kind.views) - 1), view)
            elif isinstance(kind, int):
                for _ in range(kind):
                    self._add_use(node, writes=True)  # Nothing tells which bindings it only reads.
            elif kind == "copy":
                source = self._add_use(node, writes=False)
                self._add_use(node, writes=True)
                if written := self._last_write(source):
                    _give_formula(node, written)
            if node.formula:
                self._link(node)
            for use in node.uses:
                self.uses_by_owner[use.owner].append(use)
            self.nodes.append(node)

    def _first_use_after(self, owner: int, node: Node) -> int:
        return bisect.bisect_right(self.uses_by_owner[owner], node.position, key=lambda use: use.node.position)

    def uses_between(self, result: Use, last: Node) -> list[Use]:
        """The uses of a result's bytes, from the next command up to `last`."""
        first = self._first_use_after(result.owner, result.node)
        end = self._first_use_after(result.owner, last)
        return [use for use in self.uses_by_owner[result.owner][first:end] if use.overlaps(result)]

    def may_be_used_after(self, result: Use, last: Node) -> bool:
        """The search gives up after a window of uses, so that a long recording takes no more time for each op."""
        first = self._first_use_after(result.owner, last)
        later = self.uses_by_owner[result.owner][first : first + WINDOW]
        return len(later) == WINDOW or any(use.overlaps(result) for use in later)

    def _add_use(self, node: Node, writes: bool) -> Use:
        outline = self._outline
        at = self._range_count
        self._range_count += 1
        storage = outline.storages[at]
        is_shared = storage in self._shared
        # Owners count up from 0, so a shared storage gets a negative number.
        owner = -1 - storage if is_shared else outline.owners[at]
        is_held = outline.held[at] or is_shared or node.position < self._last_raw
        offset = outline.offsets[at]
        size = outline.sizes[at]
        use = Use(
            node,
            position=at,
            storage=storage,
            owner=owner,
            is_held=is_held,
            offset=offset,
            size=size,
            low=offset,
            high=offset + size,
            writes=writes,
        )
        node.uses.append(use)
        return use

    def _last_write(self, read: Use) -> Use | None:
        for use in reversed(self.uses_by_owner[read.owner]):
            if read.node.position - use.node.position > WINDOW:
                break
            if use.writes and use.overlaps(read):
                return use
        return None

    def _link(self, node: Node) -> None:
        for read in node.uses[:-1]:
            written = self._last_write(read)
            if written and _can_hand_over(written, read):
                read.producer = written.node
                own = node.first_relative()
                other = written.node.first_relative()
                if own.position < other.position:
                    other.earlier_relative = own
                elif own is not other:
                    own.earlier_relative = other

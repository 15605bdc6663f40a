"""A graph of ATen ops as three lists of steps, by how often each must run."""

import enum
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from gpuffn.errors import Error, UnsupportedError
from gpuffn.torch.dtypes import is_double
from gpuffn.torch.lowering import lowering_of
from gpuffn.torch.lowering.table import Call, Lowering, Session
from gpuffn.torch.weights import Weight

Values = dict[Node, Any]
# These only say where PyTorch would put a result, and its dtype is in the graph.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class Stage(enum.IntEnum):
    """What a value depends on, and so when it is computed."""

    WEIGHTS = enum.auto()
    SHAPES = enum.auto()
    INPUTS = enum.auto()


def stages_of(graph: torch.fx.Graph, weights: Collection[Node]) -> dict[Node, Stage]:
    stages: dict[Node, Stage] = {}
    for node in graph.nodes:
        if node.op != "placeholder":
            stages[node] = max((stages[each] for each in node.all_input_nodes), default=Stage.WEIGHTS)
        elif node in weights:
            stages[node] = Stage.WEIGHTS
        else:
            stages[node] = Stage.INPUTS if isinstance(node.meta["val"], torch.Tensor) else Stage.SHAPES
    return stages


def _described(node: Node) -> str:
    """Name an op, and the module that calls it."""
    op = node.meta.get("original_aten", node.target)
    modules = list(node.meta.get("nn_module_stack", {}).values())
    if not modules:
        return f"the op {op}, in the compiled model's own forward"
    path, kind = modules[-1]
    # PyTorch writes a path as the code that reaches it from a local or a global variable.
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", str(path)).removeprefix("self.")
    return f"the op {op}, in the module {name} ({getattr(kind, '__name__', kind)})"


class Step(NamedTuple):
    node: Node
    lowering: Lowering
    keywords: Mapping[str, Any]
    last_uses: Sequence[Node]
    """No later step needs these. Once they are dropped, elementwise ops fuse and their memory is used again."""

    def run(self, values: Values, session: Session) -> None:
        def operand(node: Node) -> Any:
            value = values[node]
            if value is None:
                raise UnsupportedError(
                    f"it needs a result of {_described(node.all_input_nodes[0])}, which gpuffn lacks"
                )
            is_uploaded = isinstance(value, Weight) and not self.lowering.takes_weights
            return value.as_tensor(session.options.device) if is_uploaded else value

        call = Call(self.node, session)
        try:
            values[self.node] = self.lowering.run(
                call, map_arg(self.node.args, operand), map_arg(self.keywords, operand)
            )
        except Error as error:
            raise type(error)(f"gpuffn cannot run {_described(self.node)}: {error}") from error
        for node in self.last_uses:
            del values[node]


def _lowering(node: Node) -> Lowering:
    if is_double(node.meta.get("val")):
        raise UnsupportedError(f"gpuffn has no float64, which is the result of {_described(node)}")
    lowering = lowering_of(node.target)
    if lowering is not None:
        return lowering
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    advice = " It draws random numbers. If that is dropout, call model.eval() first." if is_random else ""
    raise UnsupportedError(f"gpuffn does not have {_described(node)}.{advice}")


def _is_local(node: Node, stages: Mapping[Node, Stage]) -> bool:
    """Whether only the steps of its own stage read it."""
    return all(user.op != "output" and stages[user] == stages[node] for user in node.users)


def steps_by_stage(graph: torch.fx.Graph, stages: Mapping[Node, Stage]) -> dict[Stage, list[Step]]:
    """Making them refuses an op that has no lowering."""
    steps: dict[Stage, list[Step]] = {stage: [] for stage in Stage}
    needed_later: set[Node] = set()
    # The first op that we lack is the one to name.
    lowerings = {node: _lowering(node) for node in graph.nodes if node.op == "call_function"}
    for node in reversed(graph.nodes):
        stage = stages[node]
        if node.op == "call_function":
            last_uses = [each for each in node.all_input_nodes if each not in needed_later and _is_local(each, stages)]
            keywords = {name: value for name, value in node.kwargs.items() if name not in _PLACEMENT}
            steps[stage].append(Step(node, lowerings[node], keywords, last_uses))
        needed_later.update(node.all_input_nodes)
    return {stage: own[::-1] for stage, own in steps.items()}

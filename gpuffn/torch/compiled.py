"""Runs one graph of ATen ops. Each shape of its inputs is recorded once, and then replayed."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

import gpuffn as gf
from gpuffn.engine.isolation import isolated
from gpuffn.torch.dtypes import device_dtype, host_values
from gpuffn.torch.fusions import fuse
from gpuffn.torch.lowering.shapes import memory_order
from gpuffn.torch.lowering.table import Session
from gpuffn.torch.options import Options
from gpuffn.torch.program import Stage, Step, Values, stages_of, steps_by_stage
from gpuffn.torch.weights import Weight, current_weight

MOST_CAPTURES = 8
MOST_CAPTURED_BYTES = 1 << 30
_lock = threading.RLock()


class _Result(NamedTuple):
    """How PyTorch expects one of the graph's results."""

    dtype: torch.dtype
    order: list[int]
    """Its axes, from the outermost in memory to the innermost. Code after the graph may count on that."""

    def to_torch(self, ordered: gf.Tensor) -> torch.Tensor:
        values = torch.from_numpy(np.require(ordered.numpy(), requirements="W")).to(self.dtype)
        return values if self.order == sorted(self.order) else values.permute(*np.argsort(self.order))


class _Capture(NamedTuple):
    graph: gf.Graph
    inputs: list[gf.Tensor | None]
    outputs: list[Any]
    session: Session
    nbytes: int


class _Binding:
    """What a graph keeps for one set of weights: the values that follow from them alone, and its captures."""

    def __init__(self, serials: list[int], constants: Values) -> None:
        self.serials = serials
        self.constants = constants
        self.captures: OrderedDict[tuple[object, ...], _Capture] = OrderedDict()

    def make_room(self) -> None:
        """Drop the captures that were used longest ago, before another is made."""
        captures = self.captures
        while len(captures) >= MOST_CAPTURES or sum(each.nbytes for each in captures.values()) > MOST_CAPTURED_BYTES:
            captures.popitem(last=False)


class CompiledGraph:
    _boxed_call = True
    """PyTorch passes it one list of arguments."""

    def __init__(self, module: torch.fx.GraphModule, weight_indices: Sequence[int], options: Options) -> None:
        self._module = module
        self._options = options
        placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = {index: placeholders[index] for index in weight_indices}
        self._inputs = {index: node for index, node in enumerate(placeholders) if index not in self._weights}
        self._results = [self._result(each) for each in module.graph.output_node().args[0]]
        self._steps: dict[Stage, list[Step]] = {}
        self._without_weights: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @staticmethod
    def _result(output: Any) -> _Result | None:
        example = output.meta["val"] if isinstance(output, Node) else None
        return _Result(example.dtype, memory_order(example)) if isinstance(example, torch.Tensor) else None

    def _make_steps(self) -> dict[Stage, list[Step]]:
        graph = self._module.graph
        weights = set(self._weights.values())
        fuse(graph, weights)
        return steps_by_stage(graph, stages_of(graph, weights))

    def _run_once(self, stage: Stage, values: Values) -> None:
        session = Session(self._options)
        with gf.CommandRecorder(self._options.device, "torch"):
            for step in self._steps[stage]:
                step.run(values, session)
            session.join_checks()
        session.raise_faults()

    def _binding(self, weights: list[Weight]) -> _Binding:
        """It hangs on the first weight, so that a model's memory on the device is freed with the model."""
        bindings = weights[0].dependents if weights else self._without_weights
        serials = [weight.serial for weight in weights]
        if self not in bindings or bindings[self].serials != serials:
            bindings.pop(self, None)
            values: Values = dict(zip(self._weights.values(), weights, strict=True))
            for node in self._module.graph.find_nodes(op="get_attr"):
                constant = getattr(self._module, node.target)
                if isinstance(constant, torch.Tensor):
                    values[node] = gf.tensor(host_values(constant), device=self._options.device)
            self._run_once(Stage.WEIGHTS, values)
            constants = {node: value for node, value in values.items() if not isinstance(value, Weight)}
            bindings[self] = _Binding(serials, constants)
        binding: _Binding = bindings[self]
        return binding

    def _output(self, output: Any, result: _Result | None, values: Values) -> Any:
        value = values[output] if isinstance(output, Node) else output
        if result is None:
            return value
        if value is None:
            raise gf.UnsupportedError(f"gpuffn lacks a result of the op {output.all_input_nodes[0].target}")
        if isinstance(value, Weight):
            value = value.as_tensor(self._options.device)
        ordered = gf.permute_dims(value, tuple(result.order))
        return ordered if ordered.is_contiguous else ordered.astype(ordered.dtype)

    def _capture(self, values: Values, inputs: list[Any]) -> _Capture:
        device = self._options.device
        before = device.allocated_bytes
        buffers: list[gf.Tensor | None] = []
        for node, value in zip(self._inputs.values(), inputs, strict=True):
            is_tensor = isinstance(value, torch.Tensor)
            buffers.append(
                gf.zeros(tuple(value.shape), device_dtype(value.dtype), device=device) if is_tensor else None
            )
            values[node] = buffers[-1] if is_tensor else value
        self._run_once(Stage.SHAPES, values)
        session = Session(self._options)
        with gf.CommandRecorder(device, "torch") as recorder:
            for step in self._steps[Stage.INPUTS]:
                step.run(values, session)
            returned = zip(self._module.graph.output_node().args[0], self._results, strict=True)
            outputs = [self._output(output, result, values) for output, result in returned]
            session.join_checks()
            graph = recorder.capture()
        return _Capture(graph, buffers, outputs, session, device.allocated_bytes - before)

    def _run(self, arguments: list[Any]) -> list[Any]:
        # An op that we lack is refused here, where PyTorch neither wraps the error nor hides it.
        self._steps = self._steps or self._make_steps()
        weights = [current_weight(arguments[index]) for index in self._weights]
        binding = self._binding(weights)
        inputs = [arguments[index] for index in self._inputs]
        key = tuple(each.shape if isinstance(each, torch.Tensor) else each for each in inputs)
        if key not in binding.captures:
            binding.make_room()
            values = binding.constants | dict(zip(self._weights.values(), weights, strict=True))
            binding.captures[key] = self._capture(values, inputs)
        binding.captures.move_to_end(key)
        capture = binding.captures[key]

        for buffer, value in zip(capture.inputs, inputs, strict=True):
            if buffer is not None:
                buffer.write(host_values(value))
        capture.graph.replay()
        capture.session.raise_faults()
        returned = zip(capture.outputs, self._results, strict=True)
        return [result.to_torch(output) if result else output for output, result in returned]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        # A capture has one set of buffers, and graphs share their weights, so threads take turns.
        with _lock:
            return isolated(lambda: self._run(arguments))

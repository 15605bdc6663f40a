"""What `torch.compile(model, backend="gpuffn")` calls for each graph that it finds in a model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from gpuffn.errors import UnsupportedError
from gpuffn.torch.compiled import CompiledGraph
from gpuffn.torch.decompositions import decompositions
from gpuffn.torch.options import Options, read_options
from gpuffn.torch.whole_ops import keep_whole

# Without this, PyTorch leaves recurrent layers out of its graphs, and runs them on the CPU.
torch._dynamo.config.allow_rnn = True


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, trained: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        """The result comes in a list, since autograd would take a tensor argument for one that must not be changed."""
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> None:
        raise UnsupportedError(
            "The gpuffn back end is for inference, and has no backward pass. Train the model without it."
        )


def _requires_grad(value: Any) -> bool:
    example = value.meta.get("example_value") if isinstance(value, torch.fx.Node) else None
    return isinstance(example, torch.Tensor) and bool(example.requires_grad)


def _detach_inputs(graph: torch.fx.Graph) -> None:
    """PyTorch then traces no backward pass, and keeps nothing for one."""
    inputs = graph.find_nodes(op="placeholder")
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in filter(_requires_grad, inputs):
        users = list(node.users)
        with graph.inserting_before(body):
            detached = graph.call_method("detach", (node,))
        for user in users:
            user.replace_input_with(node, detached)


def _warn_of_a_break(module: torch.fx.GraphModule) -> None:
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause and cause.graph_break:
        frame = cause.user_stack[-1]
        reason = cause.reason.strip().partition("\n")[0]
        warnings.warn_explicit(
            f"PyTorch cannot compile this line, and runs it itself, on the CPU: {reason}",
            UserWarning,
            frame.filename,
            frame.lineno or 0,
        )


def _lowered(module: torch.fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Sequence[Any]]:
    def compile_aten(aten_module: torch.fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        facts = TracingContext.get().fw_metadata
        # A buffer that the model itself changes, such as a counter or a cache, is an input.
        weights = [index for index in facts.static_input_indices if not facts.input_info[index].mutates_data]
        return CompiledGraph(aten_module, weights, options)

    _detach_inputs(module.graph)
    keep_whole(module.graph)
    module.recompile()
    compiled: Callable[..., Sequence[Any]] = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())(
        module, inputs
    )
    return compiled


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` may have "quantize", "device" and "precision". PyTorch's `mode` changes nothing here."""
    _warn_of_a_break(module)
    trained = [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if _requires_grad(node)]
    have_gradients = [_requires_grad(result) for result in module.graph.output_node().args[0]]
    run = _lowered(module, example_inputs, read_options(options or {}))
    if not (trained and any(have_gradients)):
        return run

    def run_with_no_backward(*inputs: Any) -> list[Any]:
        return [
            _NoBackward.apply(inputs[trained[0]], [result]) if has_gradient else result
            for result, has_gradient in zip(run(*inputs), have_gradients, strict=True)
        ]

    return run_with_no_backward

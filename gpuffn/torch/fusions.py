"""Finds, in a graph of ATen ops, what one of our kernels does in one dispatch."""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from gpuffn.torch.lowering import layers
from gpuffn.torch.own_ops import ops
from gpuffn.torch.program import Stage, stages_of

aten = torch.ops.aten
# The graph changes no tensor in place, so a copy of one can be the tensor itself.
_IDENTITIES = (aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy)
_CASTS = (aten._to_copy, torch.ops.prims.convert_element_type)


def _calls(value: Any, *targets: object) -> bool:
    """A target may be a function, an overload, or an op with all its overloads."""
    if not isinstance(value, Node):
        return False
    return value.target in targets or getattr(value.target, "overloadpacket", None) in targets


def _nodes(graph: Graph, *targets: object) -> list[Node]:
    return [node for node in graph.nodes if _calls(node, *targets)]


def _example(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, Node) else None


def _is_float(value: Any) -> bool:
    return isinstance(_example(value), torch.Tensor) and bool(_example(value).is_floating_point())


def _have_one_shape(first: Any, second: Any) -> bool:
    return _is_float(first) and bool(statically_known_true(sym_eq(_example(first).shape, _example(second).shape)))


def _both_orders(node: Node) -> Iterator[tuple[Any, Any]]:
    """The operands of a sum or a product."""
    if not node.kwargs:
        first, second = node.args
        yield first, second
        yield second, first


def _insert(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: value for key, value in before.meta.items() if key != "val"}
    return node


def _replace(old: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    new = _insert(old, target, *args, **kwargs)
    new.meta = old.meta
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _drop_identities(graph: Graph) -> None:
    """Every float is f32 on the device, so a cast between two of them is nothing either."""
    # A copy may lie otherwise in memory than its source does.
    for node in _nodes(graph, aten.as_strided):
        node.meta["operand"] = _example(node.args[0])
    for node in _nodes(graph, *_IDENTITIES, *_CASTS):
        if _calls(node, *_IDENTITIES) or (_is_float(node) and _is_float(node.args[0])):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in _nodes(graph, aten._assert_tensor_metadata):
        graph.erase_node(node)


def _inverse_rms(value: Any, x: Any) -> float | None:
    """The eps of rsqrt(mean(x²) + eps) over the last axis, if `value` is that."""
    if not (_calls(value, aten.rsqrt) or (_calls(value, aten.pow.Tensor_Scalar) and value.args[1] == -0.5)):
        return None
    total = value.args[0]
    if not _calls(total, aten.add) or total.kwargs or len(total.args) != 2:
        return None
    mean, eps = total.args
    last_axis = ([-1], [_example(x).ndim - 1])
    if not (_calls(mean, aten.mean.dim) and mean.args[1] in last_axis and mean.args[2:] == (True,)):
        return None
    squares = mean.args[0]
    is_of_x = _calls(squares, aten.pow.Tensor_Scalar) and squares.args == (x, 2)
    return eps if is_of_x and isinstance(eps, float) and eps >= 0 else None


def _rms_norm_operands(product: Node) -> tuple[Node, Node, float] | None:
    for weight, normed in _both_orders(product):
        if _is_float(weight) and _is_float(normed) and _calls(normed, aten.mul.Tensor):
            for x, factor in _both_orders(normed):
                eps = _inverse_rms(factor, x) if _is_float(x) else None
                if eps is not None and statically_known_true(sym_eq(_example(weight).shape, _example(x).shape[-1:])):
                    return x, weight, eps
    return None


def _find_rms_norms(graph: Graph) -> None:
    for node in _nodes(graph, aten.mul.Tensor):
        if operands := _rms_norm_operands(node):
            _replace(node, layers.rms_norm, *operands)


def _is_transpose(value: Any) -> bool:
    return _calls(value, aten.permute) and list(value.args[1]) == [1, 0]


def _find_products(graph: Graph, weights: Collection[Node]) -> None:
    """Every product with a weight becomes `layers.linear`, on the weight as a packed one."""

    def operand(before: Node, matrix: Node, transposed: bool) -> Node:
        return _insert(before, layers.packed, matrix, transposed) if matrix in weights else matrix

    for node in _nodes(graph, ops.linear):
        x, weight, *rest = node.args
        bias = rest[0] if rest else node.kwargs.get("bias")
        is_usual = _example(weight).ndim == 2 and (bias is None or _example(bias).shape == _example(weight).shape[:1])
        if is_usual and _is_float(node):
            _replace(node, layers.linear, x, operand(node, weight, False), bias)
    for node in _nodes(graph, aten.mm, aten.addmm):
        operands: tuple[Any, ...] = node.args
        x, matrix = operands[-2:]
        bias = operands[0] if len(operands) == 3 else None
        is_usual = bias is None or _example(bias).shape == _example(matrix).shape[1:]
        # A weight has a row for each output, so a matrix that is not a transpose must be made one.
        needs_transposing = not _is_transpose(matrix)
        weight = matrix if needs_transposing else matrix.args[0]
        if weight in weights and is_usual and _is_float(node) and not node.kwargs:
            _replace(node, layers.linear, x, operand(node, weight, needs_transposing), bias)
    for node in _nodes(graph, aten.embedding):
        table, ids = node.args[:2]
        if table in weights and _is_float(table):
            # A table is quantized only where it is a linear layer's weight too, so that one copy serves both.
            is_tied = any(_calls(user, layers.packed) and user.args[1:] == (False,) for user in table.users)
            _replace(node, aten.embedding.default, _insert(node, layers.packed, table, False, is_tied), ids)


def _is_plain_linear(value: Any) -> bool:
    """Whether it is a product that nothing is fused into yet, and whose result only one op reads."""
    return _calls(value, layers.linear) and not value.kwargs and len(value.users) == 1


def _fuse_activations(graph: Graph) -> None:
    for node in _nodes(graph, aten.silu, aten.gelu, aten.sigmoid):
        product = node.args[0]
        if _is_plain_linear(product):
            activation = node.target.overloadpacket.__name__
            if activation == "gelu" and node.kwargs.get("approximate") != "tanh":
                activation = "gelu_erf"
            _replace(node, layers.linear, *product.args, activation=activation)


def _fuse_gates(graph: Graph) -> None:
    for node in _nodes(graph, aten.mul.Tensor):
        for gate, up in _both_orders(node):
            if not (_calls(gate, layers.linear) and len(gate.users) == 1 and _is_plain_linear(up)):
                continue
            x, gate_weight, gate_bias = gate.args
            up_x, up_weight, up_bias = up.args
            activation = gate.kwargs.get("activation")
            has_no_bias = gate_bias is None and up_bias is None
            if activation in ("silu", "gelu") and x is up_x and has_no_bias and _have_one_shape(gate, up):
                _replace(node, layers.fused_ffn, x, gate_weight, up_weight, activation=activation)
                break


def _fuse_residuals(graph: Graph) -> None:
    for node in _nodes(graph, aten.add.Tensor):
        for product, residual in _both_orders(node):
            if _is_plain_linear(product) and residual is not product and _have_one_shape(residual, product):
                _replace(node, layers.linear, *product.args, residual=residual)
                break


def _fold_norms(graph: Graph) -> None:
    """A norm goes into the products that read it, if nothing else does."""
    for norm in _nodes(graph, layers.rms_norm):
        users = list(norm.users)
        is_input = [user.args[0] is norm and norm not in (*user.args[1:], *user.kwargs.values()) for user in users]
        if all(is_input) and all(_calls(user, layers.linear, layers.fused_ffn) for user in users):
            x, weight, eps = norm.args
            for user in users:
                user.update_arg(0, x)
                user.update_kwarg("norm", (weight, eps))


def _fold_batch_norms(graph: Graph, weights: Collection[Node]) -> None:
    stages = stages_of(graph, weights)
    for result in _nodes(graph, operator.getitem):
        norm, index = result.args
        if not (_calls(norm, aten._native_batch_norm_legit_no_training) and index == 0):
            continue
        convolution, scale, shift, mean, variance, _, eps = norm.args
        if not _calls(convolution, aten.convolution) or len(convolution.users) > 1:
            continue
        x, filters, bias, stride, padding, dilation, is_transposed, *rest = convolution.args
        operands = filters, bias, scale, shift, mean, variance
        if not is_transposed and all(each is None or stages.get(each) is Stage.WEIGHTS for each in operands):
            folded = _insert(result, layers.fold_batch_norm, *operands, eps)
            filters = _insert(result, operator.getitem, folded, 0)
            bias = _insert(result, operator.getitem, folded, 1)
            _replace(result, convolution.target, x, filters, bias, stride, padding, dilation, False, *rest)


def _build_recurrent_layers(graph: Graph) -> None:
    """The layer is a step of its own, which then runs only when its weights change."""
    for node in _nodes(graph, ops.recurrent):
        kind, x, state, weights, *settings = node.args
        layer = _insert(node, layers.recurrent_layer, kind, weights, *settings)
        _replace(node, layers.recurrent, layer, x, state)


def fuse(graph: Graph, weights: Collection[Node]) -> None:
    """Change the graph in place. `weights` are its placeholders that seldom change."""
    _drop_identities(graph)
    _find_rms_norms(graph)
    _find_products(graph, weights)
    _fold_batch_norms(graph, weights)
    _build_recurrent_layers(graph)
    for fusion in (_fuse_activations, _fuse_gates, _fuse_residuals, _fold_norms):
        graph.eliminate_dead_code()
        fusion(graph)
    graph.eliminate_dead_code()

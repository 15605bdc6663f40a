"""Sums of products over named axes: `einsum`, `tensordot` and `vecdot`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.kernels.batched_matmul import suits_dense
from gpuffn.kernels.operands import Operand
from gpuffn.ops.common import checked_axes, checked_axis, operand, tensor_op
from gpuffn.ops.elementwise import result_dtype
from gpuffn.ops.reductions import in_dtype
from gpuffn.runtime.elementwise import WGSL_TYPES
from gpuffn.runtime.tape import track, view_rule
from gpuffn.runtime.tensor import Tensor, contiguous_strides

Label = str | int
"""A letter, or for an axis of the ellipsis its place from the end."""
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a distinct label for each axis."""

    tensor: Tensor
    labels: list[Label]

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def summed(self, kept: Collection[Label]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(self.tensor.sum(axes), [label for label in self.labels if label in kept]) if axes else self

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = [math.prod(self.sizes[label] for label in group) for group in groups]
        return self.tensor.transpose(order).reshape(shape)


def _labels(subscripts: str, ellipsis_axes: int) -> list[Label]:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *(range(-ellipsis_axes, 0) if ellipsis else ()), *after]


def _parsed(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and those of the result's."""
    operands, arrow, result = checks.text("subscripts", subscripts).replace(" ", "").partition("->")
    parts = operands.split(",")
    if not all(_SUBSCRIPTS.fullmatch(part) for part in (*parts, result)):
        raise ArgumentError(f'subscripts must be of letters and "...", as in "...ij,jk->...ik", got {subscripts!r}')
    if len(parts) != len(tensors):
        raise ArgumentError(f"subscripts {subscripts!r} need {len(parts)} operands, got {len(tensors)}")
    inputs = []
    for part, tensor in zip(parts, tensors, strict=True):
        inputs.append(_labels(part, tensor.ndim - len(part.replace("...", ""))))
        if len(inputs[-1]) != tensor.ndim:
            raise ArgumentError(f"the subscripts {part!r} must name each axis of their operand, got {tensor.shape}")
    counts = Counter(itertools.chain(*inputs))
    ellipsis_axes = sum(isinstance(label, int) for label in counts)
    if not arrow:
        result = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    if ellipsis_axes and "..." not in result:
        raise ArgumentError(f'the result must have "..." where the operands do, got {subscripts!r}')
    output = _labels(result, ellipsis_axes)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ArgumentError(f"the result must have distinct letters of the operands, got {subscripts!r}")
    return inputs, output


def _term(tensor: Tensor, labels: list[Label]) -> _Term:
    """A label that is repeated takes the diagonal, as a view."""
    sizes = dict(zip(labels, tensor.shape, strict=True))
    if len(sizes) == len(labels):
        return _Term(tensor, labels)
    if tuple(sizes[label] for label in labels) != tensor.shape:
        raise ArgumentError(f"an operand's axes with the same letter must have one size, got shape {tensor.shape}")

    def merged(strides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sum(step for each, step in zip(labels, strides, strict=True) if each == label) for label in sizes)

    diagonal = tensor.restrided(tuple(sizes.values()), merged(tensor.strides))
    track([tensor], [diagonal], view_rule(tensor.shape, 0, merged(contiguous_strides(tensor.shape))))
    return _Term(diagonal, list(sizes))


def _without_broadcast_axes(terms: Sequence[_Term]) -> list[_Term]:
    """An axis of 1 that stands beside a longer one is dropped, since its operand does not vary along it."""
    sizes: dict[Label, int] = {}
    for term in terms:
        for label, size in term.sizes.items():
            if size != 1 and sizes.setdefault(label, size) != size:
                name = label if isinstance(label, str) else "..."
                raise ArgumentError(f"the axes of {name!r} must broadcast together, got {sizes[label]} and {size}")
    results = []
    for term in terms:
        kept = {label: size for label, size in term.sizes.items() if size == sizes.get(label, 1)}
        results.append(_Term(term.tensor.reshape(list(kept.values())), list(kept)))
    return results


def _contracted(left: _Term, right: _Term, kept: Collection[Label]) -> _Term:
    """The product of two terms, summed over the labels that are not kept."""
    left = left.summed({*kept, *right.labels})
    right = right.summed({*kept, *left.labels})
    batch = [label for label in left.labels if label in right.labels and label in kept]
    depth = [label for label in left.labels if label not in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    leading = [[label] for label in batch]  # joining them might need a copy
    a = left.grouped(*leading, rows, depth)
    b = right.grouped(*leading, depth, columns)
    if not depth:
        product = a * b
    elif not rows and not columns and not suits_dense(a, b):  # `@` would give a long sum to one invocation
        product = (a[..., 0, :] * b[..., 0]).sum(-1)
    else:
        product = a @ b
    labels = [*batch, *rows, *columns]
    sizes = left.sizes | right.sizes
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def _contracted_once(terms: list[_Term], output: Sequence[Label]) -> list[_Term]:
    """Contract the two terms whose product is the smallest."""

    def others(pair: tuple[int, int]) -> list[_Term]:
        return [term for index, term in enumerate(terms) if index not in pair]

    def kept(pair: tuple[int, int]) -> set[Label]:
        return set(output).union(*(term.labels for term in others(pair)))

    def product_size(pair: tuple[int, int]) -> int:
        sizes = terms[pair[0]].sizes | terms[pair[1]].sizes
        return math.prod(sizes[label] for label in kept(pair) & sizes.keys())

    best = min(itertools.combinations(range(len(terms)), 2), key=product_size)
    return [_contracted(terms[best[0]], terms[best[1]], kept(best)), *others(best)]


def _is_one_dense_product(terms: Sequence[_Term], output: Sequence[Label]) -> bool:
    """Such a product reads f16 and bf16 as they are."""
    if len(terms) != 2 or not suits_dense(terms[0].tensor, terms[1].tensor):
        return False
    return set(terms[0].labels) ^ set(terms[1].labels) <= set(output)


def _evaluated(terms: list[_Term], output: Sequence[Label]) -> Tensor:
    """A product of f16 or bf16 is taken in f32, and rounded once."""
    dtype = None
    if len(terms) > 1 and not _is_one_dense_product(terms, output):
        dtype = result_dtype(term.tensor for term in terms)
        terms = [_Term(in_dtype(term.tensor, WGSL_TYPES[dtype]), term.labels) for term in terms]
    while len(terms) > 1:
        terms = _contracted_once(terms, output)
    result = terms[0].summed(output)
    return in_dtype(result.tensor.transpose([result.labels.index(label) for label in output]), dtype)


@tensor_op
def einsum(subscripts: str, *operands: Operand, optimize: object = True) -> Tensor:
    """A sum of products in Einstein's notation, as `np.einsum` has it. It always chooses the order of the products."""
    tensors = [operand(f"operands[{index}]", each) for index, each in enumerate(operands)]
    inputs, output = _parsed(subscripts, tensors)
    terms = [_term(tensor, labels) for tensor, labels in zip(tensors, inputs, strict=True)]
    return _evaluated(_without_broadcast_axes(terms), output)


def _paired_axes(axes: object, a: Tensor, b: Tensor) -> tuple[list[int], list[int]]:
    if not isinstance(axes, Sequence):
        count = checks.integer("axes", axes, 0, min(a.ndim, b.ndim))
        return list(range(a.ndim - count, a.ndim)), list(range(count))
    if len(axes) != 2:
        raise ArgumentTypeError(f"axes must be a count, or the axes of x1 and those of x2, got {axes!r}")
    return checked_axes(axes[0], a.ndim, "axes[0]"), checked_axes(axes[1], b.ndim, "axes[1]")


@tensor_op
def tensordot(x1: Operand, x2: Operand, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The sum of products over x1's last and x2's first `axes` axes, or over a pair of lists of axes."""
    a = operand("x1", x1)
    b = operand("x2", x2)
    a_axes, b_axes = _paired_axes(axes, a, b)
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ArgumentError(f"axes must pair axes of one size, got {axes} for shapes {a.shape} and {b.shape}")
    partners = dict(zip(b_axes, a_axes, strict=True))
    left = _Term(a, list(range(a.ndim)))
    right = _Term(b, [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    return _evaluated([left, right], [label for label in (*left.labels, *right.labels) if label not in a_axes])


def _with_axis_last(x: Tensor, axis: int) -> Tensor:
    axis = checked_axis(axis, x.ndim)
    return x.transpose([*range(axis), *range(axis + 1, x.ndim), axis])


@tensor_op
def vecdot(x1: Operand, x2: Operand, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis. The other axes broadcast."""
    a = _with_axis_last(operand("x1", x1), axis)
    b = _with_axis_last(operand("x2", x2), axis)
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(f"x1 and x2 must have one size along axis {axis}, got {a.shape[-1]} and {b.shape[-1]}")
    return einsum("...i,...i->...", a, b)

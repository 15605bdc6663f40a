"""The one kernel that computes any formula: a single elementwise op, or a fused chain."""

import functools
import math
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.commands import PARAMS_BYTES, Grid
from gpuffn.runtime.declaration import KernelDeclaration, builtin_declaration
from gpuffn.runtime.device import Device
from gpuffn.runtime.formulas import WGSL_TYPES, Formula, Operand, Step
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.traversal import NARROW, TILE, Traversal, traversal

ELEMENT_COST = 64
"""An element's cost, in multiply-adds. Most of it is for moving the element, so each further step adds less."""
_STEP_COST = 16
_WORKGROUP_SIZE = 256
_LIBRARIES = "activations brain_float division exponentials floats half hyperbolic integers math trigonometry"
_AS_STORED = {"f16": "nearest_half({})", "bf16": "bitcast<f32>(brain_float_bits({}) << 16u)"}


class FormulaDispatch(NamedTuple):
    """A formula's dispatch, but for its buffers and its numbers."""

    pipeline: Any
    layout: Any
    params: bytes
    """The parameters that follow the numbers."""
    grid: Grid
    cost: int


@functools.cache
def _kernel(views: int, numbers: int, rank: int) -> KernelDeclaration:
    names = [f"view{index}" for index in range(views)]
    params = [f"number{index}" for index in range(numbers)]
    params += ["zero", "count", "rows", "columns"]
    params += [f"size{axis}" for axis in range(1, rank)]
    params += [f"{name}_stride{axis}" for name in names for axis in range(rank)]
    return builtin_declaration("runtime/elementwise.wgsl", names, params)


@functools.cache
def _library_by_function() -> dict[str, str]:
    libraries = {}
    for name in _LIBRARIES.split():
        file = f"lib/{name}.wgsl"
        text = (SHADERS / file).read_text(encoding="utf-8")
        for function in re.findall(r"^fn (\w+)", text, re.MULTILINE):
            libraries[function] = file
    return libraries


def _libraries_of(code: str) -> tuple[str, ...]:
    """The files with the functions that some code calls. A compiler takes time even over code that is not called."""
    known = _library_by_function()
    return tuple(sorted({known[function] for function in re.findall(r"(\w+)\(", code) if function in known}))


def _reinterpreted(value: str, given: str, wanted: str) -> str:
    return value if given == wanted else f"bitcast<{wanted}>({value})"


def _argument(operand: Operand, value_types: Sequence[str], key: int | None) -> str:
    """WGSL for an operand of a step. With a key, it is hidden from the compiler."""
    own_type = WGSL_TYPES[operand.dtype]
    if operand.source == "number":
        value = f"params.number{operand.position}"
        given = "u32"
    elif operand.source == "view":
        value = f"value{operand.position}"
        given = value_types[operand.position]
    else:
        value = _AS_STORED.get(operand.dtype, "{}").format(f"result{operand.position}")
        given = own_type
    if key is not None:
        value = f"hidden({_reinterpreted(value, given, 'u32')}, {key}u)"
        given = "u32"
    value = _reinterpreted(value, given, own_type)
    return value if own_type == operand.compute_type else f"{operand.compute_type}({value})"


@functools.lru_cache(maxsize=1024)
def _arithmetic(
    steps: tuple[Step, ...], stores: tuple[tuple[int, int], ...], value_types: tuple[str, ...]
) -> dict[str, object]:
    """The template's variables for what is computed."""
    calls = []
    key = 0
    for step in steps:
        arguments = []
        seen = set()
        for operand in step.operands:
            source = operand.source, operand.position
            is_hidden = operand.source == "step" or source in seen
            if is_hidden:
                key += 1
            arguments.append(_argument(operand, value_types, key if is_hidden else None))
            seen.add(source)
        parameters = ", ".join(f"{operand.name}: {operand.compute_type}" for operand in step.operands)
        calls.append((parameters, WGSL_TYPES[step.dtype], step.expression, ", ".join(arguments)))
    read = {operand.position for step in steps for operand in step.operands if operand.source == "view"}
    return {
        "libraries": _libraries_of(" ".join(" ".join(call) for call in calls)),
        "steps": tuple(calls),
        "types": value_types,
        "loads": tuple(sorted(read)),
        "stores": tuple(
            (view, _reinterpreted(f"result{step}", WGSL_TYPES[steps[step].dtype], value_types[view]))
            for view, step in stores
        ),
    }


def _variant(
    formula: Formula, order: Traversal
) -> tuple[KernelDeclaration, tuple[BindingLayout, ...], dict[str, object]]:
    """A formula's kernel, with the layouts of its bindings and its template's variables.

    Values of 32 bits are bound as words, since a result may take the place of an input of another dtype.
    """
    written = {view for view, _ in formula.stores}
    layouts = []
    for index, view in enumerate(formula.views):
        dtype = view.dtype if view.dtype in NARROW else "u32"
        layouts.append(BindingLayout("tensor", dtype, writes=index in written, quads=order.accesses[index] == "quad"))
    value_types = tuple(WGSL_TYPES[layout.dtype] for layout in layouts)
    template = _arithmetic(formula.steps, formula.stores, value_types) | {
        "rank": len(order.shape),
        "accesses": order.accesses,
        "lanes": "xyzw"[: order.width],
        "ragged": order.is_ragged,
    }
    return _kernel(len(layouts), formula.numbers, len(order.shape)), tuple(layouts), template


def formula_cost(count: int, steps: int) -> int:
    return count * (ELEMENT_COST + _STEP_COST * (steps - 1))


def dispatch_for(device: Device, formula: Formula) -> FormulaDispatch | None:
    """Returns None if one dispatch cannot compute the formula, which never happens for a single op."""
    order = traversal(formula, may_tile=device.capabilities.family != "software")
    if order is None:
        return None
    rows, columns = (1, *order.shape)[-2:]
    if "tile" in order.accesses:
        sizes = (*order.shape[:-2], -(-rows // TILE), -(-columns // TILE))
        workgroups = math.prod(sizes)
        count = workgroups
    else:
        sizes = order.shape
        count = formula.count
        workgroups = -(-count // (order.width * _WORKGROUP_SIZE))
    kernel, layouts, template = _variant(formula, order)
    grid = kernel.grid(device, workgroups)
    words = [0, count, rows, columns, *sizes[1:]]
    words += [stride % 2**32 for strides in order.strides for stride in strides]
    words += [view.first for view in formula.views]
    words.append(grid[0])
    if 4 * (formula.numbers + len(words)) > PARAMS_BYTES:
        return None
    program = kernel.program(device, layouts, None, template)
    params = struct.pack(f"<{len(words)}I", *words)
    return FormulaDispatch(
        program.pipeline, program.layout, params, grid, formula_cost(formula.count, len(formula.steps))
    )

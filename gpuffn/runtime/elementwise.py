"""One kernel for every elementwise op, and for copies that WebGPU's own cannot make."""

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any

from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import Kernel, builtin
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.strides import boxes, collapsed, covering, within
from gpuffn.runtime.tensor import Tensor

Number = int | float
WGSL_TYPES = {"f32": "f32", "f16": "f32", "bf16": "f32", "u32": "u32", "i32": "i32", "bool": "u32"}
_NAMES = "abc"
_WORKGROUP_SIZE = 256
_LIBRARIES = "activations division exponentials floats half hyperbolic integers math trigonometry"


@functools.cache
def elementwise_kernel(dtypes: tuple[str | None, ...], output: str, rank: int, quads: bool) -> Kernel:
    """A dtype of None is a number, which comes as a parameter."""
    bindings = {name: Read(dtype, quads) for name, dtype in zip(_NAMES, dtypes, strict=False) if dtype}
    bindings["output"] = Write(output, quads)
    params = ["count", *(f"size{axis}" for axis in range(1, rank))]
    params += [f"{name}_bits" for name, dtype in zip(_NAMES, dtypes, strict=False) if not dtype]
    params += [
        f"{name}_{field}" for name in bindings for field in ("first", *(f"stride{axis}" for axis in range(rank)))
    ]
    return builtin("runtime/elementwise.wgsl", bindings, dict.fromkeys(params, "u32"))


@functools.cache
def _library_by_function() -> dict[str, str]:
    files = [f"lib/{name}.wgsl" for name in _LIBRARIES.split()]
    texts = {file: (SHADERS / file).read_text(encoding="utf-8") for file in files}
    return {function: file for file, text in texts.items() for function in re.findall(r"^fn (\w+)", text, re.MULTILINE)}


@functools.cache
def libraries_of(expression: str) -> tuple[str, ...]:
    """The files with the functions that an expression calls. A compiler takes time even over code that is not called."""
    known = _library_by_function()
    return tuple(sorted({known[function] for function in re.findall(r"(\w+)\(", expression) if function in known}))


def _bits(number: Number) -> int:
    return int(struct.unpack("<I", struct.pack("<f", number))[0]) if isinstance(number, float) else number % 2**32


def _type_of(operand: Tensor | Number) -> str:
    if isinstance(operand, Tensor):
        return WGSL_TYPES[operand.dtype]
    return "f32" if isinstance(operand, float) else "i32" if operand < 2**31 else "u32"


def _moves_in_quads(views: Sequence[Tensor]) -> bool:
    """Along the last axis each is aligned and consecutive, or one value."""
    return views[0].shape[-1] % 4 == 0 and all(
        view.strides[-1] == 0
        or (view.strides[-1] == 1 and not any(each % 4 for each in (view.start, *view.strides[:-1])))
        for view in views
    )


def record_elementwise(
    recorder: CommandRecorder,
    label: str,
    expression: str,
    operands: Sequence[Tensor | Number],
    output: Tensor,
    compute_type: str | None = None,
) -> Tensor:
    """output = `expression`, which is WGSL in `a`, `b` and `c`. Tensors have the output's shape, and any strides.

    The operands are first converted to `compute_type`, if there is one.
    """
    if not output.size:
        return output
    if output.dtype == "bool":
        expression = f"bool({expression})"
    named = dict(zip(_NAMES, operands, strict=False))
    tensors = {name: each for name, each in named.items() if isinstance(each, Tensor)} | {"output": output}
    numbers: dict[str, Any] = {
        f"{name}_bits": _bits(each) for name, each in named.items() if not isinstance(each, Tensor)
    }
    dtypes = tuple(each.dtype if isinstance(each, Tensor) else None for each in operands)
    types = tuple((name, _type_of(each), compute_type or _type_of(each)) for name, each in named.items())
    whole = collapsed(list(tensors.values()))
    pieces = list(boxes(whole, recorder.device.work_budget // 64))
    if len(pieces) == len(whole[0].shape) == 1 and (tail := output.size % 4) and output.size > 4096:
        pieces = [((0, output.size - tail),), ((output.size - tail, tail),)]
    for box in pieces:
        views = whole if len(pieces) == 1 else collapsed([within(view, box) for view in whole])
        if len(views[0].shape) in (3, 5):  # fewer variants to compile
            views = [view.restrided((1, *view.shape), (0, *view.strides)) for view in views]
        quads, shape = _moves_in_quads(views), views[0].shape
        count = views[0].size // (4 if quads else 1)
        arguments: dict[str, Any] = {f"size{axis}": shape[axis] for axis in range(1, len(shape))}
        for name, view in zip(tensors, views, strict=True):
            arguments[name], arguments[f"{name}_first"] = covering(view)
            arguments |= {f"{name}_stride{axis}": stride % 2**32 for axis, stride in enumerate(view.strides)}
        wide = tuple(name for name, view in zip(tensors, views, strict=True) if quads and view.strides[-1])
        template = {
            "expression": expression,
            "libraries": libraries_of(expression),
            "operands": types,
            "result": WGSL_TYPES[output.dtype],
            "rank": len(shape),
            "wide": wide,
        }
        elementwise_kernel(dtypes, output.dtype, len(shape), quads).record(
            recorder,
            -(-count // _WORKGROUP_SIZE),
            label=label,
            cost=64 * views[0].size,
            template=template,
            count=count,
            **numbers,
            **arguments,
        )
    return output

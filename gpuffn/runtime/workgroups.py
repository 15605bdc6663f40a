"""A shader's workgroup size and memory, read from its text. On Vulkan wgpu checks neither once an override is involved."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping

from gpuffn.errors import ArgumentError

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Module:
    """A shader's constants and types. Whatever cannot be worked out counts as nothing, and is left to the driver."""

    def __init__(self, code: str, constants: Mapping[str, float]) -> None:
        self.code = re.sub(r"//.*", "", code)
        self._values = dict(re.findall(r"\b(?:const|override)\s+(\w+)\s*(?::\s*\w+\s*)?=\s*([^;]+);", self.code))
        self._values |= {name: str(int(value)) for name, value in constants.items()}
        self._structs = dict(re.findall(r"\bstruct\s+(\w+)\s*\{([^}]*)\}", self.code))

    def value(self, text: str) -> int | None:
        without_suffixes = re.sub(r"\b(\d+)[ui]\b", r"\1", text.strip())
        try:
            return self._evaluate(ast.parse(without_suffixes, mode="eval").body)
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            return None

    def _evaluate(self, node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._evaluate(node.left), self._evaluate(node.right))
        if isinstance(node, ast.Name):
            value = self.value(self._values[node.id])
            if value is not None:
                return value
        return int(ast.literal_eval(node))

    def layout(self, kind: str) -> tuple[int, int]:
        """A type's size and alignment."""
        kind = kind.strip()
        if match := re.fullmatch(r"array\s*<(.+),([^,]+)>", kind, re.DOTALL):
            size, alignment = self.layout(match[1])
            return _round_up(size, alignment) * (self.value(match[2]) or 0), alignment
        if match := re.match(r"(?:vec|mat(\d)x)(\d)", kind):
            columns, length = match.groups()
            scalar = 2 if re.search(r"h$|f16", kind) else 4
            alignment = scalar * (2 if length == "2" else 4)
            size = int(columns) * alignment if columns else scalar * int(length)
            return size, alignment
        if kind not in self._structs:
            return (2, 2) if kind == "f16" else (4, 4)
        end = 0
        widest = 1
        for member in re.split(r"\w+\s*:", self._structs[kind])[1:]:
            size, alignment = self.layout(member.strip().rstrip(","))
            end = _round_up(end, alignment) + size
            widest = max(widest, alignment)
        return end, widest


def workgroup_width(code: str, constants: Mapping[str, float]) -> int:
    """The size of a workgroup of one axis. It is 1 for any other, and where it cannot be worked out."""
    module = _Module(code, constants)
    found = re.search(r"@workgroup_size\s*\(([^,)]*)\)", module.code)
    return (module.value(found[1]) if found else None) or 1


def check_workgroup(name: str, code: str, constants: Mapping[str, float], limits: Mapping[str, int]) -> None:
    module = _Module(code, constants)
    axes = [limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"]
    most = limits["max-compute-invocations-per-workgroup"]
    for arguments in re.findall(r"@workgroup_size\s*\(([^)]*)\)", module.code):
        values = [module.value(text) for text in arguments.split(",") if text.strip()]
        sizes = [1 if value is None else value for value in values]
        fits_axes = all(size <= limit for size, limit in zip(sizes, axes, strict=False))
        if not (fits_axes and 1 <= math.prod(sizes) <= most):
            raise ArgumentError(f"{name}'s workgroup must have 1 to {most} invocations, within {axes}, got {sizes}")

    used = 0
    for kind in re.findall(r"var\s*<\s*workgroup\s*>\s*\w+\s*:([^;]+);", module.code):
        size, _ = module.layout(kind)
        used += size
    limit = limits["max-compute-workgroup-storage-size"]
    if used > limit:
        raise ArgumentError(f"{name}'s workgroup memory must be at most {limit:,} bytes, got {used:,}")

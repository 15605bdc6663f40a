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


class _Module:
    """What it cannot work out counts as nothing, which leaves the verdict to the driver."""

    def __init__(self, code: str, constants: Mapping[str, float]) -> None:
        self.code = re.sub(r"//.*", "", code)
        self._values = dict(re.findall(r"\b(?:const|override)\s+(\w+)\s*(?::\s*\w+\s*)?=\s*([^;]+);", self.code))
        self._values |= {name: str(int(value)) for name, value in constants.items()}
        self._structs = dict(re.findall(r"\bstruct\s+(\w+)\s*\{([^}]*)\}", self.code))

    def value(self, text: str) -> int | None:
        try:
            return self._evaluate(ast.parse(re.sub(r"\b(\d+)[ui]\b", r"\1", text.strip()), mode="eval").body)
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            return None

    def _evaluate(self, node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._evaluate(node.left), self._evaluate(node.right))
        if isinstance(node, ast.Name) and (value := self.value(self._values[node.id])) is not None:
            return value
        return int(ast.literal_eval(node))

    def layout(self, kind: str) -> tuple[int, int]:
        """A type's size and alignment."""
        kind = kind.strip()
        if match := re.fullmatch(r"array\s*<(.+),([^,]+)>", kind, re.DOTALL):
            size, alignment = self.layout(match[1])
            return (size + -size % alignment) * (self.value(match[2]) or 0), alignment
        if match := re.match(r"(?:vec|mat(\d)x)(\d)", kind):
            scalar = 2 if re.search(r"h$|f16", kind) else 4
            alignment = scalar * (2 if match[2] == "2" else 4)
            return int(match[1]) * alignment if match[1] else scalar * int(match[2]), alignment
        if kind not in self._structs:
            return (2, 2) if kind == "f16" else (4, 4)
        end, widest = 0, 1
        for member in re.split(r"\w+\s*:", self._structs[kind])[1:]:
            size, alignment = self.layout(member.strip().rstrip(","))
            end, widest = end + -end % alignment + size, max(widest, alignment)
        return end, widest


def workgroup_width(code: str, constants: Mapping[str, float]) -> int:
    """The size of a workgroup of one axis. It is 1 for any other, and where it cannot be worked out."""
    module = _Module(code, constants)
    found = re.search(r"@workgroup_size\s*\(([^,)]*)\)", module.code)
    return (module.value(found[1]) if found else None) or 1


def check_workgroup(name: str, code: str, constants: Mapping[str, float], limits: Mapping[str, int]) -> None:
    module = _Module(code, constants)
    for arguments in re.findall(r"@workgroup_size\s*\(([^)]*)\)", module.code):
        sizes = [1 if (size := module.value(text)) is None else size for text in arguments.split(",") if text.strip()]
        axes, most = (
            [limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"],
            limits["max-compute-invocations-per-workgroup"],
        )
        if not 1 <= math.prod(sizes) <= most or any(size > limit for size, limit in zip(sizes, axes, strict=False)):
            raise ArgumentError(f"{name}'s workgroup must have 1 to {most} invocations, within {axes}, got {sizes}")
    used = sum(module.layout(kind)[0] for kind in re.findall(r"var\s*<\s*workgroup\s*>\s*\w+\s*:([^;]+);", module.code))
    if used > (limit := limits["max-compute-workgroup-storage-size"]):
        raise ArgumentError(f"{name}'s workgroup memory must be at most {limit:,} bytes, got {used:,}")

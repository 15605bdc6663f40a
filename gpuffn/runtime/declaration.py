"""A kernel's source and names, from which each of its variants is composed and compiled. It knows of no recording."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError, MissingFileError
from gpuffn.runtime import raw, shaders
from gpuffn.runtime.backends.base import Compiled
from gpuffn.runtime.binding_layout import BindingLayout
from gpuffn.runtime.commands import PARAMS_BYTES, Grid
from gpuffn.runtime.device import Device
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.pipelines import compile_pipeline

Layouts = Mapping[str, BindingLayout | None]
"""The layout of each binding, or None for an optional one that is left out."""
_STRUCT_CODES = {"u32": "I", "i32": "i", "f32": "f"}


class Program(NamedTuple):
    """One compiled variant of a kernel."""

    pipeline: Any
    layout: Any
    packer: struct.Struct
    """It packs the declared parameters, then those of each binding's layout, then the grid's width."""
    kernel: str
    wgsl: str
    constants: Mapping[str, float]


def _variant_key(name: str, values: Mapping[str, object] | None) -> object:
    """1, 1.0 and True are equal, and are different text in a shader. So the key has the values' text too."""
    if not values:
        return None
    items = tuple(values.items())
    try:
        hash(items)
    except TypeError as error:
        raise ArgumentTypeError(f"{name} must have values that cannot change, such as tuples: {error}") from None
    return items, repr(items)


class KernelDeclaration:
    """The half of a `Kernel` that compiles. The runtime's own dispatches, which bind their ranges by hand, need no more."""

    _checked = True
    _is_builtin = False

    def __init__(
        self, name: str, source: str | Path, binding_names: Iterable[str], params: Mapping[str, str], fold_grid: bool
    ) -> None:
        self.name = name
        self._source = source
        self._binding_names = tuple(binding_names)
        self.params = dict(params)
        self.fold_grid = fold_grid

    @functools.cached_property
    def source(self) -> str:
        if not isinstance(self._source, Path):
            return str(self._source)
        try:
            return self._source.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise MissingFileError(f"Cannot read the shader {self._source}: {error}") from error

    def program(
        self,
        device: Device,
        layouts: tuple[BindingLayout | None, ...],
        constants: Mapping[str, float] | None,
        template: Mapping[str, object] | None,
    ) -> Program:
        key = self, layouts, _variant_key("constants", constants), _variant_key("template", template)
        program: Program | None = device.cache.get(key)
        if program is None:
            named = dict(zip(self._binding_names, layouts, strict=True))
            program = self._compile(device, named, constants or {}, template or {})
            device.cache[key] = program
        return program

    def grid(self, device: Device, workgroups: int | Sequence[int]) -> Grid:
        if not self.fold_grid:
            return raw.checked_grid(device, workgroups)
        limit = device.limits["max-compute-workgroups-per-dimension"]
        count = checks.integer("workgroups", workgroups, 0, limit * limit)
        height = max(1, -(-count // limit))
        return -(-count // height), height, 1

    def _all_params(self, layouts: Layouts) -> list[tuple[str, str]]:
        """The name and the type of each parameter, with the generated ones."""
        params = list(self.params.items())
        for name, layout in layouts.items():
            if layout:
                params += [(f"{name}_{field}", "u32") for field in layout.params]
        params.append(("grid_width", "u32"))
        return params

    def compose(self, layouts: Layouts, template: Mapping[str, object], params_space: str = "uniform") -> str:
        """The whole WGSL of one variant."""
        params = self._all_params(layouts)
        names = [name for name, _ in params]
        if len(set(names)) < len(names) or 4 * len(names) > PARAMS_BYTES:
            raise ArgumentError(
                f"params must be at most {PARAMS_BYTES // 4} distinct names with the generated ones, got {names}"
            )
        source = self._source if self._is_builtin else self.source
        return shaders.compose(self.name, source, layouts, dict(params), template, params_space)

    def _compile(
        self, device: Device, layouts: Layouts, constants: Mapping[str, float], template: Mapping[str, object]
    ) -> Program:
        for name, value in constants.items():
            checks.real(f"constants[{name!r}]", int(value) if isinstance(value, bool) else value)
        packer = struct.Struct("<" + "".join(_STRUCT_CODES[kind] for _, kind in self._all_params(layouts)))

        def compose_and_compile() -> Compiled:
            writes = [layout.writes for layout in layouts.values() if layout]
            code = self.compose(layouts, template, device.params_space)
            pipeline, layout = compile_pipeline(device, self.name, self.source, code, writes, constants, self._checked)
            return Compiled(pipeline, layout, code)

        compiled = device.backend.build_pipeline(compose_and_compile)
        return Program(compiled.pipeline, compiled.layout, packer, self.name, compiled.wgsl, dict(constants))


def builtin_declaration(file: str, binding_names: Iterable[str], param_names: Iterable[str]) -> KernelDeclaration:
    """A kernel of the runtime's own, from shaders/. All of its parameters are u32."""
    path = SHADERS / file
    declaration = KernelDeclaration(path.stem, path, binding_names, dict.fromkeys(param_names, "u32"), fold_grid=True)
    declaration._is_builtin = True
    return declaration

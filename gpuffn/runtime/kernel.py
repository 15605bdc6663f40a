"""A kernel is declared once. Its WGSL declarations, bind group layout and parameter bytes all follow from that."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuffn import checks
from gpuffn.errors import ArgumentError, ArgumentTypeError
from gpuffn.runtime.bindings import Binding, Bound, require_binding
from gpuffn.runtime.closure import note_write
from gpuffn.runtime.commands import BYTE_COST, Dispatch
from gpuffn.runtime.declaration import KernelDeclaration, Program
from gpuffn.runtime.device import ALIGNMENT, Device
from gpuffn.runtime.fusion import fused
from gpuffn.runtime.joining import joined_recorder
from gpuffn.runtime.op import device_of, require_recorder
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor, require_tensor

_RESERVED = {"label", "constants", "template", "cost", "device", "params", "use", "bindings"}


class _Scalar(NamedTuple):
    python_type: type
    low: Any
    high: Any


_SCALARS = {
    "u32": _Scalar(int, 0, 2**32 - 1),
    "i32": _Scalar(int, -(2**31), 2**31 - 1),
    "f32": _Scalar(float, -checks.F32_MAX, checks.F32_MAX),
}


class Shader(NamedTuple):
    """What a dispatch runs. Printing it gives the WGSL, with the rest in a comment at the end."""

    label: str
    """The dispatch's label, as in a profile."""
    kernel: str
    wgsl: str
    constants: Mapping[str, float]
    """The values that were given to the text's overrides."""

    def __str__(self) -> str:
        overrides = "".join(f", {name} = {value}" for name, value in self.constants.items())
        return f"{self.wgsl.rstrip()}\n// {self.label}: the kernel {self.kernel}{overrides}\n"


class _Rehearsal(CommandRecorder):
    """A recorder that binds tensors only to learn their layouts, which must not count as reading or writing them."""

    def use(self, name: str, tensor: object, writes: bool) -> None:
        pass


class Kernel(KernelDeclaration):
    """A WGSL compute shader with named bindings and typed parameters.

    `source` is WGSL text, or the path of a file. The shader declares no binding: each name in `bindings` is in scope,
    and each of `params` is a member of `params`. With `fold_grid`, the count of workgroups may be any integer, and
    `group_index(workgroup_id)` numbers them, with a few extra that the shader must ignore.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        bindings: Mapping[str, Binding],
        params: Mapping[str, str] | None = None,
        name: str | None = None,
        fold_grid: bool = False,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ArgumentTypeError(f"source must be WGSL text or a path, got {type(source).__name__}")
        is_text = isinstance(source, str) and ("\n" in source or not source.endswith(".wgsl"))
        text_or_path: str | Path = str(source) if is_text else Path(source).absolute()
        default_name = text_or_path.stem if isinstance(text_or_path, Path) else "kernel"
        self.bindings = {key: require_binding(key, binding) for key, binding in bindings.items()}
        types = {key: checks.choice(f"params[{key!r}]", kind, _SCALARS) for key, kind in (params or {}).items()}
        super().__init__(name or default_name, text_or_path, self.bindings, types, fold_grid)

        names = [*self.bindings, *self.params]
        self._names = frozenset(names)
        for key in names:
            if not (isinstance(key, str) and key.isidentifier()) or key in _RESERVED or names.count(key) > 1:
                raise ArgumentError(
                    f"bindings and params must have distinct names other than {sorted(_RESERVED)}, got {key!r}"
                )

    def record(
        self,
        recorder: CommandRecorder,
        workgroups: int | Sequence[int],
        /,
        *,
        label: str | None = None,
        constants: Mapping[str, float] | None = None,
        template: Mapping[str, object] | None = None,
        cost: int = 0,
        **arguments: Any,
    ) -> None:
        """Record one dispatch. `arguments` are the bindings and parameters, by name.

        `constants` sets WGSL overrides and `template` Jinja variables; each combination compiles once.
        `cost` is the work in multiply-adds, by which long recordings are cut into submits.
        """
        with require_recorder(recorder).atomically():
            device = recorder.device
            grid = self.grid(device, workgroups)
            copies = {} if self._is_builtin else self._copies_of_views(recorder, arguments)
            bound = self._bind(recorder, arguments | copies)
            layout_by_name = {name: each.layout for name, each in bound.items()}
            layouts = tuple(map(layout_by_name.get, self.bindings))
            program = self.program(device, layouts, constants, template)
            values = [self._param(name, arguments) for name in self.params]
            for each in bound.values():
                values += each.params
            params = program.packer.pack(*values, grid[0])
            if all(grid):
                ranges = tuple([each.range for each in bound.values()])
                cost = cost or BYTE_COST * sum(each.size for each in ranges)
                dispatch = Dispatch(label or self.name, program.pipeline, program.layout, ranges, params, grid, cost)
                recorder.commands.append(dispatch)
            if not self._is_builtin:
                for name, copy in copies.items():
                    if bound[name].layout.writes:
                        recorder.move(copy, arguments[name])
                self._note_writes(recorder, bound, arguments)

    def _note_writes(self, recorder: CommandRecorder, bound: Mapping[str, Bound], arguments: Mapping[str, Any]) -> None:
        """Tell the recorder and the tape what a user's kernel writes. For gpuffn's own kernels, their ops do that."""
        written = []
        for name, each in bound.items():
            if not each.layout.writes:
                continue
            tensor = arguments[name]
            # Such a kernel may add to what it finds, so a replay must not start from the sums of the last.
            if each.layout.atomic or joined_recorder():
                recorder.restore_on_replay(tensor.memory)
            note_write(tensor, None)
            written.append(tensor)
        track_without_rule(f"The kernel {self.name}", list(arguments.values()), written)

    def run(self, workgroups: int | Sequence[int], /, *, device: Device | None = None, **arguments: Any) -> None:
        """Record one dispatch, submit it, and return without waiting. In a custom function it joins the open recorder."""
        if joined := joined_recorder():
            self.record(joined, workgroups, **arguments)
            return
        with CommandRecorder(device or device_of(arguments.values()), self.name) as recorder:
            self.record(recorder, workgroups, **arguments)

    def wgsl(
        self, *, device: Device | None = None, template: Mapping[str, object] | None = None, **arguments: Any
    ) -> str:
        """The whole text that is compiled for these bindings and this `template`, also where it has an error.

        It takes the keyword arguments of `run`, so that a call can be pasted in. Parameters and `constants` do not
        change the text, and may be left out. Nothing is run.
        """
        given = {name: value for name, value in arguments.items() if name not in ("label", "constants", "cost")}
        with _Rehearsal(device or device_of(given.values()), self.name) as recorder:
            copies = {} if self._is_builtin else self._copies_of_views(recorder, given)
            bound = self._bind(recorder, given | copies)
            recorder.abort()
        layouts = {name: bound[name].layout if name in bound else None for name in self.bindings}
        return self.compose(layouts, template or {}, recorder.device.params_space)

    @staticmethod
    def used_in(recorder: CommandRecorder) -> list[Shader]:
        """The shaders of the kernels that an open recorder has yet to encode, gpuffn's own too. Each is listed once."""
        require_recorder(recorder).require_open()
        commands = fused(recorder.device, recorder.commands)
        cached = list(recorder.device.cache.values())
        programs = {id(each.pipeline): each for each in cached if isinstance(each, Program)}
        used: dict[tuple[str, int], Shader] = {}
        for command in commands:
            if isinstance(command, Dispatch):
                program = programs[id(command.pipeline)]
                shader = Shader(command.label, program.kernel, program.wgsl, program.constants)
                used[command.label, id(command.pipeline)] = shader
        return list(used.values())

    def _copies_of_views(self, recorder: CommandRecorder, arguments: Mapping[str, object]) -> dict[str, Tensor]:
        """A shader may index a binding directly, and a binding can start only at a multiple of 256 bytes."""
        copies = {}
        for name in self.bindings:
            view = arguments.get(name)
            if isinstance(view, Tensor) and (view.start * view.itemsize % ALIGNMENT or not view.is_contiguous):
                copies[name] = recorder.empty(view.shape, view.dtype)
                recorder.move(require_tensor(name, view, recorder.device, views=True), copies[name])
        return copies

    def _bind(self, recorder: CommandRecorder, arguments: Mapping[str, object]) -> dict[str, Bound]:
        if not self._names.issuperset(arguments):
            unknown = sorted(arguments.keys() - self._names)
            raise ArgumentTypeError(f"{self.name} takes {[*self.bindings, *self.params]}, got {unknown}")
        bound = {}
        for name, binding in self.bindings.items():
            value = arguments.get(name)
            if value is not None:
                bound[name] = binding.bind(name, value, recorder)
            elif not binding.optional:
                raise ArgumentTypeError(f"{self.name} needs the binding {name}, got none")
        for name, written in bound.items():
            if written.layout.writes:
                for other, each in bound.items():
                    if each is not written and each.range.storage is written.range.storage:
                        raise ArgumentError(f"{name} is written, so it must not share memory with {other}")
        return bound

    def _param(self, name: str, arguments: Mapping[str, Any]) -> Any:
        value: Any = arguments.get(name)
        kind = self.params[name]
        expected, low, high = _SCALARS[kind]
        if type(value) is expected and low <= value <= high:  # the checks would take a tenth of an op's host time
            return value
        return checks.real(name, value) if kind == "f32" else checks.integer(name, value, low, high)


def builtin(
    file: str, bindings: Mapping[str, Binding], params: Mapping[str, str] | None = None, checked: bool = True
) -> Kernel:
    """One of gpuffn's own kernels, from shaders/.

    They reach tensors through the accessors alone, which allow for where a view starts. Only one whose indices
    never come from a user's data may go without wgpu's bounds checks and loop counters.
    """
    kernel = Kernel(SHADERS / file, bindings=bindings, params=params, fold_grid=True)
    kernel._checked = checked
    kernel._is_builtin = True
    return kernel

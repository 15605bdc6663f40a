"""Compiling WGSL, with errors in the terms of the kernel's own text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpuffn.errors import ArgumentError, ShaderError
from gpuffn.runtime.backends.common import is_loss
from gpuffn.runtime.commands import PARAMS_BYTES
from gpuffn.runtime.device import Device
from gpuffn.runtime.workgroups import check_workgroup, workgroup_width

_METAL_BINDINGS = 29  # Metal has 31 buffers of all kinds. One holds the parameters, and one the others' sizes.
_OVERRIDE = re.compile(r"^\s*override\s+(\w+)", re.MULTILINE)
_LOCATION = re.compile(r"\S*:(\d+):(\d+)(?=$| error| warning| note)", re.MULTILINE)
_GUTTER = re.compile(r"^ *\d+(?= │)", re.MULTILINE)


def free_bindings(device: Device) -> int:
    """How many tensors a kernel can bind."""
    limit = device.limits.get("max-storage-buffers-per-shader-stage", 8)
    if device.info.backend == "Metal":
        return min(limit, _METAL_BINDINGS)
    return limit - 1 if device.params_space == "storage" else limit


def _layouts(device: Device, writes: tuple[bool, ...]) -> tuple[Any, Any]:
    """Kernels with the same kinds of binding share a layout, and so their bind groups."""
    key = "layout", writes
    if key not in device.cache:
        buffers = [
            {
                "type": "uniform" if device.params_space == "uniform" else "read-only-storage",
                "has_dynamic_offset": True,
                "min_binding_size": PARAMS_BYTES,
            },
            *({"type": "storage" if written else "read-only-storage"} for written in writes),
        ]
        entries = [
            {"binding": index, "visibility": "COMPUTE", "buffer": buffer} for index, buffer in enumerate(buffers)
        ]
        group = device.wgpu.create_bind_group_layout(entries=entries)
        device.cache[key] = group, device.wgpu.create_pipeline_layout(bind_group_layouts=[group])
    group, pipeline = device.cache[key]
    return group, pipeline


def _explain(name: str, source: str, code: str, message: str) -> str:
    """The compiler's message, with the line numbers of the kernel's own source."""
    composed = code.split("\n")
    own = source.splitlines()

    def own_number(number: int) -> int | None:
        """A composed line's number in the source, where template blocks may have moved it. It is None if it is not there."""
        line = composed[number - 1]
        if number <= len(own) and own[number - 1] == line:
            return number
        return own.index(line) + 1 if line in own else None

    def location(match: re.Match[str]) -> str:
        number = own_number(int(match[1]))
        return f"{name}:{number}:{match[2]}" if number else f"generated code:{match[1]}:{match[2]}"

    def gutter(match: re.Match[str]) -> str:
        return str(own_number(int(match[0])) or match[0].strip()).rjust(len(match[0]))

    detail = message.split("Caused by:", 1)[-1].strip()
    return f"{name} does not compile: {_GUTTER.sub(gutter, _LOCATION.sub(location, detail))}"


def compile_pipeline(
    device: Device,
    name: str,
    source: str,
    code: str,
    writes: Sequence[bool],
    constants: Mapping[str, float],
    checked: bool,
) -> tuple[Any, Any]:
    """The pipeline of `code`, which was composed from `source`, and its bind group layout."""
    overrides = _OVERRIDE.findall(code)
    if unknown := sorted(set(constants) - set(overrides)):
        raise ArgumentError(f"constants must be among the overrides of {name}, {overrides}, got {unknown}")
    is_checked = checked or device.checks_every_shader
    key = "pipeline", code, tuple(constants.items()), is_checked  # two variants of a kernel may have one text
    with device.lock, device.guard:
        group, layout = _layouts(device, tuple(writes))
        if key in device.cache:
            return device.cache[key], group
        try:
            module = device.backend.compile(name, code, is_checked, workgroup_width(code, constants))
            check_workgroup(name, code, constants, device.limits)
            stage = {"module": module, "constants": dict(constants)}
            device.cache[key] = device.wgpu.create_compute_pipeline(label=name, layout=layout, compute=stage)
            return device.cache[key], group
        except device.backend.api.GPUValidationError as error:
            if is_loss(error):
                raise
            raise ShaderError(_explain(name, source, code, error.message)) from None

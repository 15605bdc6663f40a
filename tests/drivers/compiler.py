"""Hears what the driver under scripts/mock-gpu says of each pipeline that gpuffn compiles."""

import contextlib
import ctypes
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from gpuffn.runtime.declaration import KernelDeclaration
from gpuffn.runtime.device import Device
from gpuffn.runtime.paths import SHADERS
from gpuffn.runtime.planning import PlanningDevice
from tests.drivers.reports import AmdReport, IntelReport

GPU = os.environ.get("MOCK_GPU")
IS_INTEL = GPU == "tgl"


@dataclass(frozen=True)
class Compiled:
    shader: str
    """Its path within shaders/."""
    options: str
    code: str
    report: AmdReport | IntelReport
    pipeline: object


@contextlib.contextmanager
def _standard_error_to(file):
    """Buffered meanwhile: Intel's compiler writes a few bytes at a time, which would take as long as compiling."""
    libc, buffer, saved = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16), os.dup(2)
    stream = ctypes.c_void_p.in_dll(libc, "stderr")
    os.dup2(file.fileno(), 2)
    libc.setbuffer(stream, buffer, ctypes.c_size_t(len(buffer)))
    try:
        yield
    finally:
        libc.fflush(stream)
        libc.setbuf(stream, None)
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def listening():
    """Gives a list that grows by a `Compiled` for each pipeline. The drivers read their settings once, so enter first."""
    assert GPU, "run this under scripts/mock-gpu"
    compiled, composed = [], []
    compile = KernelDeclaration._compile
    compose = KernelDeclaration.compose
    connect = Device.__init__

    def keep_code(*arguments, **options):
        composed.append(compose(*arguments, **options))
        return composed[-1]

    def keep_report(kernel, device, layouts, *arguments, **options):
        if isinstance(device, PlanningDevice):
            return compile(kernel, device, layouts, *arguments, **options)
        with tempfile.TemporaryFile("w+") as log:
            with _standard_error_to(log):
                program = compile(kernel, device, layouts, *arguments, **options)
            log.seek(0)
            report = (IntelReport if IS_INTEL else AmdReport)(log.read())
        if any(each.pipeline is program.pipeline for each in compiled):
            composed.pop()
            return program
        is_file = isinstance(kernel._source, Path)
        shader = kernel._source.relative_to(SHADERS).as_posix() if is_file else kernel.name
        dtypes = {name: layout.dtype for name, layout in layouts.items() if layout}
        compiled.append(
            Compiled(shader, " ".join(map(str, [dtypes, *arguments])), composed.pop(), report, program.pipeline)
        )
        return program

    def connect_with_subgroups(device, *arguments, **options):
        """The probe's shader does not run here, and schedules must be those that the real GPU would get."""
        with tempfile.TemporaryFile() as log, _standard_error_to(log):  # wgpu compiles shaders of its own
            connect(device, *arguments, **options)
        device.cache["subgroup_size"] = 8 if IS_INTEL else 64

    with (
        tempfile.TemporaryDirectory() as no_tuning,
        mock.patch.dict(
            os.environ,
            RADV_DEBUG="shaderstats,cs,asm,nocache",
            INTEL_DEBUG="cs",
            VK_ENABLE_PIPELINE_CACHE="false",  # A shader that differs from another only in names would get no report.
            GPUFFN_CACHE_DIR=no_tuning,
        ),
        mock.patch.multiple(KernelDeclaration, compose=keep_code, _compile=keep_report),
        mock.patch.object(Device, "__init__", connect_with_subgroups),
    ):
        yield compiled


def compiled_for(command, compiled):
    return next(each for each in compiled if each.pipeline is command.pipeline)

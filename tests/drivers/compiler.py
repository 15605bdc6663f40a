"""Hears what the driver under scripts/mock-gpu says of each pipeline that gpuffn compiles."""

import contextlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from gpuffn.runtime import shaders
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel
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
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def listening():
    """Gives a list that grows by a `Compiled` for each pipeline. The drivers read their settings once, so enter first."""
    assert GPU, "run this under scripts/mock-gpu"
    compiled, composed = [], []
    compile, compose, connect = Kernel._compile, Kernel.compose, Device.__init__

    def keep_code(*arguments, **options):
        composed.append(compose(*arguments, **options))
        return composed[-1]

    def keep_report(kernel, device, *arguments, **options):
        if device.plans_only:
            return compile(kernel, device, *arguments, **options)
        with tempfile.TemporaryFile("w+") as log:
            with _standard_error_to(log):
                program = compile(kernel, device, *arguments, **options)
            log.seek(0)
            report = (IntelReport if IS_INTEL else AmdReport)(log.read())
        shader = Path(kernel._source).relative_to(shaders.SHADERS).as_posix()
        compiled.append(Compiled(shader, " ".join(map(str, arguments[1:])), composed.pop(), report, program.pipeline))
        return program

    def connect_with_subgroups(device, *arguments, **options):
        """The probe's shader does not run here, and schedules must be those that the real GPU would get."""
        with tempfile.TemporaryFile() as log, _standard_error_to(log):  # wgpu compiles shaders of its own
            connect(device, *arguments, **options)
        device.cache["subgroup_size"] = 8 if IS_INTEL else 64

    with (
        tempfile.TemporaryDirectory() as no_tuning,
        mock.patch.dict(
            os.environ, RADV_DEBUG="shaderstats,cs,asm,nocache", INTEL_DEBUG="cs", GPUFFN_CACHE_DIR=no_tuning
        ),
        mock.patch.multiple(Kernel, compose=keep_code, _compile=keep_report),
        mock.patch.object(Device, "__init__", connect_with_subgroups),
    ):
        yield compiled


def compiled_for(command, compiled):
    return next(each for each in compiled if each.pipeline is command.pipeline)

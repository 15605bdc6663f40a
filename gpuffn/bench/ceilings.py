"""The most that an adapter can do from WGSL."""

from dataclasses import dataclass

import numpy as np

from gpuffn.bench.timing import seconds_each, uncacheable_bytes
from gpuffn.kernels.operands import groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import tensor
from gpuffn.verify.case import Case, checked

_WORDS = {"words": Read("u32", quads=True), "sums": Write("u32")}
READ, READ_SOFTWARE = builtin("bench/read.wgsl", _WORDS), builtin("bench/read_software.wgsl", _WORDS)
MULTIPLY_ADD = builtin("bench/multiply_add.wgsl", {"sums": Write()}, {"factor": "f32", "term": "f32", "turns": "u32"})
COPY = builtin("bench/copy.wgsl", {"input": Read(quads=True), "output": Write(quads=True)}, {"quads": "u32"})
_GROUP_WORDS = 1 << 16


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_second: float
    multiply_adds_per_second: float


def read(device: Device, nbytes: int, by_lines: bool = False) -> Case:
    workgroups = max(1, min(nbytes, device.span_bytes) // (4 * _GROUP_WORDS))
    values = np.random.default_rng(0).integers(0, 1000, workgroups * _GROUP_WORDS, np.uint32)
    expected = (
        values.reshape(workgroups, -1)[:, ::16].sum(1) if by_lines else values.reshape(-1, 64, 256, 4).sum((1, 3))
    )
    recorder, repeats = CommandRecorder(device), groups(nbytes, values.nbytes)
    sums = recorder.empty(expected.shape, "u32")
    for _ in range(repeats):
        (READ_SOFTWARE if by_lines else READ).record(recorder, workgroups, words=values, sums=sums)
    return checked(recorder, [(sums, expected)], 0, repeats=repeats, nbytes=values.nbytes)


def multiply_add(device: Device, count: int) -> Case:
    turns, recorder = 256, CommandRecorder(device)
    workgroups = max(1, count // (256 * 128 * turns))
    sums = recorder.empty((workgroups, 256))
    MULTIPLY_ADD.record(recorder, workgroups, sums=sums, factor=1.0, term=0.5, turns=turns)
    expected = np.broadcast_to(16 * np.arange(256) + 120 + 128 * turns * 0.5, sums.shape)
    return checked(recorder, [(sums, expected)], multiply_adds=sums.size * 128 * turns)


def copy(device: Device, count: int) -> Case:
    values, recorder = np.random.default_rng(0).random(count, np.float32), CommandRecorder(device)
    output = recorder.empty(count)
    COPY.record(recorder, groups(count // 4, 256), input=tensor(values, device=device), output=output, quads=count // 4)
    return checked(recorder, [(output, values)], 0, nbytes=8 * count)


def measure_ceilings(device: Device) -> Ceilings:
    nbytes = uncacheable_bytes(device) * (4 if device.info.kind == "discrete" else 1)  # to dwarf the wait's own time
    cases = {"read": read(device, nbytes), "multiply-add": multiply_add(device, device.work_budget // 4)}
    if device.info.is_software:
        cases["read by lines"] = read(device, nbytes, by_lines=True)
    seconds = seconds_each(cases)
    return Ceilings(
        max(case.nbytes / seconds[name] for name, case in cases.items()),
        cases["multiply-add"].multiply_adds / seconds["multiply-add"],
    )

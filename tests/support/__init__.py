import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SPEC_FLOOR = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 64 << 10,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}


def relative_error(got, expected):
    """The largest difference, over the largest expected magnitude."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return np.abs(got - expected).max(initial=0) / max(np.abs(expected).max(initial=0), 1e-30)


def assert_close(got, expected, tolerance=1e-4):
    error = relative_error(got, expected)
    assert error <= tolerance, f"a relative error of {error:.2e}"


def set_family(monkeypatch, device, family, **changes):
    """Give a device the schedules of a family. "hardware" is a GPU's own, or on a software adapter the generic one."""
    own = device.own_capabilities
    if family == "hardware":
        family = "generic" if own.family == "software" else own.family
    monkeypatch.setattr(device, "own_capabilities", own._replace(family=family, **changes))


def use_matrix_units(monkeypatch, device, family="amd"):
    """Skips the test on an adapter that has none. `make test-mesa26` has them."""
    if not device.own_capabilities.matrix_units:
        pytest.skip("the device has no matrix units")
    set_family(monkeypatch, device, family, prefers_matrices=True)


def run_python(*arguments, input=None, timeout=300, **environment):
    """In a process of its own, for what could end one or depends on how it starts."""
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment, "input": input, "timeout": timeout}
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


def run_cli(*arguments, **options):
    return run_python("-m", "gpuffn", *arguments, **options)


def run_cli_with_bars(*arguments):
    """Progress shows from the start, however fast the machine is."""
    program = "from gpuffn import cli, progress; progress._QUIET_SECONDS = -1; cli.main()"
    return run_python("-c", program, *arguments)


def decode_labels(model):
    """The dispatches of one sequence's decode step."""
    with model.engine.runner.graphs.recorder() as recorder:
        model.engine.runner.record(model.engine.runner.shape(1, 1, 1, 1), draws=True)
        labels = recorder.get_stats().op_label_counts
        recorder.abort()
    return labels


def forcing(tokens):
    """A hook under which the model says `tokens`, and then token 0."""
    remaining = iter(tokens)
    return lambda history, logits: np.where(np.arange(len(logits)) == next(remaining, 0), 0, -np.inf)

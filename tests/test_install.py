"""What users install, each in a new environment outside the checkout."""

import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import gpuffn as gf
from tests.support import ROOT, SMOLLM2

pytestmark = pytest.mark.install
MESA_26 = {"VK_ICD_FILENAMES": f"{ROOT}/.cache/mesa26/share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"}
ASK = "env/bin/gpuffn", "run", SMOLLM2, "What is the capital of France?"
COMPILING = """
import sys
sys.path.append(sys.argv[1])
import torch
print(torch.compile(lambda x: (x * 2).sum(), backend="gpuffn")(torch.ones(3)).item())
print(sys.modules["gpuffn"].__file__.startswith(sys.prefix))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command in a folder whose `env` is a new environment."""

    def in_folder(*command, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    in_folder(sys.executable, "-m", "venv", "env")
    return in_folder


def implementation_on_mesa_26(run):
    program = "import json, gpuffn; print(json.dumps(gpuffn.Device().info.webgpu))"
    return json.loads(run("env/bin/python", "-c", program, **MESA_26).stdout)


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_plain_install_answers_on_every_adapter(kind, run, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run("env/bin/pip", "install", package)
    assert implementation_on_mesa_26(run) == "wgpu"
    assert "torch" not in run("env/bin/pip", "freeze").stdout
    for adapter in gf.adapters():
        done = run(*ASK, "--adapter", adapter.name)
        assert "Paris" in done.stdout
        assert adapter.name in done.stderr
    if kind == "wheel":
        # The tests' own PyTorch is lent to the new environment, after that one's own packages.
        borrowed = str(Path(importlib.util.find_spec("torch").origin).parents[1])
        assert run("env/bin/python", "-c", COMPILING, borrowed).stdout.split() == ["6.0", "True"]


def test_the_dawn_extra_answers_through_matrix_units(run):
    run("env/bin/pip", "install", f"{ROOT}[dawn]")
    assert implementation_on_mesa_26(run) == "dawn"
    # On a CPU they are only emulated, and would lose the timing.
    done = run(*ASK, "--profile", "--max-tokens", "8", GPUFFN_MATRIX_UNITS="1", GPUFFN_VERIFY="1", **MESA_26)
    assert "Paris" in done.stdout
    assert "fused_ffn_quantize" in done.stderr
    assert "warning" not in done.stderr

"""What users install, each in a new environment outside the checkout."""

import json
import os
import platform
import subprocess
import sys

import pytest

import gpuffn as gf
from tests.support import ROOT, SMOLLM2

pytestmark = pytest.mark.install
MESA_26 = {"VK_ICD_FILENAMES": f"{ROOT}/.cache/mesa26/share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"}
ASK = "env/bin/gpuffn", "run", SMOLLM2, "What is the capital of France?"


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
    for adapter in gf.adapters():
        done = run(*ASK, "--adapter", adapter.name)
        assert "Paris" in done.stdout
        assert adapter.name in done.stderr


def test_the_dawn_extra_answers_through_matrix_units(run):
    run("env/bin/pip", "install", f"{ROOT}[dawn]")
    assert implementation_on_mesa_26(run) == "dawn"
    # On a CPU they are only emulated, and would lose the timing.
    done = run(*ASK, "--profile", "--max-tokens", "8", GPUFFN_MATRIX_UNITS="1", GPUFFN_VERIFY="1", **MESA_26)
    assert "Paris" in done.stdout
    assert "fused_ffn_quantize" in done.stderr
    assert "warning" not in done.stderr

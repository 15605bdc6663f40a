"""What users install, each in a new environment outside the checkout."""

import os
import subprocess
import sys

import pytest

import gpuffn as gf
from tests.support import ROOT, SMOLLM2


@pytest.mark.install
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_plain_install_answers_on_every_adapter(kind, tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    run(sys.executable, "-m", "venv", "env")
    pip, package = tmp_path / "env/bin/pip", f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(pip, "install", package)
    for adapter in gf.adapters():
        done = run(
            tmp_path / "env/bin/gpuffn", "run", SMOLLM2, "What is the capital of France?", "--adapter", adapter.name
        )
        assert "Paris" in done.stdout
        assert adapter.name in done.stderr

"""Qwen3-30B-A3B's shape with weights in the host's memory, by what AMD's driver asks of its kernel."""

import json
import os
import subprocess

import pytest

from gpuffn.llm.dry_run import readable
from tests.support import ROOT, run_python
from tests.support.qwen3_30b import write_qwen3_30b

pytestmark = pytest.mark.drivers
SMALL_GPU_BYTES = 5 << 28  # The driver rounds a GPU's memory up to a multiple of 256 MiB.
MOST_LAYERS = 7  # The mock kernel has 4 GiB of addresses, for the GPU's memory and the host's together.


@pytest.fixture(scope="module")
def heaps(tmp_path_factory):
    """Runs tests/drivers/heaps.py on some of the model's layers, and returns its report and its messages."""
    folder = tmp_path_factory.mktemp("heaps")
    library = folder / "amdgpu_heaps.so"
    headers = ROOT / ".cache/mock-gpu/usr/include"
    source = ROOT / "tests/drivers/amdgpu_heaps.c"
    flags = "-Wall", "-shared", "-fPIC", f"-I{headers}", f"-I{headers}/libdrm"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)

    def run(layers, *flags, environment=None, **options):
        path = folder / f"{layers}.gguf"
        write_qwen3_30b(path, layers)
        environment = (environment or {}) | {"LD_PRELOAD": f"{library} {os.environ['LD_PRELOAD']}"}
        done = run_python("-m", "tests.drivers.heaps", path, json.dumps(options), *flags, **environment)
        assert done.returncode == 0, done.stderr
        assert "MAPPABLE" not in done.stderr
        report = json.loads(done.stdout)
        assert report["host"] >= report["moved"] > 0
        assert f"{readable(report['moved'])} of its" in done.stderr
        return report

    return run


@pytest.mark.only_on("navi21")
def test_it_keeps_within_gpu_memory(heaps):
    report = heaps(MOST_LAYERS, "--work", gpu_memory="2GB", context=2048)
    # With one more layer the mock is full, and wgpu puts some of the GPU's buffers in the host's blocks.
    assert 1.2e9 < report["own"] <= report["vram"] <= 2e9
    assert (report["graphs"], report["submits"]) == (1, 1)


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("how", ["VRAM_REPORTED", "VRAM_GRANTED"])
def test_a_small_gpu_needs_no_flag(how, heaps):
    """The first driver would accept any amount, and the second tells of its size only by refusing."""
    assert heaps(3, environment={how: str(SMALL_GPU_BYTES)})["vram"] <= SMALL_GPU_BYTES


@pytest.mark.only_on("navi31")
def test_wgpu_stands_in_where_dawn_has_no_host_buffers(heaps):
    report = heaps(2, gpu_memory="1.2GB")
    assert report["webgpu"] == "wgpu"
    assert report["vram"] <= 1.2e9

import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpuffn as gf
from gpuffn.bench.models import RandomLlama, Shape
from gpuffn.runtime.device import Device
from tests.support import llama_cpp, run_python
from tests.support.saved_models import saved_model

HAZARDS = [
    "dead_buffers",
    "mapped_buffers",
    "a_finished_encoder",
    "empty_bindings",
    "a_lost_device",
    "a_lost_device_that_is_first_read",
]
HAZARDS += ["threads", "leaving_with_work_in_flight", *["fork", "ctrl_c_in_a_wait"] * (os.name == "posix")]


@pytest.mark.parametrize("name", HAZARDS)
def test_the_process_survives(name):
    done = run_python("-m", "tests.runtime.hazards", name, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_device_that_the_driver_loses(tmp_path):
    manifests = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if os.name != "posix" or not manifests or not shutil.which("cc"):
        pytest.skip("it needs lavapipe and a C compiler")
    library, manifest = tmp_path / "losing.so", json.loads(manifests[0].read_text())
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("losing_driver.c"), "-o", library], check=True)
    real, manifest["ICD"]["library_path"] = manifest["ICD"]["library_path"], str(library)
    (tmp_path / "losing.json").write_text(json.dumps(manifest))
    environment = {"VK_ICD_FILENAMES": str(tmp_path / "losing.json"), "REAL_DRIVER": real, "GPUFFN_ADAPTER": "vulkan"}
    done = run_python("-m", "tests.runtime.hazards", "a_device_that_the_driver_loses", **environment)
    assert done.returncode == 0, done.stderr[-2000:]


def test_more_memory_than_the_host_has(device, monkeypatch):
    if not device.info.is_software:
        pytest.skip("a GPU's driver reports this itself")
    little = psutil.virtual_memory()._replace(available=(256 + 100) << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    with pytest.raises(gf.OutOfMemoryError, match="do not fit"):
        gf.zeros(30 << 20)
    assert not gf.zeros(1 << 20).numpy().any()


@pytest.mark.parametrize("room", [10**9, None], ids=["known", "found by the driver"])
def test_a_model_that_cannot_fit_is_refused_with_its_estimate(room, device, monkeypatch):
    def allocate(nbytes, *usage):
        raise gf.OutOfMemoryError("no room") if room is None else AssertionError("allocated")

    with (
        monkeypatch.context() as patch,
        pytest.raises(MemoryError, match=r"needs an estimated 4\d\.\d+ GB.*weights 4\d\."),
    ):
        patch.setattr(Device, "free_bytes", room)
        patch.setattr(device, "allocate", allocate)
        gf.load(RandomLlama("70B", Shape(8192, 28672, 80, 64, 8, 128_256, False)))
    assert not gf.zeros(1).numpy().any()


@pytest.mark.parametrize(
    ("declarations", "constants", "words"),
    [
        ("", {"SIZE": 1 << 20}, "invocations"),
        ("", {"SIZE": 0}, "invocations"),
        ("var<workgroup> a: array<array<vec3f, 4096>, SIZE * 2u>;", {}, "got 131,072"),
        ("struct S { a: f32, b: vec4f } const N = 9000u; var<workgroup> a: array<S, N>;", {}, "got 288,000"),
    ],
)
def test_workgroups_over_the_limits(declarations, constants, words):
    source = f"override SIZE: u32 = 1u; {declarations} @compute @workgroup_size(SIZE) fn main() {{ y[0] = 1.0; }}"
    with pytest.raises(gf.ArgumentError, match=words):
        gf.Kernel(source, bindings={"y": gf.Write()}).run(1, y=gf.zeros(1), constants=constants)


def test_memory_stays_flat():
    device = gf.Device()
    model, weight = gf.load(saved_model("llama"), device=device), gf.tensor(np.ones(4096), device=device)

    def usage_after(ops, generations):
        x = weight
        for _ in range(ops):
            x = gf.run_rmsnorm(x, weight)
        for index in range(generations):
            stream = model.stream(f"{index:03}", max_tokens=12, ignore_eos=True)
            next(stream) if index % 2 else list(stream)
        del x, stream
        device.synchronize()
        gc.collect()
        return device.allocated_bytes, psutil.Process().memory_info().rss

    before, after = usage_after(2000, 10), usage_after(10_000, 100)
    assert after[0] == before[0]
    assert after[1] - before[1] < 20e6


def test_4_mib_bindings_and_no_features_give_the_same_logits():
    limited = gf.Device(limits={"max-storage-buffer-binding-size": 4 << 20}, features=())
    full, small = (gf.load(llama_cpp.smollm2_gguf(), context=8192, device=each) for each in (None, limited))
    ids = list(range(1000, 1020))
    expected = full.logits(ids)
    np.testing.assert_allclose(small.logits(ids), expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert small.generate(ids, max_tokens=3).tokens == full.generate(ids, max_tokens=3).tokens

"""Which implementation opens an adapter, and what Dawn must keep of wgpu-native's guarantees."""

import dataclasses
import signal
from pathlib import Path

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.runtime import adapters
from gpuffn.runtime.adapter_info import AdapterInfo, MatrixUnits
from gpuffn.runtime.backends import dawn, dawn_cache
from tests.support import run_python

UNITS = MatrixUnits(16, 16, 16, 32)
DOUBLE = "@compute @workgroup_size(1) fn main() { y[0] = 2.0 * y[0]; }"


def info(name, kind, webgpu, units=None):
    return AdapterInfo(name, "Vulkan", kind, "", {}, frozenset(), object(), webgpu=webgpu, matrix_units=units)


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs of one make with matrix units, an older one without, and an integrated one with them."""
    kinds = [("old", "discrete"), ("new", "discrete"), ("new", "discrete"), ("small", "integrated")]
    lists = {
        "wgpu": [*(info(*each, "wgpu") for each in kinds), info("only wgpu's", "software", "wgpu")],
        "dawn": [info(name, kind, "dawn", None if name == "old" else UNITS) for name, kind in kinds],
    }
    monkeypatch.setattr(adapters, "_adapters_of", lambda webgpu: lists[webgpu])
    monkeypatch.setattr(dawn, "is_installed", lambda: True)
    for name in ("GPUFFN_ADAPTER", "GPUFFN_WEBGPU"):
        monkeypatch.delenv(name, raising=False)
    return lists


@pytest.fixture
def on_dawn(device, tmp_path, monkeypatch):
    if device.info.webgpu != "dawn":
        pytest.skip("the adapter is not Dawn's; `make test-mesa26` has one that is")
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    return tmp_path / "pipelines"


def test_dawn_opens_only_the_adapters_with_matrix_units(machine, monkeypatch):
    expected = [("new", "dawn"), ("new", "dawn"), ("old", "wgpu"), ("small", "dawn"), ("only wgpu's", "wgpu")]
    assert [(each.name, each.webgpu) for each in gf.adapters()] == expected
    assert [each.webgpu for each in adapters.default_adapters()][:2] == ["dawn", "wgpu"]
    monkeypatch.setattr(dawn, "is_installed", lambda: False)
    assert {each.webgpu for each in gf.adapters()} == {"wgpu"}


def test_wgpu_native_is_not_loaded_for_a_gpu_of_dawns(machine):
    del machine["wgpu"]
    assert adapters.choose_adapter(None).webgpu == adapters.choose_adapter("new").webgpu == "dawn"


def test_the_argument_and_the_variable_choose_the_implementation_of_the_same_gpu(machine, monkeypatch):
    assert adapters.choose_adapter(1, "wgpu").wgpu is machine["wgpu"][2].wgpu
    assert adapters.choose_adapter("old", "dawn").webgpu == "dawn"
    with pytest.raises(gf.DeviceError, match="only wgpu's cannot be opened with webgpu='dawn'"):
        gf.Device("only", webgpu="dawn")
    with pytest.raises(gf.ArgumentError, match="webgpu must be"):
        gf.Device(webgpu="none")
    monkeypatch.setenv("GPUFFN_WEBGPU", "wgpu")
    assert gf.adapters() == machine["wgpu"]
    assert adapters.choose_adapter("new", "dawn").wgpu is machine["dawn"][1].wgpu
    monkeypatch.setenv("GPUFFN_WEBGPU", "other")
    with pytest.raises(gf.ArgumentError, match=r"\$GPUFFN_WEBGPU must be"):
        gf.adapters()


def test_asking_for_dawn_without_the_extra_names_it(monkeypatch):
    monkeypatch.setattr(dawn, "is_installed", lambda: False)
    with pytest.raises(gf.DeviceError, match="extra 'dawn'"):
        adapters._adapters_of.__wrapped__("dawn")


def test_the_matrix_variant_needs_matrix_units(device):
    with pytest.raises(gf.ArgumentError, match="needs matrix units"):
        gf.run_linear([1.0], [[1.0]], variant="matrix", device=gf.Device(features=()))


def test_finding_adapters_prints_nothing_and_a_damaged_cache_folder_stops_nothing(tmp_path):
    program = "import gpuffn as gf; gf.adapters(); print(gf.run_linear([2.0], [[3.0]]).item())"
    for _ in range(2):
        done = run_python("-c", program, GPUFFN_CACHE_DIR=str(tmp_path))
        assert (done.stdout, done.returncode) == ("6.0\n", 0), done.stderr
        assert "Warning" not in done.stderr
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_both_work_in_one_process(on_dawn, device):
    other = gf.Device(device.info, webgpu="wgpu")
    assert (other.info.webgpu, other.info.name) == ("wgpu", device.info.name)
    assert [(gf.tensor([3.0], device=each) * 2).item() for each in (other, device)] == [6, 6]
    assert dataclasses.replace(other.info, webgpu="dawn") != other.info


def doubled():
    gf.Kernel(DOUBLE, bindings={"y": gf.Write()}).run(1, y=(y := gf.tensor([4.0], device=gf.Device())))
    return y.item()


def test_pipelines_are_kept_on_disk(on_dawn, monkeypatch):
    assert doubled() == 8
    kept = {path: path.stat().st_mtime_ns for path in on_dawn.iterdir()}
    assert kept
    assert doubled() == 8
    assert {path: path.stat().st_mtime_ns for path in on_dawn.iterdir()} == kept


def test_ctrl_c_inside_the_pipeline_cache_is_raised_and_the_next_call_works(on_dawn, monkeypatch):
    assert gf.Device()  # so that the work budget's shader is not the one that is interrupted
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dawn_cache, "replace_file", lambda *_: patch.undo() or signal.raise_signal(signal.SIGINT))
        doubled()
    assert doubled() == 8


def test_a_users_kernel_cannot_write_outside_its_tensor(monkeypatch):
    monkeypatch.delenv("GPUFFN_CHECKED_SHADERS")
    whole = gf.zeros(256, device=gf.Device())
    source = "@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) i: u32) { y[64u + i] = 1.0; }"
    gf.Kernel(source, bindings={"y": gf.Write()}).run(1, y=whole[:64])
    assert not np.any(whole.numpy()[64:])


def test_a_users_kernel_has_subgroups_with_no_directive(device):
    if "subgroup" not in device.features:
        pytest.skip("the device has no subgroups")
    source = """@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) {
        if i < 2u { y[i] = subgroupAdd(1.0); }
    }"""
    gf.Kernel(source, bindings={"y": gf.Write()}).run(1, y=(y := gf.zeros(2)))
    assert y.numpy().tolist() == [2, 2]

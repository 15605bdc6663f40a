import asyncio
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.runtime.adapters import _runtime_folder
from tests.support import run_python


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (np.arange(24.0).reshape(2, 3, 4)[:, ::2, ::-1], "f32"),
        (np.arange(7, dtype=np.float16), "f16"),
        (np.arange(6, dtype=">f4").reshape(2, 3).T, "f32"),
        ([-(2**31), 5], "i32"),
        (np.array([2**32 - 1], np.uint64), "u32"),
        (2.5, "f32"),
        (np.zeros((0, 3)), "f32"),
    ],
)
def test_round_trip(source, dtype):
    tensor = gf.tensor(source)
    assert (tensor.dtype, tensor.shape) == (dtype, tuple(np.shape(source)))
    for values in (tensor.numpy(), np.asarray(tensor), asyncio.run(tensor.numpy_async())):
        assert np.array_equal(values, np.asarray(source))


def test_a_pytorch_tensor():
    torch = pytest.importorskip("torch", reason="test-windows has no PyTorch")
    test_round_trip(torch.arange(6.0).reshape(2, 3).T, "f32")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gf.tensor([1.0], "f64"), "dtype must be one of"),
        (lambda: gf.tensor([2**31]), "from -2147483648 to 2147483647"),
        (lambda: gf.tensor([-1], "u32"), "from 0 to"),
        (lambda: gf.tensor([0.5], "i32"), "integers"),
        (lambda: gf.tensor([[1], [1, 2]]), "array of numbers"),
        (lambda: gf.tensor([1j]), "real numbers"),
        (lambda: gf.zeros(3).write([1, 2]), r"shape \(3,\), got \(2,\)"),
        (lambda: gf.zeros(6).reshape(4, -1), "6 elements"),
        (lambda: gf.zeros(1 << 40), "limit"),
        (lambda: gf.Device("no such adapter"), "0: "),
        (lambda: gf.Device(99), "adapter must be"),
        (lambda: gf.Device(limits={"max-nonsense": 1}), "limits"),
        (lambda: gf.Device(limits={"max-buffer-size": 1 << 60}), "max-buffer-size"),
        (lambda: gf.Device(features=["subgroups"]), "features must be among"),
    ],
)
def test_errors(call, words):
    with pytest.raises(gf.Error, match=words):
        call()


def test_memory_goes_with_the_last_reference():
    device = gf.Device()
    tensor, weight = gf.zeros(1000, device=device), gf.weight(np.ones((8, 512)), "q4_k", device=device)
    view = tensor.reshape(10, -1)
    assert device.allocated_bytes == 4000 + 8 * 2 * 144
    del tensor, weight
    assert device.allocated_bytes == 4000
    del view
    assert device.allocated_bytes == 0


def test_adapter_choice(monkeypatch):
    adapters = gf.adapters()
    assert adapters == sorted(adapters, key=lambda info: info.is_software)
    assert gf.Device(adapters[-1].name.upper()).info == gf.Device(len(adapters) - 1).info == adapters[-1]
    monkeypatch.setenv("GPUFFN_ADAPTER", adapters[-1].name.lower())
    assert gf.Device().info == adapters[-1]
    assert gf.Device(0, features=()).features == frozenset()


def test_importing_loads_little():
    script = "import sys, gpuffn; print(*sys.modules)"
    loaded = set(run_python("-c", script).stdout.split())
    assert "gpuffn" in loaded
    assert not loaded & {"tokenizers", "huggingface_hub", "fastapi", "ray", "torch", "wgpu.backends.wgpu_native"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a runtime folder")
def test_drivers_get_a_runtime_folder_that_they_can_write(monkeypatch):
    """Mesa 26 crashes without one as it lists its adapter."""
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    with _runtime_folder():
        (file := Path(os.environ["XDG_RUNTIME_DIR"], "memory")).touch()
    assert not file.parent.exists()
    assert "XDG_RUNTIME_DIR" not in os.environ

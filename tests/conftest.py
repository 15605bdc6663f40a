import collections
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gpuffn as gf
from gpuffn.runtime import device as device_module
from gpuffn.runtime.declaration import KernelDeclaration
from gpuffn.runtime.known_calls import KnownCalls
from gpuffn.runtime.paths import SHADERS
from tests.support import SPEC_FLOOR, portability, set_family

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["GPUFFN_CACHE_DIR"] = tempfile.mkdtemp()  # tuning on this machine must not choose what is tested
os.environ.setdefault("GPUFFN_VERIFY", "0")  # no schedule may hide behind another; tests/llm/test_verify.py turns it on
os.environ.setdefault("GPUFFN_MATRIX_UNITS", "0")  # nor may a timing choose; `set_family` turns them on
os.environ.setdefault("GPUFFN_CHECKED_SHADERS", "1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--floor", action="store_true", help="run on a device with the spec's lowest limits and no feature"
    )
    parser.addoption("--no-tint", action="store_true", help="where wgpudawn is not installed")
    parser.addoption("--webgpu", help="fail unless the device is opened through this implementation")
    parser.addoption("--subgroup-size", type=int, help="fail unless the device has this subgroup size")
    parser.addoption("--part", help="K/N: of each test that has many cases, run only the K-th of N parts")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--part"):
        return
    part, parts = map(int, config.getoption("--part").split("/"))
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for test, own in cases.items():
        if len(own) > 2 * parts:
            # In their own order, every N-th case might have the same value of one parameter.
            random.Random(test).shuffle(own)
            left_out |= set(own) - set(own[part - 1 :: parts])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """The default device. With no adapter this raises, so tests fail and do not skip."""
    from gpuffn.runtime.probes import subgroup_size

    if request.config.getoption("--floor"):
        device_module._default = gf.Device(limits=SPEC_FLOOR, features=())
    if wanted := request.config.getoption("--subgroup-size"):
        assert subgroup_size(gf.default_device()) == wanted
    if wanted := request.config.getoption("--webgpu"):
        assert gf.default_device().info.webgpu == wanted
    return gf.default_device()


@pytest.fixture(scope="session", autouse=True)
def every_shader_is_portable(request):
    """Whatever any test compiles of gpuffn's own shaders also goes through Tint and the text rules."""
    compose = KernelDeclaration.compose

    def checked(self, *arguments):
        code = compose(self, *arguments)
        if isinstance(self._source, Path) and self._source.is_relative_to(SHADERS):
            portability.check(code, tint=not request.config.getoption("--no-tint"))
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelDeclaration, "compose", checked)
        yield


@pytest.fixture(scope="session", autouse=True)
def gpuffn_never_tests_a_tensors_truth():
    """It would wait for the GPU, where `is None` was meant."""
    truth = gf.Tensor.__bool__

    def checked(self):
        assert not sys._getframe(1).f_globals["__name__"].startswith("gpuffn")
        return truth(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gf.Tensor, "__bool__", checked)
        yield


@pytest.fixture(autouse=True)
def nothing_is_left_of_earlier_tests(device):
    """Their traces would outlast what they patched, and their waiting ops would count among this test's submits."""
    device.known_calls = KnownCalls()
    with device.lock:
        device.queue.flush()


@pytest.fixture(params=["software", "hardware"])
def schedules(request, device, monkeypatch):
    """Runs a test under the schedules of each kind of adapter."""
    set_family(monkeypatch, device, request.param)
    return request.param


@pytest.fixture(scope="session")
def small_device():
    return gf.Device(limits={"max-storage-buffer-binding-size": 64 << 10}, features=())


@pytest.fixture
def rng():
    return np.random.default_rng(1701)

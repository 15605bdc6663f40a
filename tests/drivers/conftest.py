"""`make test-drivers` keeps tests/conftest.py out, so that the shaders compile as they do for users."""

import os

import pytest

import gpuffn as gf
from tests.drivers.compiler import GPU, IS_INTEL, listening


@pytest.fixture(scope="package")
def compiled():
    assert "GPUFFN_CHECKED_SHADERS" not in os.environ, "the bounds are for the shaders that users get"
    with listening() as pipelines:
        yield pipelines


@pytest.fixture(scope="package")
def device(compiled):
    device = gf.Device()
    assert ("Iris" if IS_INTEL else "RADV") in device.info.name
    assert device.info.webgpu == ("dawn" if GPU == "navi31" else "wgpu")
    return device


def runs_here(item):
    if marker := item.get_closest_marker("only_on"):
        return GPU in marker.args
    return True


def pytest_collection_modifyitems(config, items):
    if GPU:
        config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
        items[:] = filter(runs_here, items)

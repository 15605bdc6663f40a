"""`make test-drivers` keeps tests/conftest.py out, so that the shaders compile as they do for users."""

import os

import pytest

import gpuffn as gf
from tests.drivers.compiler import IS_INTEL, listening


@pytest.fixture(scope="package")
def compiled():
    assert "GPUFFN_CHECKED_SHADERS" not in os.environ, "the bounds are for the shaders that users get"
    with listening() as pipelines:
        yield pipelines


@pytest.fixture(scope="package")
def device(compiled):
    device = gf.Device()
    assert ("Iris" if IS_INTEL else "RADV") in device.info.name
    return device


def pytest_collection_modifyitems(config, items):
    if IS_INTEL:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("amd")])
        items[:] = [item for item in items if not item.get_closest_marker("amd")]

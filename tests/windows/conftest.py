"""`make test-windows` keeps tests/conftest.py out of this folder, so that the shaders compile as they do for users."""

import sys

import pytest


@pytest.fixture(scope="package", autouse=True)
def as_a_windows_user(tmp_path_factory):
    assert sys.platform == "win32", "run this with scripts/windows-python"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFFN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("GPUFFN_CHECKED_SHADERS", "PYTHONUTF8", "PYTHONIOENCODING"):
            patch.delenv(name, raising=False)
        yield

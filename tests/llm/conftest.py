import functools
import shutil

import pytest

import gpuffn as gf
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) gives a folder, which must not be changed, and the transformers model in it."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, tiny_model(name, folder)

    return make


@pytest.fixture
def folder(tiny, tmp_path):
    """A tiny Llama to change."""
    return shutil.copytree(tiny("llama")[0], tmp_path / "model")


@pytest.fixture
def model(tiny):
    return gf.load(tiny("llama")[0])

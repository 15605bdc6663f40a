import functools
import importlib
import pkgutil

import pytest

from tests.support import towers

_MODULES = [importlib.import_module(f"{towers.__name__}.{each.name}") for each in pkgutil.iter_modules(towers.__path__)]
FAMILY_OF = {variant: module for module in _MODULES for variant in getattr(module, "VARIANTS", ())}


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing(variant) gives a folder, which must not be changed, and its oracle."""

    @functools.cache
    def make(variant):
        folder = tmp_path_factory.mktemp(variant)
        return folder, FAMILY_OF[variant].build(variant, folder)

    return make

"""Every elementwise op's expression and slopes through FXC. A refusal raises a ShaderError."""

import pytest

import gpuffn as gf
from tests.support import set_family
from tests.support.expressions import record_every_expression
from tests.support.traversals import run_every_traversal
from tests.windows.test_fxc import device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


def test_every_expression(device, watched):  # noqa: F811
    with gf.CommandRecorder(device) as recorder:
        record_every_expression(recorder)
    assert watched.accepted
    assert not watched.refused


def test_every_traversal(device, watched, monkeypatch):  # noqa: F811
    set_family(monkeypatch, device, "hardware")
    run_every_traversal(device)
    assert watched.accepted
    assert not watched.refused

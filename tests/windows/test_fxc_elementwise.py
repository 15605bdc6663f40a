"""Every elementwise op's expression and slopes through FXC. A refusal raises a ShaderError."""

import pytest

import gpuffn as gf
from tests.support.expressions import record_every_expression
from tests.windows.test_fxc import device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


def test_every_expression(device, watched):  # noqa: F811
    with gf.CommandRecorder(device) as recorder:
        record_every_expression(recorder)
    assert watched.accepted
    assert not watched.refused

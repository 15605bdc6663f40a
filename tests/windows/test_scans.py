"""Scans, sorts and searches through FXC, with the expressions that their ops give the elementwise kernel."""

import pytest

import gpuffn as gf
from tests.support import set_family
from tests.support.long_axes import record_long_axes
from tests.windows.test_fxc import compiling, device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


@pytest.mark.parametrize("dtype", ["f32", "i32", "u32"])
def test_scans_sorts_and_searches(dtype, device, compiling):  # noqa: F811
    x = gf.zeros(67, dtype, device=device)
    with compiling(), gf.CommandRecorder(device):
        for function in (gf.cumsum, gf.cumulative_prod, gf.prod, gf.std, gf.any, gf.argmin, gf.sort):
            function(x)
        gf.isin(x, gf.zeros(3, "i32", device=device))


def test_their_gradients(device, compiling):  # noqa: F811
    x = gf.zeros(67, device=device)
    with compiling(), gf.CommandRecorder(device):
        gf.value_and_grad(lambda: gf.std(gf.cumulative_prod(x)) + gf.prod(x), [x])


def test_long_axes_on_a_gpu(device, compiling, monkeypatch):  # noqa: F811
    set_family(monkeypatch, device, "hardware")
    with compiling(), gf.CommandRecorder(device) as recorder:
        record_long_axes(device)
        recorder.abort()

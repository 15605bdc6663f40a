"""A GPU's products of plain tensors and its attention over tensors, through FXC."""

import pytest

import gpuffn as gf
from tests.support import set_family
from tests.windows.test_fxc import compiling, device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((3, 4001), (4001, 3), "f32"),
        ((1, 64), (64, 1), "bf16"),
        ((33, 70), (70, 64), "f16"),
        ((512, 16), (16, 8192), "f32"),
    ],
)
def test_a_product(left, right, dtype, device, compiling, monkeypatch):  # noqa: F811
    set_family(monkeypatch, device, "amd")
    with compiling(), gf.CommandRecorder(device):
        gf.zeros(left, dtype, device=device) @ gf.zeros(right, dtype, device=device)


def test_attention_with_split_keys_and_its_gradients(device, compiling, monkeypatch):  # noqa: F811
    set_family(monkeypatch, device, "amd")
    tensors = [gf.zeros((2, tokens, 64), device=device) for tokens in (3, 300, 300)]
    with compiling(), gf.CommandRecorder(device):
        gf.value_and_grad(lambda: gf.attention(*tensors, causal=True).sum(), tensors)

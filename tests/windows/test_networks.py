"""Convolution, pooling, interpolation and the norms over channels through FXC, with their gradients."""

import pytest

import gpuffn as gf
from gpuffn.kernels import convolution, convolution_schedules
from tests.windows.test_fxc import compiling, device, watched  # noqa: F401 (fixtures)

pytestmark = pytest.mark.windows


def test_a_convolutional_network(device, compiling):  # noqa: F811
    model = gf.nn.Sequential(
        gf.nn.Conv2d(8, 8, 3, groups=8, device=device),
        gf.nn.BatchNorm2d(8, momentum=None, device=device),
        gf.nn.Conv2d(8, 64, 3, stride=2, device=device),
        gf.nn.GroupNorm(2, 64, device=device),
        gf.nn.MaxPool2d(2, device=device),
        lambda x: gf.interpolate(x, scale_factor=2, mode="bilinear"),
    )
    x = gf.zeros((2, 8, 19, 19), device=device)
    with compiling(), gf.CommandRecorder(device):
        gf.value_and_grad(lambda: model(x).sum(), [x, *model.parameters()])


@pytest.mark.parametrize(("kernel", "features"), [("narrow", 3), ("tiled", 64)])
def test_the_other_convolutions(kernel, features, device, compiling, monkeypatch):  # noqa: F811
    monkeypatch.setattr(convolution, "choose_launch", getattr(convolution_schedules, f"{kernel}_launch"))
    with compiling(), gf.CommandRecorder(device):
        gf.conv2d(gf.zeros((2, 5, 9, 9), device=device), gf.zeros((features, 5, 3, 3), device=device))

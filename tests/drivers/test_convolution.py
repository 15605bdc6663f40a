"""Convolutions of real networks' sizes, with both of their gradients."""

import pytest

import gpuffn as gf
from tests.drivers import llama_8b
from tests.drivers.compiler import compiled_for
from tests.drivers.reports import loops_of

pytestmark = pytest.mark.drivers

LAYERS = {
    "ResNet's stem": ((8, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "ResNet's middle": ((32, 128, 28, 28), (128, 128, 3, 3), {"padding": 1}),
    "ResNet's last": ((8, 512, 7, 7), (512, 512, 3, 3), {"padding": 1}),
    "few channels": ((32, 32, 56, 56), (32, 32, 3, 3), {"padding": 1}),
    "CIFAR's first": ((64, 3, 32, 32), (16, 3, 3, 3), {"padding": 1}),
    "LeNet's second": ((64, 6, 14, 14), (16, 6, 5, 5), {}),
    "depthwise": ((32, 144, 56, 56), (144, 1, 3, 3), {"padding": 1, "groups": 144}),
}


def products(device, name):
    input_shape, weight_shape, options = LAYERS[name]
    tensors = [gf.zeros(shape, device=device) for shape in (input_shape, weight_shape)]
    with gf.CommandRecorder(device) as recorder:
        gf.value_and_grad(lambda: gf.conv2d(*tensors, **options).sum(), tensors)
        found = [each for each in llama_8b.dispatches(recorder) if each.label.startswith("conv")]
    assert {each.label for each in found} >= {"conv", "conv_grad_input", "conv_grad_weight"}
    return [each for each in found if not each.label.endswith("reduce")]


@pytest.mark.parametrize("name", LAYERS)
def test_it_fits_in_registers(name, device, compiled):
    assert not [fault for each in products(device, name) for fault in compiled_for(each, compiled).report.faults]


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("name", LAYERS)
def test_it_fills_the_gpu(name, device):
    assert min(map(llama_8b.workgroups, products(device, name))) >= 128


@pytest.mark.only_on("navi21")
def test_finding_the_windows_adds_little_to_the_product(device, compiled):
    """One run of 32 taps is a turn of the outer loop, in which the loop that multiplies takes eight."""
    for command in products(device, "ResNet's middle"):
        report = compiled_for(command, compiled).report
        (inner,) = report.main_loops
        outer = max(loops_of(report.text).values(), key=lambda loop: loop.multiply_adds)
        instructions = outer.vector_instructions + 7 * inner.vector_instructions
        assert instructions / (8 * inner.multiply_adds) <= 1.6


@pytest.mark.only_on("navi21")
def test_few_channels_leave_no_tile_half_empty(device, compiled):
    for command in products(device, "few channels"):
        (loop,) = compiled_for(command, compiled).report.main_loops
        assert loop.vector_instructions / loop.multiply_adds <= 1.7


def test_pooling_and_interpolation(device, compiled):
    before = len(compiled)
    x = gf.zeros((2, 3, 9, 9), device=device)
    gf.value_and_grad(lambda: gf.max_pool2d(gf.interpolate(x, 20, mode="bicubic"), 2).sum(), [x])
    own = [each for each in compiled[before:] if each.shader == "tensor/resample.wgsl"]
    assert [each.report.faults for each in own] == [[], [], []]

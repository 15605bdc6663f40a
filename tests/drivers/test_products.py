"""Products of plain tensors and attention over tensors, at real networks' sizes."""

import pytest

import gpuffn as gf
from tests.drivers import llama_8b
from tests.drivers.compiler import compiled_for

pytestmark = pytest.mark.drivers

PRODUCTS = {
    "square": ((2048, 2048), (2048, 2048)),
    "ragged": ((2047, 2049), (2049, 2051)),
    "a recurrent step": ((64, 1024), (1024, 4096)),
    "16 rows": ((16, 4096), (4096, 4096)),
    "4 rows": ((4, 4096), (4096, 4096)),
    "a batch": ((384, 256, 64), (384, 64, 256)),
}


def reports(device, compiled, work, label):
    with gf.CommandRecorder(device) as recorder:
        work()
        found = [each for each in llama_8b.dispatches(recorder) if each.label.startswith(label)]
    assert found
    return [compiled_for(each, compiled).report for each in found]


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_fit_in_registers(name, device, compiled):
    a, b = (gf.zeros(shape, device=device) for shape in PRODUCTS[name])
    found = reports(device, compiled, lambda: gf.value_and_grad(lambda: (a @ b).sum(), [a, b]), "matmul")
    assert not [fault for each in found for fault in each.faults]


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("name", ["square", "a recurrent step", "a batch"])
def test_the_inner_loop_does_little_but_multiply(name, device, compiled):
    a, b = (gf.zeros(shape, device=device) for shape in PRODUCTS[name])
    (loop,) = reports(device, compiled, lambda: a @ b, "matmul")[0].main_loops
    assert loop.vector_instructions / loop.multiply_adds <= 1.2


@pytest.mark.parametrize("size", [32, 64, 128])
def test_attention_and_its_gradients_fit_in_registers(size, device, compiled):
    tensors = [gf.zeros((2, 512, size), device=device) for _ in range(3)]

    def work():
        gf.value_and_grad(lambda: gf.attention(*tensors, causal=True).sum(), tensors)

    assert not [fault for each in reports(device, compiled, work, "attention") for fault in each.faults]

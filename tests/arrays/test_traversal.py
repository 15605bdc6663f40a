"""Each way in which the elementwise kernel reaches its views: in quads, in whole words, through tiles and one by one."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.runtime.tensor import host_dtype
from tests.support import set_family
from tests.support.traversals import TRAVERSALS


@pytest.mark.parametrize("name", TRAVERSALS)
def test_each_traversal_writes_its_own_places_and_no_others(name, device, monkeypatch, rng):
    set_family(monkeypatch, device, "hardware")
    shapes, dtypes, op = TRAVERSALS[name]
    arrays = [rng.standard_normal(shape).astype(host_dtype(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]
    tensors = [gf.tensor(each) for each in arrays]
    with gf.CommandRecorder() as recorder:
        result = op(*tensors)
        (shader,) = gf.Kernel.used_in(recorder)
    assert ("workgroupBarrier" in shader.wgsl) == ("tiles" in name or "transposed" in name)
    for tensor, expected in zip([result, *tensors], [op(*arrays), *arrays], strict=True):
        np.testing.assert_array_equal(tensor.numpy().astype(np.float64), expected.astype(np.float64))

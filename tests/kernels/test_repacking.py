"""Weights that a GPU repacks itself have the values that the gguf package decodes."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.embedding import record_embedding
from gpuffn.runtime import repacking, weight
from tests.support import assert_close, set_family
from tests.support.oracles import random_weight


def assert_repacked(rng, device, monkeypatch, dtype, rows, columns):
    set_family(monkeypatch, device, "hardware")
    monkeypatch.setattr(weight, "LEAST_DEVICE_BYTES", 0)
    monkeypatch.setattr(weight, "_SLICE_BYTES", 9000)
    slices, upload = [], repacking.Repacker.upload
    monkeypatch.setattr(repacking.Repacker, "upload", lambda *given: slices.append(given) or upload(*given))
    table, values = random_weight(rng, dtype, rows, columns, device)
    with gf.CommandRecorder(device) as recorder:
        got = record_embedding(recorder, table, gf.tensor(np.arange(rows), "u32", device=device), 1.0, None)
    assert len(slices) > 1
    assert_close(got, values, 1e-6)
    return table


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_dtype(dtype, device, rng, monkeypatch):
    assert_repacked(rng, device, monkeypatch, dtype, 71, 3 * 256 - 25)


@pytest.mark.parametrize("dtype", ["q5_0", "iq2_xs"])
def test_a_weight_over_the_binding_limit(dtype, small_device, rng, monkeypatch):
    assert len(assert_repacked(rng, small_device, monkeypatch, dtype, 901, 288).boundaries) > 1

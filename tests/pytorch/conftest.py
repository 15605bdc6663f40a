import collections

import pytest
import torch

import gpuffn as gf


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def captured(monkeypatch):
    """For each graph that is captured, the number of its dispatches under each label."""
    counts, capture = [], gf.CommandRecorder.capture

    def counting(recorder):
        counts.append(collections.Counter(getattr(each, "label", "copy") for each in recorder.commands))
        return capture(recorder)

    monkeypatch.setattr(gf.CommandRecorder, "capture", counting)
    return counts

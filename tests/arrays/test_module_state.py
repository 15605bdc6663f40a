"""What a module keeps beside its parameters: buffers, dropout's keys, and its last call."""

import numpy as np
import pytest
import torch

import gpuffn as gf


def with_buffers(nn, tensor):
    module = nn.Module()
    module.register_buffer("count", tensor(np.array(2**24 + 1, np.int32)))
    module.inner = nn.Linear(2, 2)
    module.inner.register_buffer("mean", tensor(np.zeros(2, np.float32)))
    module.register_buffer("scratch", tensor(np.ones(3, np.float32)), persistent=False)
    module.register_buffer("absent", None)
    return module


def test_buffers_are_pytorchs():
    ours = with_buffers(gf.nn, gf.tensor)
    theirs = with_buffers(torch.nn, torch.tensor)
    theirs.count += 2
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_buffers())) == list(dict(theirs.named_buffers()))
    assert len(ours.parameters()) == 2
    assert ours.state_dict()["count"] == 2**24 + 3
    for name in ("inner", "a.b", ""):
        with pytest.raises(gf.ArgumentError, match="name must"):
            ours.register_buffer(name, [1.0])


def test_an_assigned_buffer_is_written_at_each_replay():
    module = gf.nn.Module()
    module.register_buffer("count", np.array(0))
    with gf.CommandRecorder() as recorder:
        module.count = module.count + 1
        graph = recorder.capture()
    module.count = 5
    graph.replay()
    graph.replay()
    assert module.state_dict() == {"count": 7}
    module.count = [1, 2]
    with pytest.raises(gf.StateError, match="replaced"):
        graph.replay()

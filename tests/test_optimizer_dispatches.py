"""How many dispatches clipping and a step take, by the number of buffers that a kernel may bind."""

import pytest

import gpuffn as gf
from gpuffn.runtime.commands import Copy
from gpuffn.runtime.planning import PlanningDevice


@pytest.mark.parametrize("name", ["AdamW", "Rprop", "SGD"])
@pytest.mark.parametrize(("bindings", "dispatches"), [(8, 70), (10, 52), (16, 32), (31, 17), (1 << 20, 16)])
def test_200_tensors(name, bindings, dispatches):
    device = PlanningDevice()
    device.limits["max-storage-buffers-per-shader-stage"] = bindings
    params, grads = ([gf.zeros(768 * (1 + index % 4), device=device) for index in range(200)] for _ in range(2))
    optimizer = getattr(gf.optim, name)(params)
    with gf.CommandRecorder(device) as recorder:
        optimizer.step(gf.optim.clip_grad_norm(grads, 1.0).grads)
        assert recorder.get_stats().op_count == dispatches
        assert not any(isinstance(command, Copy) for command in recorder.commands)
        recorder.abort()

"""How work is cut up and handed to the queue."""

import pytest

import gpuffn as gf
from gpuffn.runtime import budget, submits
from gpuffn.runtime.passes import ComputePass

ADD_ONE = gf.Kernel("@compute @workgroup_size(1) fn main() { x[0] += 1u; }", bindings={"x": gf.Write("u32")})


@pytest.fixture
def events(device, monkeypatch):
    """A "pass" for each compute pass that is encoded, and a "submit" for each submit."""
    seen, encode, submit = [], ComputePass.encode, device.wgpu.queue.submit
    monkeypatch.setattr(ComputePass, "encode", lambda *given: seen.append("pass") or encode(*given))
    monkeypatch.setattr(device.wgpu.queue, "submit", lambda buffers: seen.append("submit") or submit(buffers))
    return seen


def test_a_command_buffer_is_submitted_before_the_next_is_encoded(device, events):
    x = gf.zeros(1, "u32")
    with gf.CommandRecorder() as recorder:
        for _ in range(3):
            ADD_ONE.record(recorder, 1, x=x, cost=device.work_budget)
    assert events == ["pass", "submit"] * 3
    assert x.numpy().tolist() == [3]


def test_a_profile_dispatches_each_pipeline_once_before_it_is_timed(device, monkeypatch):
    if "timestamp-query" not in device.features:
        pytest.skip("the device has no timestamps")
    passes, encode, x = [], ComputePass.encode, gf.zeros(1, "u32")
    monkeypatch.setattr(ComputePass, "encode", lambda *given: passes.append(given[0]) or encode(*given))
    with gf.CommandRecorder(profile=True) as recorder:
        for _ in range(2):
            ADD_ONE.record(recorder, 1, x=x)
    assert [(len(each.launches), each._timestamps is None) for each in passes] == [(1, True), (1, False), (1, False)]
    assert x.numpy().tolist() == [2]


def test_the_passes_of_one_submit_are_capped(device, events, monkeypatch):
    monkeypatch.setattr(device, "work_budget", budget.MOST)
    x, y = gf.zeros(1, "u32"), gf.zeros(1, "u32")
    with gf.CommandRecorder() as recorder:
        for _ in range(2100):
            ADD_ONE.record(recorder, 1, x=x)
            recorder.copy(x, y)
    assert max(each.count("pass") for each in "".join(events).split("submit")) <= submits.MAX_PASSES < 2048
    assert y.numpy().tolist() == [2100]


@pytest.mark.parametrize(("rate", "expected"), [(1e6, 2**30), (4e10, 2**32), (7e11, 2**36), (1e15, 2**37)])
def test_the_budget_follows_a_timing_that_is_made_once(rate, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    rates = iter([rate])
    monkeypatch.setattr(budget, "multiply_add_rate", lambda *_: next(rates))
    assert gf.Device().work_budget == gf.Device().work_budget == expected


@pytest.mark.parametrize("text", ["", '{"multiply_adds": 0}', '{"multiply_adds": 1e99}', '{"multiply_adds": "9"}'])
def test_a_damaged_budget_is_timed_again(text, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    gf.Device().adapter_cache.path("budget").write_text(text)
    monkeypatch.setattr(budget, "multiply_add_rate", lambda *_: 4e10)
    assert gf.Device().work_budget == 2**32


@pytest.mark.parametrize(("setting", "unchecked"), [("0", ["vector"]), ("1", [])])
def test_only_gpuffns_own_kernels_go_unchecked(setting, unchecked, monkeypatch):
    monkeypatch.setenv("GPUFFN_CHECKED_SHADERS", setting)
    device = gf.Device()
    labels, compile = [], device.backend.compile

    def noting(label, code, checked, width):
        labels.extend([] if checked else [label])
        return compile(label, code, checked, width)

    monkeypatch.setattr(device.backend, "compile", noting)
    ADD_ONE.run(1, x=gf.zeros(1, "u32", device=device))
    assert gf.run_linear([2.0], [[3.0]], variant="vector", device=device).numpy().tolist() == [6]
    assert labels == unchecked

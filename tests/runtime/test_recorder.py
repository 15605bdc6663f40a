import asyncio
import contextlib
import gc
import inspect
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuffn as gf
from tests.support import assert_close
from tests.support.raw import increment

SCALE = gf.Kernel(
    """@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
        if id.x < arrayLength(&y) { y[id.x] = x[id.x] * s[0]; }
    }""",
    bindings={"x": gf.Read(), "s": gf.Read(), "y": gf.Write()},
    name="scale",
)


def scaled(recorder, x, s):
    y = recorder.empty(x.shape)
    SCALE.record(recorder, -(-x.size // 64), x=x, s=s, y=y)
    return y


def test_writes_keep_their_place():
    x, s, value = gf.tensor([1.0, 2.0]), gf.zeros(1), np.array([2.0])
    with gf.CommandRecorder() as recorder:
        recorder.write(s, value)
        a = scaled(recorder, x, s)
        value[0] = 3
        recorder.write(s, value)
        b = scaled(recorder, x, s)
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([2, 4], [3, 6])


STEPS = st.tuples(
    st.sampled_from(["ffn", "norm", "linear", "stats", "into", "write", "copy", "drop"]), *[st.integers(0, 99)] * 2
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=1, max_size=30))
def test_run_record_and_replay_give_the_same_bits(program):
    rng = np.random.default_rng(0)
    start, fills = rng.normal(size=(2, 2, 32)), rng.normal(size=(100, 2, 32))
    gate, up, norm = *(gf.weight(each, "q8_0") for each in rng.normal(size=(2, 32, 32)) / 6), gf.tensor(np.ones(32))

    def execute(inputs, call):
        live = list(inputs)
        for kind, first, second in program:
            a, b = live[first % len(live)], live[second % len(live)]
            if kind == "ffn":
                live.append(call("fused_ffn", a, gate, up, swiglu_limit=5.0))
            elif kind == "norm":
                live.append(call("rmsnorm", a, norm, residual=b))
            elif kind == "linear":
                live.append(call("linear", a, up))
            elif kind == "stats":
                live.append(call("rmsnorm_stats", a, b).prenorm_sum)
            elif kind == "into" and a is not b:
                call("fused_ffn", a, gate, up, swiglu_limit=5.0, output_buffer=b)
            elif kind == "write":
                call("write", a, fills[second])
            elif kind == "copy":
                call("copy", a, b)
            elif kind == "drop" and len(live) > 1:
                del live[first % len(live)]
        return live

    def run(name, *args, **options):
        direct = {"write": gf.Tensor.write, "copy": lambda source, target: target.write(source.numpy())}
        return (direct.get(name) or getattr(gf, f"run_{name}"))(*args, **options)

    def record(name, *args, **options):
        return (getattr(gf.CommandRecorder, name, None) or getattr(gf, f"record_{name}"))(recorder, *args, **options)

    def bits(tensors):
        return [tensor.numpy().tobytes() for tensor in tensors]

    expected = bits(execute(map(gf.tensor, start), run))
    with gf.CommandRecorder() as recorder:
        recorded = execute(map(gf.tensor, start), record)
    assert bits(recorded) == expected

    recorder, inputs = gf.CommandRecorder(), [gf.zeros((2, 32)) for _ in start]
    captured, graph = execute(inputs, record), recorder.capture()
    for values in (fills[:2], start):
        for tensor, each in zip(inputs, values, strict=True):
            tensor.write(each)
        graph.replay()
        execute(map(gf.tensor, fills[2:4]), run)  # other work must not disturb it
    assert bits(captured) == expected


def test_a_long_chain_needs_a_few_tensors():
    device = gf.Device()
    x, s = gf.tensor(np.ones(10_000), device=device), gf.tensor([1.01], device=device)
    with gf.CommandRecorder(device) as recorder:
        for _ in range(200):
            x = scaled(recorder, x, s)
        assert device.allocated_bytes < 4 * x.nbytes
    assert_close(x, np.full(10_000, 1.01**200))
    assert device.allocated_bytes == x.nbytes + 16
    assert recorder.get_stats().compute_pass_count == 1


def test_a_block_ends_only_with_its_own_with_statement():
    x = gf.tensor([1.0])
    with contextlib.ExitStack() as stack:
        outer = stack.enter_context(gf.CommandRecorder())
        with gf.CommandRecorder() as inner:
            for recorder in (outer, inner):
                inspect.getmembers(recorder)  # as a debugger does, which looks up `__exit__` and drops it
            y = x + x
        z = y + x
    assert z.item() == 3


def test_operands_outlive_their_references():
    recorder = gf.CommandRecorder()
    y = gf.record_linear(recorder, gf.tensor([1.0, 2.0]), gf.weight([[3.0, 4.0]]))
    graph = recorder.capture()
    del recorder
    gc.collect()
    graph.replay()
    assert y.numpy().tolist() == [11]


def test_a_result_that_another_recording_holds_is_not_reused():
    first, second, two = gf.CommandRecorder(), gf.CommandRecorder(), gf.tensor([2.0])
    result = scaled(second, scaled(first, two, two), two)
    scaled(first, gf.tensor([100.0]), two)
    first.submit()
    second.submit()
    assert result.numpy().tolist() == [8]


def test_a_failed_op_leaves_the_recording_as_it_was():
    x, output, recorder = gf.tensor([[1.0, 2.0]]), gf.tensor([[7.0, 7.0]]), gf.CommandRecorder()
    y = gf.record_linear(recorder, x, np.eye(2))
    before = recorder.get_stats()
    with pytest.raises(ValueError, match="w_gate"):
        gf.record_fused_ffn(recorder, y, np.eye(3), np.eye(3))
    with pytest.raises(KeyError), recorder.atomically():
        gf.record_fused_ffn(recorder, y, np.eye(2), np.eye(2), output_buffer=output)
        raise KeyError
    assert recorder.get_stats() == before
    assert output.numpy().tolist() == [[7, 7]]
    recorder.submit()
    assert (y.numpy().tolist(), output.numpy().tolist()) == ([[1, 2]], [[7, 7]])


@pytest.mark.parametrize("ending", ["submit", "abort", "capture"])
def test_a_recorder_is_single_use(ending):
    recorder, x = gf.CommandRecorder(), gf.zeros(1)
    getattr(recorder, ending)()
    calls = [recorder.submit, recorder.capture, recorder.get_encoder, recorder.begin_compute_pass]
    calls += [lambda: scaled(recorder, x, x), lambda: recorder.write(x, [1]), lambda: recorder.create_temp_buffer(4)]
    for call in calls:
        with pytest.raises(gf.StateError, match="already"):
            call()
    recorder.abort()
    recorder.abort()
    assert recorder.get_stats().submitted == (ending == "submit")


def test_results_that_do_not_exist_cannot_be_read():
    x, kept = gf.tensor([2.0]), gf.tensor([5.0])
    recorder = gf.CommandRecorder(label="mine")
    y = scaled(recorder, x, x)
    recorder.copy(y, kept)
    for read in (
        y.numpy,
        kept.numpy,
        lambda: np.asarray(y),
        lambda: gf.run_rmsnorm(y, x),
        lambda: gf.run_rmsnorm(kept, x),
    ):
        with pytest.raises(gf.StateError, match="'mine', which has not been submitted"):
            read()
    recorder.abort()
    for read in (y.numpy, lambda: gf.run_rmsnorm(y, x)):
        with pytest.raises(gf.StateError, match="aborted"):
            read()
    assert kept.numpy().tolist() == [5]

    with pytest.raises(KeyError), gf.CommandRecorder() as recorder:
        y = scaled(recorder, x, x)
        raise KeyError
    with pytest.raises(gf.StateError, match="aborted"):
        y.numpy()
    recorder = gf.CommandRecorder()
    y, _ = scaled(recorder, x, x), recorder.capture()
    with pytest.raises(gf.StateError, match="not been replayed"):
        y.numpy()


def test_devices_cannot_be_mixed(device, small_device):
    mine, foreign, recorder = gf.zeros(1), gf.zeros(1, device=small_device), gf.CommandRecorder()
    for call in (
        lambda: gf.run_rmsnorm(mine, foreign),
        lambda: gf.run_linear(mine, gf.weight([[1.0]], device=small_device)),
        lambda: recorder.copy(foreign, mine),
        lambda: recorder.write(foreign, [1]),
        lambda: recorder.record_dispatch(*increment(small_device, foreign), 1),
        lambda: recorder.record_dispatch_indirect(*increment(device, mine), foreign.buffer),
        lambda: recorder.track_temporary_buffer(foreign.buffer),
    ):
        with pytest.raises(gf.ArgumentError, match="another device"):
            call()
    recorder.submit_and_wait()


def test_own_dispatches_and_raw_access_keep_their_order(device):
    x, ten, recorder = gf.zeros(4), gf.tensor([10.0]), gf.CommandRecorder()
    pipeline, group = increment(device, x)
    recorder.record_dispatch(pipeline, group, 4, "mine")
    recorder.record_dispatch_indirect(
        pipeline, group, recorder.create_indirect_dispatch_buffer((3, 1, 1)), label="mine"
    )
    recorder.copy(scaled(recorder, x, ten), x)
    compute = recorder.begin_compute_pass("raw")
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, group)
    compute.dispatch_workgroups(2)
    compute.end()
    encoder, temporary = recorder.get_encoder(), recorder.create_temp_buffer(16)
    recorder.copy(scaled(recorder, x, ten), x)
    encoder.copy_buffer_to_buffer(x.buffer, 0, temporary, 0, 4)
    encoder.copy_buffer_to_buffer(temporary, 0, x.buffer, 4, 4)
    recorder.record_dispatch(pipeline, group, [1])
    with pytest.raises(gf.StateError, match="cannot be captured"):
        recorder.capture()
    recorder.submit()
    assert x.numpy().tolist() == [211, 210, 200, 100]
    stats = recorder.get_stats()
    assert stats.op_label_counts == {"mine": 2, "scale": 2, "raw": 1, "dispatch": 1}
    assert (stats.op_count, stats.compute_pass_count, stats.temp_buffer_count, stats.submitted) == (6, 4, 2, True)
    assert stats.dispatches[:2] == [("mine", (4, 1, 1)), ("mine", None)]


def test_a_grid_from_the_gpu(device):
    x, grid, recorder = gf.zeros(3), gf.zeros(3, "u32"), gf.CommandRecorder()
    recorder.record_dispatch_indirect(*increment(device, x), grid)
    graph = recorder.capture()
    for count in (1, 3):
        grid.write([count, 1, 1])
        graph.replay()
    assert x.numpy().tolist() == [2, 1, 1]


def test_bad_raw_work_is_an_error(device):
    x, recorder = gf.zeros(1), gf.CommandRecorder()
    for call in (
        lambda: recorder.record_dispatch(*increment(device, x), 65_536 << 16),
        lambda: recorder.record_dispatch(None, None, 1),
        lambda: recorder.create_indirect_dispatch_buffer(65_536 << 16),
        lambda: recorder.record_dispatch_indirect(*increment(device, x), recorder.create_uniform_buffer(bytes(12))),
        lambda: recorder.create_uniform_buffer([1.0]),
        lambda: recorder.create_temp_buffer(0),
    ):
        with pytest.raises(gf.Error, match="must"):
            call()
    compute = recorder.begin_compute_pass()  # and never ended
    with pytest.raises(gf.DeviceError):
        recorder.submit()
    del compute
    assert gf.run_linear([2.0], [[3.0]]).numpy().tolist() == [6]


def test_completion_tasks(device):
    calls, recorder = [], gf.CommandRecorder()
    y = scaled(recorder, gf.tensor([3.0]), gf.tensor([2.0]))
    recorder.enqueue_completion_task(lambda: calls.append(y.numpy().item()))
    recorder.enqueue_completion_task(lambda: 1 / 0)
    recorder.enqueue_completion_task(lambda: calls.append("last"))
    assert recorder.get_submit_latency_ms() is None
    with pytest.raises(ZeroDivisionError):
        recorder.submit_and_wait()
    assert calls == [6, "last"]
    assert recorder.get_submit_latency_ms() > 0
    aborted = gf.CommandRecorder()
    aborted.enqueue_completion_task(calls.clear)
    aborted.abort()
    device.synchronize()
    assert calls == [6, "last"]


def test_waiting_lets_the_event_loop_run():
    async def main():
        x, turns = gf.tensor(np.ones((64, 1024))), 0
        weight, recorder = gf.weight(np.eye(1024)), gf.CommandRecorder()
        for _ in range(4):
            x = gf.record_linear(recorder, x, weight)
        waiting = asyncio.ensure_future(recorder.submit_and_wait_async())
        while not waiting.done():
            turns += 1
            await asyncio.sleep(0)
        await waiting
        return turns, await x.numpy_async()

    turns, values = asyncio.run(main())
    assert turns > 1
    assert (values == 1).all()


def test_profile():
    x, recorder = gf.tensor(np.ones(4)), gf.create_profiling_recorder()
    for _ in range(1100):  # more than one query set
        x = scaled(recorder, x, x)
    gf.record_rmsnorm(recorder, x, x)
    with pytest.raises(gf.StateError, match="not been submitted"):
        recorder.resolve_profile_timings()
    recorder.submit()
    timings = recorder.resolve_profile_timings()
    assert recorder.is_profiling_enabled()
    assert timings == asyncio.run(recorder.resolve_profile_timings_async())
    assert set(timings) == {"scale", "rmsnorm"}
    assert min(timings.values()) > 0
    report = recorder.format_profile_report({"small": 1.0, "large": 3.0}).split()
    assert report[4:] == ["large", "3.000", "75.0%", "small", "1.000", "25.0%", "total", "4.000", "100.0%"]
    with pytest.raises(gf.StateError, match="profile=True"):
        gf.CommandRecorder().resolve_profile_timings()
    with pytest.raises(gf.DeviceError, match="timestamp-query"):
        gf.create_profiling_recorder(gf.Device(features=()))


def test_reusing_results_costs_the_same_however_many_there_are():
    def lines_run(count):
        recorder, lines = gf.CommandRecorder(), []
        held = [recorder.empty(4 * (1 + index % 50)) for index in range(count)]
        del held
        allocated = recorder.device.allocated_bytes

        def trace(*_):
            lines.append(1)
            return trace

        sys.settrace(trace)
        held = [recorder.empty(4 * (1 + index % 50)) for index in range(count)]
        sys.settrace(None)
        assert recorder.device.allocated_bytes <= allocated
        return len(lines) / len(held)

    assert lines_run(1000) < 1.1 * lines_run(100)

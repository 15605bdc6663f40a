"""Ops by themselves are traced, share submits and reuse buffers. A program must not be able to tell."""

import contextlib
import functools
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.bench.calls import training_step
from gpuffn.runtime import known_calls, spares, work_queue
from gpuffn.runtime.device import Device
from gpuffn.runtime.kernel import Kernel
from tests.llm.interrupts import Work, interrupt_at
from tests.runtime.dropping import DROPPED, drop_submit, expendable
from tests.support import run_python


@pytest.fixture
def waiting(monkeypatch, device):
    """After the first, ops wait for as long as they are let."""
    monkeypatch.setattr(work_queue, "GATHER_SECONDS", 30.0)
    monkeypatch.setattr(work_queue.WorkQueue, "_submit_when_due", lambda queue: None)
    yield
    device.synchronize()


def noting(monkeypatch, target, name):
    """Returns a list that grows with each call."""
    calls = []
    function = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs))
    return calls


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def raw_values(device, buffer, count):
    return np.frombuffer(device.wgpu.queue.read_buffer(buffer), np.float32)[:count].tolist()


def test_a_warm_loop_makes_nothing_and_submits_once(device, waiting, monkeypatch):
    x = gf.tensor(np.ones(8))

    def loop():
        y = x
        for _ in range(20):
            y = y + x
        return y

    monkeypatch.setattr(spares.Spares, "sweep", lambda spares: None)  # It goes by the clock.
    for _ in range(3):
        loop()
        device.synchronize()
    made = [noting(monkeypatch, device.wgpu, name) for name in ("create_buffer", "create_bind_group")]
    made += [noting(monkeypatch, device.backend, "write"), noting(monkeypatch, Kernel, "record")]
    submits = noting(monkeypatch, device.wgpu.queue, "submit")
    y = loop()
    assert made == [[]] * 4
    assert len(submits) == 1
    assert y.numpy().tolist() == [21] * 8


def test_a_warm_training_step_works_out_no_dispatch_again(device, monkeypatch):
    step = training_step(device)
    for _ in range(4):
        step()
    recorded = noting(monkeypatch, Kernel, "record")
    step()
    assert recorded == []


def test_a_traced_cross_entropy_ignores_the_class_of_each_call(rng):
    for ignored in [0, 2] * 4:
        values = rng.normal(size=(7, 3))
        labels = rng.permutation(7) % 3
        logits = gf.tensor(values)
        loss = functools.partial(gf.cross_entropy, logits, gf.tensor(labels), ignored)
        value, (grad,) = gf.value_and_grad(loss, [logits])

        counts = labels != ignored
        chances = np.exp(values) / np.exp(values).sum(1, keepdims=True)
        expected_grad = (chances - np.eye(3)[labels]) * counts[:, None] / counts.sum()
        assert value.item() == pytest.approx(-np.log(chances[counts, labels[counts]]).mean(), rel=1e-4)
        np.testing.assert_allclose(grad.numpy(), expected_grad, atol=1e-5)


def test_work_starts_without_a_read(device):
    x = gf.tensor(np.ones(4))
    y = x
    for _ in range(9):
        y = y + x
    # Unlike `y.buffer`, this does not flush.
    assert soon(lambda: raw_values(device, y.memory.storage.buffer, 4) == [10] * 4)


def test_a_held_buffer_sees_each_op_at_once(device, waiting):
    x = gf.tensor([1.0])
    for _ in range(4):
        x += 1
    buffer = x.buffer
    assert raw_values(device, buffer, 1) == [5]
    for expected in range(6, 10):
        x += 1
        assert raw_values(device, buffer, 1) == [expected]
    doubles = [x * 2 for _ in range(4)]
    device.wgpu.queue.write_buffer(buffer, 0, np.zeros(1, np.float32))
    assert [each.item() for each in doubles] == [18] * 4
    del x
    assert [gf.tensor([3.0]).item() for _ in range(4)] == [3] * 4
    assert raw_values(device, buffer, 1) == [0]


def test_errors_come_at_the_call_of_a_traced_op(waiting):
    x = gf.tensor(np.ones(4))
    dead = gf.tensor(np.ones(4))
    for _ in range(4):
        x + dead
    recorder = gf.CommandRecorder()
    unsubmitted = recorder.empty(4)
    with pytest.raises(gf.StateError, match="has not been submitted"):
        x + unsubmitted
    dead.buffer.destroy()
    with pytest.raises(gf.StateError, match="destroyed"):
        x + dead
    with pytest.raises(gf.ArgumentError, match="device"):
        x + gf.tensor(np.ones(4), device=gf.Device())
    assert (x + x).numpy().tolist() == [2] * 4


def test_a_traced_write_makes_a_saved_value_stale():
    layer = gf.nn.Linear(2, 2)
    for _ in range(4):
        x = gf.tensor([[1.0, 2.0]])
        layer(x)
        x *= 2
        with pytest.raises(gf.StateError, match="written after"):
            layer.backward(np.ones((1, 2)))


def test_a_traced_write_is_undone_by_each_replay():
    x = gf.tensor([1.0])
    for _ in range(4):
        with gf.CommandRecorder() as recorder:
            total = gf.zeros(1)
            total += x
            graph = recorder.capture()
        graph.replay()
        graph.replay()
        assert total.item() == 1


def test_calls_that_look_alike_are_told_apart():
    ones = gf.tensor([1, 1])
    floats = gf.tensor([1.0, 1.0])
    for _ in range(4):
        assert [(ones * each).dtype for each in (1, 1.0)] == ["i32", "f32"]
        assert [np.signbit((floats * each).numpy()[0]) for each in (0.0, -0.0)] == [False, True]
        assert gf.concat([floats, floats * 2]).numpy().tolist() == [1, 1, 2, 2]
        assert gf.concat([floats, floats]).numpy().tolist() == [1] * 4


@pytest.mark.parametrize("scope", [contextlib.nullcontext, gf.CommandRecorder])
def test_one_trace_serves_a_number_that_changes(scope, device, rng):
    values = rng.normal(size=5).astype(np.float32)
    x = gf.tensor(values)
    numbers = [*rng.normal(size=6).tolist(), *rng.integers(-9, 9, 6).tolist(), 2**31, 2**40, 1e300, float("nan"), True]
    with scope():
        results = [(x - each, each - x, x < each) for each in numbers]
    with np.errstate(over="ignore"):
        for each, got in zip(np.array(numbers).astype(np.float32), results, strict=True):
            np.testing.assert_array_equal([part.numpy() for part in got], [values - each, each - values, values < each])
    traces = len(device.known_calls.traces)
    with scope():
        for step in range(9):
            x - step / 7
            x - step / 7
    assert len(device.known_calls.traces) == traces


def test_an_op_that_reads_values_is_never_traced():
    for count in range(1, 6):
        x = gf.tensor(np.arange(8.0))
        assert x[x < count].shape == (count,)
        assert gf.repeat(x, gf.tensor([count] * 8)).shape == (8 * count,)


def test_an_overflow_is_found_at_every_call():
    for value in (1, 1, 1, 2**30):
        total = gf.tensor([value] * 4).sum() + 1
        if value == 1:
            assert total.item() == 5
    with pytest.raises(gf.NumericalError):
        total.item()


@pytest.mark.parametrize("seed", range(3))
def test_random_loops_give_numpys_values(seed, waiting):
    """Few kinds of call, on memory that is dropped and taken again, with uploads, recordings and graphs between them."""
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-3, 4, (4, 4)).astype(np.float32) for _ in range(5)]
    tensors = list(map(gf.tensor, arrays))
    graphs = []
    makers = [
        lambda xp, a, b: a - b,
        lambda xp, a, b: xp.maximum(a, b.T),
        lambda xp, a, b: xp.concat([a[:2], b[2:]]),
        lambda xp, a, b: xp.sign(a @ b) - b,
    ]
    for _ in range(400):
        target, left, right = rng.integers(5, size=3)
        make = makers[rng.integers(len(makers))]
        action = rng.choice(["new", "in place", "upload", "write", "recorded", "graph", "read"])
        expected = np.clip(make(np, arrays[left], arrays[right]), -3, 3)
        if action == "new":
            tensors[target] = gf.clip(make(gf, tensors[left], tensors[right]), -3, 3)
        elif action == "in place":
            tensors[target][...] = gf.clip(make(gf, tensors[left], tensors[right]), -3, 3)
        elif action == "upload":
            tensors[target] = gf.tensor(expected)
        elif action == "write":
            tensors[target].write(expected)
        elif action == "recorded":
            with gf.CommandRecorder():
                tensors[target] = gf.clip(make(gf, tensors[left], tensors[right]), -3, 3)
        elif action == "graph":
            with gf.CommandRecorder() as recorder:
                make(gf, tensors[left], tensors[right])
                graphs.append(recorder.capture())
            graphs[rng.integers(len(graphs))].replay()  # It must write nothing that a tensor has since been given.
            continue
        else:
            np.testing.assert_array_equal(tensors[target].numpy(), arrays[target])
            continue
        arrays[target] = expected
    np.testing.assert_array_equal([each.numpy() for each in tensors], arrays)


def test_threads_share_the_spares_and_the_queue():
    start = threading.Barrier(4)

    def count(step):
        x = gf.tensor([0.0] * 4)
        increment = gf.tensor([step] * 4, "f32")
        start.wait()
        for _ in range(300):
            x = x + increment
            x += increment
        return x

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(count, range(4)))
    assert [each.numpy()[0] for each in results] == [0, 600, 1200, 1800]


@pytest.mark.parametrize("kind", ["read", "op"])
def test_ctrl_c_anywhere_in_a_flush_runs_earlier_ops_exactly_once(kind, device, waiting):
    x = gf.tensor([0.0])
    other = gf.tensor([0.0])

    def add_three():
        for _ in range(3):
            x.__iadd__(1)

    def overdue_op():
        device.queue._due_at = 0.0
        return other + other

    work = Work(x.start_read if kind == "read" else overdue_op, prepare=add_three)
    for point in itertools.count(1):
        error = interrupt_at(point, work)
        x += 1
        assert x.item() == 4 * point
        if error is None:
            break
    assert point > 100


def test_an_interrupted_op_on_a_held_buffer_never_runs_later(device, waiting):
    x = gf.tensor([0.0])
    buffer = x.buffer
    work = Work(lambda: x.__iadd__(1))
    for point in itertools.count(1, 7):
        error = interrupt_at(point, work)
        device.wgpu.queue.write_buffer(buffer, 0, np.zeros(1, np.float32))
        assert x.item() == 0
        if error is None:
            break


@pytest.mark.parametrize("kind", [gf.OutOfMemoryError, gf.DeviceError])
def test_a_submit_that_fails_loses_no_work_silently(kind, device, waiting):
    def fail(command_buffers):
        raise kind("No.")

    x = gf.tensor([1.0])
    with expendable(device) as patch:
        with patch.context() as failing, pytest.raises(kind):
            failing.setattr(device.wgpu.queue, "submit", fail)
            x += 1
        y = x + x + x
        with patch.context() as failing, pytest.raises(kind):
            failing.setattr(device.wgpu.queue, "submit", fail)
            y.item()
        if kind is gf.OutOfMemoryError:
            assert y.item() == 3
        else:
            with pytest.raises(gf.DeviceError, match=r"No\. The device was lost"):
                y.item()


@pytest.mark.parametrize("scope", [contextlib.nullcontext, gf.CommandRecorder])
def test_a_buffer_that_the_collector_frees_is_not_reused(scope):
    x = gf.tensor(np.ones(7))
    with scope():
        cycle = [gf.tensor(np.ones(7)), x + x]
        cycle.append(cycle)
        del cycle
        gc.collect()
        results = [x + x for _ in range(20)]
    assert all(each.numpy().tolist() == [2] * 7 for each in results)


def test_a_graph_keeps_what_it_restores():
    gf.tensor([1.0]) + 1
    with gf.CommandRecorder() as recorder:
        restored = gf.tensor([7.0] * 5)
        restored[0:0] = 1
        graph = recorder.capture()
    del restored
    others = [gf.tensor([0.0] * 5) for _ in range(20)]
    graph.replay()
    assert not np.any([each.numpy() for each in others])


def test_a_reused_buffer_is_padded_with_zeros(device):
    for length in (8, 7, 6, 5):
        x = gf.tensor(np.ones(length))
        for each in (x, x + x):
            device.synchronize()
            assert not any(raw_values(device, each.memory.storage.buffer, 8)[length:])
        del x, each


@pytest.mark.parametrize(
    ("value", "dtype"), [(-0.0, "f32"), (np.nan, "f16"), (0.1, "bf16"), (True, "bool"), (-5, "i32"), (2**32 - 1, "u32")]
)
def test_a_large_fill_uploads_nothing_and_gives_the_same_bits(value, dtype, device, monkeypatch):
    expected = gf.full(1, value, dtype).numpy()
    uploads = noting(monkeypatch, device, "upload")
    with gf.CommandRecorder():
        assert gf.full(20_001, value, dtype).numpy().tobytes() == expected.tobytes() * 20_001
    assert not uploads


def test_dropped_gathered_work_is_an_error(device, waiting):
    x = gf.tensor([1.0])
    with expendable(device) as patch:
        y = x + x
        drop_submit(patch, device, 0)
        y = y + x
        with pytest.raises(gf.DeviceError, match=DROPPED):
            y.item()


def test_more_distinct_calls_than_any_table_holds(monkeypatch):
    monkeypatch.setattr(known_calls, "_MOST_TRACES", 4)
    monkeypatch.setattr(known_calls, "_MOST_SIGHTINGS", 4)
    device = gf.Device(limits={"max-buffer-size": 2048})  # It has eight parameter slots.
    x = gf.tensor([0.0], device=device)
    for step in range(30):
        for _ in range(3):
            x = x + step
    with gf.CommandRecorder(device):
        results = [x.sum() + step for step in range(30)]
    assert [each.item() for each in results] == [3 * 435 + step for step in range(30)]
    assert len(device.known_calls.traces) <= 4


def test_spares_are_not_counted_and_are_soon_released(monkeypatch):
    monkeypatch.setattr(work_queue, "SWEEP_SECONDS", 0.05)
    device = gf.Device()
    x = gf.zeros(1000, device=device)
    y = x + x
    buffer = weakref.ref(y.memory.storage.buffer)
    assert device.allocated_bytes == 8000
    del y
    assert device.allocated_bytes == 4000
    assert soon(lambda: buffer() is None and not device.spares.is_open)


def test_a_loop_keeps_only_the_spares_that_it_uses(monkeypatch):
    monkeypatch.setattr(work_queue, "SWEEP_SECONDS", 0.05)
    device = gf.Device()
    x = gf.zeros(1000, device=device)
    results = [x + x for _ in range(50)]
    del results
    assert soon(lambda: (x + x).size and device.spares.nbytes <= 4000)


def test_spares_do_not_raise_the_peak(monkeypatch):
    monkeypatch.setattr(spares, "SLACK_BYTES", 10_000)
    device = gf.Device()
    x = gf.zeros(2000, device=device)
    for length in range(1000, 2000, 40):
        x[:length] + 1
        assert device.spares.nbytes <= 10_000 + 8000


def test_spares_are_given_back_before_an_allocation_fails(monkeypatch):
    monkeypatch.setattr(work_queue, "SWEEP_SECONDS", 60.0)
    device = gf.Device()
    x = gf.zeros(1000, device=device)
    results = [x + 1 for _ in range(10)]
    buffers = weakref.WeakSet(each.memory.storage.buffer for each in results)
    del results
    new_storage = Device._new_storage

    def cramped(device, size, usage):
        gc.collect()
        if size + 4000 * len(buffers) > 50_000:
            raise gf.OutOfMemoryError("no room")
        return new_storage(device, size, usage)

    monkeypatch.setattr(Device, "_new_storage", cramped)
    assert len(buffers) == 10
    assert gf.zeros(12_000, device=device).nbytes == 48_000
    with pytest.raises(gf.OutOfMemoryError):
        gf.zeros(13_000, device=device)


def test_a_program_may_end_with_ops_waiting_and_use_the_gpu_as_it_ends():
    program = """if True:
        import atexit
        atexit.register(lambda: print(sum([x] * 9, x).item()))
        import gpuffn as gf
        x = gf.tensor([1.0])
        sum([x] * 500)
    """
    done = run_python("-c", program)
    assert (done.returncode, done.stdout) == (0, "10.0\n"), done.stderr

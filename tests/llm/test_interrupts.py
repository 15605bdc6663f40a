import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import gpuffn as gf
from gpuffn.runtime.capabilities import Assuming
from tests.llm import interrupts
from tests.support import ROOT, run_python
from tests.support.tiny_encoders import tiny_embedder


@pytest.fixture(scope="module")
def embedder_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tiny_embedder("bert", folder)
    return folder


@pytest.fixture(scope="module")
def shared_model(tiny):
    return gf.load(tiny("llama")[0], context=64)


@pytest.fixture(scope="module")
def works(shared_model, tiny, embedder_folder):
    return interrupts.every_work(shared_model, tiny("llama")[0], embedder_folder)


def assert_survives(folder, count, *others, timeout):
    done = run_python("-m", "tests.llm.interrupts", folder, count, *others, timeout=timeout)
    assert (done.returncode, done.stdout) == (0, f"{count}\n"), done.stderr[-6000:]
    assert "Exception ignored" not in done.stderr, done.stderr[-3000:]


@pytest.mark.parametrize(("name", "count"), [pytest.param("llama", 1000, marks=pytest.mark.large), ("qwen3.5", 100)])
def test_ctrl_c_at_seeded_points(name, count, tiny):
    assert_survives(tiny(name)[0], count, timeout=600)


@pytest.mark.large
@pytest.mark.slowest
def test_3000_interrupts_of_every_kind_of_work(tiny, embedder_folder):
    assert_survives(tiny("llama")[0], 3000, embedder_folder, timeout=1800)


def test_a_sample_of_interrupts_of_every_kind_of_work(shared_model, works):
    interrupts.interrupt_at_seeded_points(shared_model, works, 40)


def opens_or_ends_a_recording(frame, event):
    names = ("__enter__", "__exit__", "_exit", "_begin", "_end", "submit", "abort", "_close")
    return frame.f_code.co_name in names and isinstance(frame.f_locals.get("self"), gf.CommandRecorder)


@pytest.mark.parametrize("name", ["a copied block", "changed logits", "a block"])
def test_ctrl_c_wherever_a_block_begins_or_ends(name, works):
    work = works[name]
    expected = work.call()
    for point in itertools.count(1):
        error = interrupts.interrupt_at(point, work, counts=opens_or_ends_a_recording)
        assert work.call() == expected, point
        if error is None:
            break
    assert point > 10


@pytest.mark.parametrize("name", ["new graphs", "a first embedding"])
def test_ctrl_c_before_a_graph_is_captured(name, works):
    work = works[name]
    expected = work.call()
    capture = gf.CommandRecorder.capture.__code__
    error = interrupts.interrupt_at(1, work, counts=lambda frame, event: frame.f_code is capture)
    assert error
    assert work.call() == expected
    del error
    gc.collect()
    assert work.call() == expected


def test_an_error_while_a_step_is_recorded_leaves_the_model_usable(shared_model, works, monkeypatch):
    work = works["new graphs"]
    expected = work.call()
    work.prepare()

    def refuse(*_):
        raise gf.OutOfMemoryError("no room")

    with monkeypatch.context() as patch, pytest.raises(gf.OutOfMemoryError) as held:
        patch.setattr(shared_model.engine.runner.sampler, "record_draw", refuse)
        work.call()
    assert work.call() == expected
    assert held.value


def test_ctrl_c_as_a_batch_ends_restores_the_limits(shared_model, works):
    usual = shared_model.engine.limits

    def is_an_exit(frame, event):
        return event == "call" and frame.f_back.f_code.co_name == "generate_batch" and "exit" in frame.f_code.co_name

    error = interrupts.interrupt_at(1, works["shared prefixes"], counts=is_an_exit)
    assert error
    assert shared_model.engine.limits == usual


def test_ctrl_c_as_a_schedule_is_assumed_leaves_the_devices_own(device):
    def assume():
        with Assuming(device.capabilities.plainest(software=False)):
            pass

    for point in itertools.count(1):
        error = interrupts.interrupt_at(point, interrupts.Work(assume))
        assert device.capabilities is device.own_capabilities, point
        if error is None:
            break


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_300_real_interrupts_of_chat(tiny, model, tmp_path):
    expected = model.chat([{"role": "user", "content": "one"}], max_tokens=4).text.encode() + b"\n"
    command, rng = [sys.executable, "-m", "gpuffn", "chat", tiny("llama")[0], "--max-tokens", "4"], random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with (tmp_path / "out").open("wb") as out, (tmp_path / "out").open("rb") as answers:
        process = subprocess.Popen(command, cwd=ROOT, stdout=out, **pipes)
        (watchdog := threading.Timer(240, process.kill)).start()

        def ask(lines, until):
            process.stdin.write(lines)
            seen = b""
            while until not in seen:
                seen += (line := process.stderr.readline())
                assert line, seen.decode()

        def seconds_for_a_right_answer():
            ask(b"/reset\n/help\n", b"Alt-Enter")
            answers.read()
            start = time.perf_counter()
            ask(b"one\n", b"Prefill")
            assert answers.read() == expected
            return time.perf_counter() - start

        try:
            seconds = min(seconds_for_a_right_answer(), seconds_for_a_right_answer())
            for _ in range(300):
                process.stdin.write(b"/reset\ntwo\n")
                time.sleep(rng.uniform(0, seconds))
                process.send_signal(signal.SIGINT)
                ask(b"\n", b"Stopped.\n")
                seconds_for_a_right_answer()
            process.communicate(timeout=30)
            assert process.returncode == 0
        finally:
            watchdog.cancel()
            process.kill()

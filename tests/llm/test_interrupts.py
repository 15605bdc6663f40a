import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from tests.support import ROOT, run_python


@pytest.mark.parametrize(("name", "count"), [("llama", 1000), ("qwen3.5", 100)])
def test_ctrl_c_at_seeded_points(name, count, tiny):
    done = run_python("-m", "tests.llm.interrupts", tiny(name)[0], count, timeout=600)
    assert (done.returncode, done.stdout) == (0, f"{count}\n"), done.stderr[-3000:]
    assert "Exception ignored" not in done.stderr, done.stderr[-3000:]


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

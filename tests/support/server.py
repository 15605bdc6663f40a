import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import types
import urllib.request
from pathlib import Path

import openai

from tests.support import ROOT

_FAULTY = """
import itertools, gpuffn.cli, gpuffn.engine.runner as module
run, numbers = module.Runner.run, itertools.count()
def faulty(runner, *arguments):
    number = next(numbers)
    {}
    return run(runner, *arguments)
module.Runner.run = faulty
gpuffn.cli.main()
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serving(*arguments, fault="", module="gpuffn", **environment):
    """A real server on a free loopback port. It must not have logged a traceback by the end.

    `fault` is Python that it runs before each step, with the step's `number` and its `runner`.
    """
    program = ["-c", _FAULTY.format(fault)] if fault else ["-m", module]
    command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stderr=errors)
        try:
            wait_until(lambda: "/v1" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            host = re.search(r"http://(\S+)/v1", log.read_text())[1]

            def sequences():
                with urllib.request.urlopen(f"http://{host}/health") as reply:
                    return json.load(reply)["sequences"]

            client = openai.OpenAI(base_url=f"http://{host}/v1", api_key="none", max_retries=0)
            yield types.SimpleNamespace(host=host, client=client, process=process, sequences=sequences, log=log)
        finally:
            process.terminate()
            process.wait(60)
        assert "Traceback" not in log.read_text(), log.read_text()

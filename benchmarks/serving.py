"""The server's CPU time for each streamed token, beside llama-server's, on a driver whose GPU takes none.

scripts/mock-gpu navi21 python -m benchmarks.serving
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import psutil

from benchmarks.report import Report
from tests.support import llama_cpp
from tests.support.server import serving, wait_until

TOKENS, ROUNDS, MOST_CLIENTS, CONTEXT = 256, 7, 32, 512
WORD = "wordwordwords"


def with_a_word_for_token_0(path):
    """This GPU's logits are all 0, and gpuffn reads token 0. As a special token, that would not be streamed."""
    shutil.copy(llama_cpp.smollm2_gguf(), path)
    reader = gguf.GGUFReader(path, "r+")
    spellings, types = (reader.fields[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    spellings.parts[spellings.data[0]][:] = list(WORD.encode())
    types.parts[types.data[0]][:] = gguf.TokenType.NORMAL
    reader.data.flush()
    return path


def answers(host):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{host}/health"):
        return True


@contextlib.contextmanager
def llama_server(path, adapter):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    sizes = "-ngl", 99, "-np", MOST_CLIENTS, "-c", MOST_CLIENTS * CONTEXT
    command = [llama_cpp.installed("bin/llama-server"), "-m", path, *sizes, "--port", port, "--offline", "--no-webui"]
    log = path.with_suffix(".log")
    with log.open("w") as errors, subprocess.Popen(list(map(str, command)), stdout=errors, stderr=errors) as process:
        try:
            wait_until(lambda: answers(f"127.0.0.1:{port}"))
            assert adapter.name.removesuffix(" via Vulkan") in log.read_text(), "llama-server is on another device"
            yield f"127.0.0.1:{port}", process
        finally:
            process.terminate()


def stream(host, number):
    messages = [{"role": "user", "content": f"Tell story {number}."}]
    body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with contextlib.closing(http.client.HTTPConnection(host)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        text = connection.getresponse().read().decode()
    assert f'"completion_tokens":{TOKENS},' in text, text[-500:]
    return len(re.findall('"content":"[^"]', text))


def seconds_a_token(host, process, clients):
    """The CPU time of all its threads, and how many tokens an event had."""
    requests = max(8, clients)
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        events = sum(pool.map(stream, [host] * requests, range(requests)))
    seconds = sum(psutil.Process(process.pid).cpu_times()[:2]) - before
    return seconds / (requests * TOKENS), requests * TOKENS / events


def main():
    if "MOCK_GPU" not in os.environ:
        sys.exit("Run this under scripts/mock-gpu, as make bench-host does: elsewhere the GPU's time is counted too.")
    report = Report("serving")
    with tempfile.TemporaryDirectory() as folder:
        path = with_a_word_for_token_0(Path(folder, "model.gguf"))
        options = "--parallel", MOST_CLIENTS, "--context", CONTEXT
        with serving(path, *options) as ours, llama_server(path, report.info) as theirs:
            servers = {"gpuffn": (ours.host, ours.process), "llama-server": theirs}
            for clients, target in [(1, 1.0), (MOST_CLIENTS, 0.5)]:
                rounds = [
                    {name: seconds_a_token(*server, clients) for name, server in servers.items()}
                    for _ in range(1 + ROUNDS)
                ][1:]  # The first compiles the shaders.
                title = f"a streamed token, {clients} at once"
                seconds = {name: statistics.median(each[name][0] for each in rounds) for name in servers}
                for name, value in seconds.items():
                    report.add(f"{title}, {name}", 1e6 * value, "µs")
                    report.add(f"{title}, {name}, tokens in an event", rounds[-1][name][1])
                ratio = seconds["gpuffn"] / seconds["llama-server"]
                report.add(f"{title}, gpuffn over llama-server", ratio, "×", at_most=target)


if __name__ == "__main__":
    main()

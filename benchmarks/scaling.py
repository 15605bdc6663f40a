"""The host's work must grow no faster than the job, and a huge text must be refused quickly, in little memory."""

import contextlib
import itertools
import json
import pydoc_data.topics
import time
from pathlib import Path

import httpx2

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.engine.request import Output
from gpuffn.llm.loading import make_plan
from gpuffn.llm.prompts import Prompts
from gpuffn.training.examples import ExampleReader
from tests.support import MINILM, SMOLLM2, run_python
from tests.support.server import serving

PROSE = "".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore").decode()
HUGE = (PROSE * (16_000_000 // len(PROSE) + 1))[:16_000_000]


def generating(prompts, ids, **options):
    """All that the host does for each token of an answer, with no model to wait for."""

    def job():
        generation = prompts.prepare([{"role": "user", "content": "Go on."}], options)
        generation.begin(0)
        for token in ids:
            generation.mask()
            generation.edits([])
            generation.accept(Output(token))
        assert generation.tokens == ids

    return job


def array(prompts, tokens):
    text = json.dumps([{"id": index} for index in range(tokens)])
    schema = {"type": "array", "items": {"type": "object", "properties": {"id": {"type": "integer"}}}}
    return generating(prompts, prompts.tokenizer.encode(text)[:tokens], schema=schema)


def penalty(prompts, tokens):
    return generating(prompts, prompts.tokenizer.encode(PROSE)[:tokens], frequency_penalty=0.5)


def conversation(turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": f"This is message number {index}."} for index in range(turns)]


def refusal(prompts, turns):
    messages = conversation(turns)

    def job():
        with contextlib.suppress(gf.ArgumentError):
            prompts.prepare(messages, {})
            raise AssertionError("It was not refused.")

    return job


def training_row(prompts, turns):
    reader = ExampleReader(prompts)
    row = {"messages": conversation(turns)}
    return lambda: reader.read(row)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def peak_megabytes(status):
    """From a process's status, as Linux gives it."""
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def embedding(report, truncate):
    with serving(MINILM, *["--truncate"] * truncate) as server, httpx2.Client(timeout=120) as client:

        def post(text):
            body = json.dumps({"input": text}).encode()
            start = time.perf_counter()
            reply = client.post(
                f"http://{server.host}/v1/embeddings", content=body, headers={"Content-Type": "application/json"}
            )
            assert reply.status_code == (200 if truncate else 400), reply.text
            return time.perf_counter() - start

        status = Path(f"/proc/{server.process.pid}/status")
        usual_seconds = min(post(PROSE[:5000]) for _ in range(2))
        usual_peak = peak_megabytes(status.read_text())
        name = f"16 MB to /v1/embeddings, {'cut' if truncate else 'refused'}, beyond 5 kB"
        report.add(name, post(HUGE) - usual_seconds, "s", at_most=1)
        report.add(f"{name}: peak memory", peak_megabytes(status.read_text()) - usual_peak, "MB", at_most=200)


def piped(text):
    """The seconds and megabytes that `gpuffn run` takes to refuse a text."""
    program = (
        "import atexit, gpuffn.cli; atexit.register(lambda: print(open('/proc/self/status').read())); gpuffn.cli.main()"
    )
    start = time.perf_counter()
    done = run_python("-c", program, "run", SMOLLM2, input=text)
    assert "must fit the context" in done.stderr, done.stderr
    return time.perf_counter() - start, peak_megabytes(done.stdout)


def main():
    report = Report("scaling")
    plan = make_plan(SMOLLM2)
    jobs = [
        ("A schema's array of 13,000 tokens", array, 13_000, 32_768),
        ("frequency_penalty over 30,000 tokens", penalty, 30_000, 32_768),
        ("Refusing 50,000 turns", refusal, 50_000, 8192),
        ("A training row of 200 turns", training_row, 200, 8192),
    ]
    for name, make, size, context in jobs:
        prompts = Prompts(plan, context)
        small, large = make(prompts, size // 10), make(prompts, size)
        times = [(seconds(small), seconds(large)) for _ in range(5)]
        tenth, whole = (min(each) for each in zip(*times, strict=True))
        report.add(name, whole, "s")
        report.add(f"{name}, over a tenth of that", whole / tenth, "×", at_most=12)
    for truncate in (False, True):
        embedding(report, truncate)
    usual_seconds, usual_peak = piped(PROSE[:60_000])
    huge_seconds, huge_peak = piped(HUGE)
    report.add("16 MB piped to run, refused, with the start of the process", huge_seconds, "s")
    report.add("16 MB piped to run, beyond 60 kB", huge_seconds - usual_seconds, "s", at_most=1)
    report.add("16 MB piped to run, beyond 60 kB: peak memory", huge_peak - usual_peak, "MB", at_most=200)


if __name__ == "__main__":
    main()

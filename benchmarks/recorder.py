"""300 small ops: a replay beside bare wgpu-py calls, and one recording beside 300 submits."""

import statistics
import time

import numpy as np

import gpuffn as gf
from benchmarks.report import Report
from gpuffn.bench.timing import median_seconds

OPS, SIZE = 300, 64


def bare_calls(device, graph):
    """The graph's own pipelines, bind groups and grids, through nothing but wgpu-py."""
    ((compute_pass,),) = graph._bound.submits
    launches = [(each.pipeline, each.bind_group, each.offsets, each.grid) for each in compute_pass.launches]

    def submit():
        encoder = device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bind_group, offsets, grid in launches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bind_group, offsets)
            compute.dispatch_workgroups(*grid)
        compute.end()
        device.queue.submit([encoder.finish()])

    return submit


def main():
    report, device, rng = Report("recorder"), gf.default_device(), np.random.default_rng(0)
    start, norm = gf.tensor(rng.normal(size=SIZE)), gf.tensor(np.ones(SIZE))
    weight = gf.weight(rng.normal(size=(SIZE, SIZE)), "q8_0")

    def chain(rmsnorm, linear, *recorder):
        x = start
        for _ in range(OPS // 2):
            x = linear(*recorder, rmsnorm(*recorder, x, norm), weight)
        return x

    def by_itself(record):
        def submit(*operands):
            with gf.CommandRecorder() as recorder:
                return record(recorder, *operands)

        return submit

    def separately():
        return chain(by_itself(gf.record_rmsnorm), by_itself(gf.record_linear)).numpy()

    def eagerly():
        return chain(gf.run_rmsnorm, gf.run_linear).numpy()

    def recorded():
        with gf.CommandRecorder() as recorder:
            x = chain(gf.record_rmsnorm, gf.record_linear, recorder)
        return x.numpy()

    recorder = gf.CommandRecorder()
    result, graph = chain(gf.record_rmsnorm, gf.record_linear, recorder), recorder.capture()
    graph.replay()
    assert result.numpy().tobytes() == separately().tobytes() == recorded().tobytes() == eagerly().tobytes()

    submits = {"replay": graph.replay, "bare wgpu-py": bare_calls(device.wgpu, graph)}
    samples = {name: [] for name in submits}
    for _ in range(100):
        for name, submit in submits.items():
            began = time.thread_time()  # this thread's alone: a software adapter's workers may take its core
            submit()
            samples[name].append(time.thread_time() - began)
            device.synchronize()
    host = {name: statistics.median(each) for name, each in samples.items()}
    whole = median_seconds({"300 submits": separately, "300 run_ calls": eagerly, "one recording": recorded}, 10)
    for name, seconds in host.items():
        report.add(f"host time, {name}", 1e3 * seconds, "ms")
    report.add("host time, replay over bare", host["replay"] / host["bare wgpu-py"], "×", at_most=1.3)
    for name, seconds in whole.items():
        report.add(f"end to end, {name}", 1e3 * seconds, "ms")
    report.add(
        "one recording's speed-up over 300 submits", whole["300 submits"] / whole["one recording"], "×", at_least=3
    )


if __name__ == "__main__":
    main()

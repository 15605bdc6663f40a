"""gpuffn bench"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from gpuffn.bench.calls import measure_calls
from gpuffn.bench.ceilings import measure_ceilings
from gpuffn.bench.programs import measure_programs
from gpuffn.bench.suite import measure_kernels, measure_models
from gpuffn.cli import common


def _model_line(row: dict[str, Any]) -> str:
    if "skipped" in row:
        return f"{row['name']}: skipped, {row['skipped']}"
    return (
        f"{row['name']}: prefill of {row['prompt_tokens']} at {row['prefill_tokens_per_second']:.1f} tokens/s; decode at "
        f"{row['decode_tokens_per_second']:.1f} tokens/s, {row['decode_gb_per_second']:.1f} GB/s, "
        f"{row['share']:.0%} of the ceiling"
    )


def bench(
    seconds: Annotated[float, typer.Option(help="Skip a model that would take longer than this.")] = 90,
    adapter: common.Adapter = None,
    json: common.Json = False,
) -> None:
    """Measure the adapter's ceilings, kernels, small programs and whole models. Nothing is downloaded."""
    device = common.open_device(adapter)
    show = common.report_writer(json)
    ceilings = measure_ceilings(device)
    report: dict[str, Any] = {"adapter": device.info.name, "driver": device.info.driver, "ceilings": asdict(ceilings)}
    read, flops = ceilings.read_bytes_per_second / 1e9, 2 * ceilings.multiply_adds_per_second / 1e9
    show(f"Ceilings of {device.info.name}: reads {read:.1f} GB/s, f32 multiply-adds {flops:.1f} GFLOP/s\n")
    show(f"{'kernel':<44}{'ms':>10}{'rate':>10}{'':8}{'of ceiling':>11}")
    for row in measure_kernels(device, ceilings):
        report.setdefault("kernels", []).append(row)
        show(f"{row['name']:<44}{row['ms']:>10.3f}{row['rate']:>10.1f} {row['unit']:<7}{row['share']:>11.0%}")
    show(f"\n{'program':<44}{'ms':>10}{'dispatches':>12}")
    for row in measure_programs(device, seconds=0.3):
        report.setdefault("programs", []).append(row)
        show(f"{row['name']:<44}{row['ms']:>10.3f}{row['dispatches']:>12}")
    show(f"\n{'call, with no recorder':<44}{'µs':>10}")
    for name, microseconds in measure_calls(device, seconds=1).items():
        report.setdefault("calls", []).append({"name": name, "microseconds": microseconds})
        show(f"{name:<44}{microseconds:>10.1f}")
    show("")
    for row in measure_models(device, ceilings, seconds):
        report.setdefault("models", []).append(row)
        show(_model_line(row))
    if json:
        common.print_json(report)

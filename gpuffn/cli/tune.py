"""gpuffn tune"""

from dataclasses import asdict

from gpuffn.bench import tune as tuner
from gpuffn.cli import common
from gpuffn.kernels.matrix_choice import time_matrix_units


def tune(adapter: common.Adapter = None, json: common.Json = False) -> None:
    """Time the candidate schedules on this adapter, and keep the fastest right ones for later runs."""
    device, results = common.open_device(adapter), []
    show = common.report_writer(json)
    for result in tuner.tune(device):
        results.append(result)
        show(result.problem)
        for name, ms in result.ms.items():
            show(
                f"  {name:<56}{ms:>10.3f} ms{'  default' * (name == result.default)}{'  chosen' * (name == result.choice)}"
            )
        for name, reason in result.dropped.items():
            show(f"  {name:<56}dropped: {reason}")
    if device.capabilities.matrix_units:
        show(f"Matrix units are {'faster' if time_matrix_units(device) else 'slower'} than the other schedules.")
    path = device.adapter_cache.write(
        "tuning", {result.problem: result.choice for result in results if result.choice != result.default}
    )
    common.note(f"Wrote {path}")
    if json:
        common.print_json({"adapter": device.info.name, "path": str(path), "results": list(map(asdict, results))})

"""gpuffn doctor"""

import importlib.metadata
import platform
from typing import Annotated, Any

import typer

from gpuffn.bench.diagnosis import diagnose
from gpuffn.cli import common
from gpuffn.llm.loading import make_plan
from gpuffn.runtime.adapter_info import AdapterInfo
from gpuffn.runtime.adapters import adapters
from gpuffn.runtime.device import Device
from gpuffn.runtime.probes import subgroup_size

_LIMITS = ("max-buffer-size", "max-storage-buffer", "max-compute", "min-storage")
_FEATURES = {"subgroup", "timestamp-query", "shader-f16"}


def _described(info: AdapterInfo) -> dict[str, Any]:
    limits = {name: value for name, value in info.limits.items() if name.startswith(_LIMITS)}
    return {
        "name": info.name,
        "kind": info.kind,
        "driver": info.driver,
        "webgpu": info.webgpu,
        "matrix_units": info.matrix_units and info.matrix_units._asdict(),
        "features": sorted(info.features & _FEATURES),
        "limits": limits,
    }


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Check the shaders of this model, from its headers alone.")
    ] = None,
    quantize: common.Quantize = None,
    precision: common.Precision = "fast",
    cache_dtype: common.CacheDtype = "f16",
    adapter: common.Adapter = None,
    json: common.Json = False,
    family: common.FamilyFiles = None,
) -> None:
    """List the adapters, and check every kernel and schedule against NumPy. The report suits a bug tracker."""
    show = common.report_writer(json)
    system = {package: importlib.metadata.version(package) for package in ("gpuffn", "wgpu", "numpy")}
    system |= {"Python": platform.python_version(), "system": platform.platform()}
    report: dict[str, Any] = {"system": system, "adapters": list(map(_described, adapters())), "checks": []}
    show(", ".join(f"{name} {version}" for name, version in system.items()))
    for index, each in enumerate(report["adapters"]):
        show(f"\nAdapter {index}: {each['name']} ({each['kind']}), {each['driver']}")
        show(f"    WebGPU: {each['webgpu']}")
        if each["matrix_units"]:
            show("    matrix units: {m} × {n} × {k}, in subgroups of {lanes}".format(**each["matrix_units"]))
        show(f"    features: {', '.join(each['features']) or 'none'}")
        for name, value in each["limits"].items():
            show(f"    {name}: {value:,}")

    device = Device(adapter)  # with no adapter, its error says what to install
    report |= {"adapter": device.info.name, "subgroup_size": subgroup_size(device)}
    show(f"\nRelative errors on {device.info.name}, subgroup size {report['subgroup_size'] or 'none'}:")
    for finding in diagnose(
        device, None if model is None else make_plan(model, quantize, device, precision, cache_dtype)
    ):
        report["checks"].append(finding._asdict())
        show(
            f"    FAILED: {finding.failure}: {finding.name}"
            if finding.failure
            else f"    ok  {finding.error:.0e}  {finding.name}"
        )
    failed = sum(bool(check["failure"]) for check in report["checks"])
    show(
        f"\n{failed} of {len(report['checks'])} checks failed."
        if failed
        else f"\nAll {len(report['checks'])} checks passed."
    )
    if json:
        common.print_json(report)
    raise typer.Exit(1 if failed else 0)

"""bench, tune and doctor. No assertion here is about a time."""

import dataclasses
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.bench import calls, ceilings, products, programs, suite, tune
from gpuffn.bench.models import Shape
from gpuffn.cli import app
from gpuffn.formats.table import FORMATS
from gpuffn.kernels import schedules
from gpuffn.runtime import adapters
from gpuffn.verify import case, families
from tests.support import run_cli, set_family


@pytest.mark.large
def test_doctor_passes(device):
    done = run_cli("doctor", "--json", GPUFFN_CHECKED_SHADERS="0")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [each["name"] for each in report["adapters"]] == [each.name for each in gf.adapters()]
    assert report["adapters"][0]["limits"]["max-buffer-size"] == gf.adapters()[0].limits["max-buffer-size"]
    assert len(report["checks"]) > 35
    assert all(check["error"] < (1e-2 if "8-bit" in check["name"] else 1e-3) for check in report["checks"])


def test_doctor_reports_a_wrong_kernel(monkeypatch):
    cases = [
        ("right", lambda: families.rprop(gf.default_device(), 5)),
        ("wrong", lambda: case.require_close([np.nan], [1])),
    ]
    monkeypatch.setattr("gpuffn.bench.diagnosis._cases", lambda device: cases)
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "FAILED: a wrong result" in result.stdout
    assert "1 of 2 checks failed" in result.stdout


@pytest.mark.parametrize(
    ("system", "words"), [("linux", "mesa-vulkan-drivers"), ("darwin", "Metal"), ("win32", "driver")]
)
def test_with_no_adapter_it_says_what_to_install(system, words, monkeypatch):
    monkeypatch.setattr(adapters, "_enumerate", tuple)
    monkeypatch.setattr(adapters, "sys", type("sys", (), {"platform": system}))
    assert words in str(CliRunner().invoke(app, ["doctor"]).exception)


@pytest.mark.large
def test_bench(device, monkeypatch):
    shapes = {"tiny": Shape(256, 512, 2, 4, 2, 300, False), "huge": Shape(2**14, 2**16, 1000, 64, 8, 300, True)}
    monkeypatch.setattr(suite, "SHAPES", shapes)
    monkeypatch.setattr(suite, "_cases", lambda device: [("copy", lambda: ceilings.copy(device, 1 << 16))])
    monkeypatch.setattr(programs, "PROGRAMS", programs.PROGRAMS[:1])
    monkeypatch.setattr(calls, "_OPS_IN_A_SAMPLE", 3)
    monkeypatch.setattr(calls, "_STEPS_IN_A_SAMPLE", 1)
    report = json.loads(CliRunner().invoke(app, ["bench", "--json"]).stdout)
    assert [each["dispatches"] for each in report["programs"]] == [1]
    assert {calls.BARE, calls.ADDITION} < {each["name"] for each in report["calls"]}
    (kernel,), (tiny, huge) = report["kernels"], report["models"]
    assert kernel["rate"] == pytest.approx(8 * 2**16 / kernel["ms"] / 1e6)
    assert kernel["share"] == pytest.approx(1e9 * kernel["rate"] / report["ceilings"]["read_bytes_per_second"])
    assert min(tiny["prefill_tokens_per_second"], tiny["decode_tokens_per_second"]) > 0
    assert "--seconds" in huge["skipped"]


def test_tuning_drops_a_wrong_schedule(device, monkeypatch):
    product, fused = products.Product(device, "q4_k", 256, 64, rotate=False), products.fused
    problem = schedules.Problem(1, 64, 256, ("q4_k",) * 2, True)
    right = schedules.candidates(device, problem)[-1]

    def mostly_wrong(schedule):
        is_right = schedule == schedules.make_schedule(device, problem, right)
        return lambda recorder, x, weights: fused()(recorder, x, weights if is_right else weights[::-1])

    monkeypatch.setattr(products, "fused", mostly_wrong)
    result = tune.tune_problem(product, 1)
    assert list(result.ms) == [result.choice] == [str(right)]
    assert "wrong result" in result.dropped[result.default]


@pytest.mark.parametrize("kind", ["hardware", "software"])
@pytest.mark.large
def test_every_candidate_is_right(kind, device, monkeypatch):
    set_family(monkeypatch, device, kind)
    product = products.Product(device, "q4_0", 288, 67, gated=False, rotate=False)
    for batch in (1, 5, 70):
        problem = schedules.Problem(batch, 67, 288, ("q4_0",), False)
        for recipe in schedules.candidates(device, problem):
            assert product.case(batch, products.fused(schedules.make_schedule(device, problem, recipe))).error < 1e-4


def test_the_cache_is_by_adapter_and_damage_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path / "new"))
    device, problem = gf.Device(), schedules.Problem(1, 4096, 4096, ("q4_k",), False)
    default, other = schedules.choose_schedule(device, problem), schedules.candidates(device, problem)[-1]
    path = device.adapter_cache.write("tuning", {schedules.problem_class(problem): str(other)})
    assert schedules.choose_schedule(gf.Device(), problem) == schedules.make_schedule(device, problem, other) != default
    assert (
        schedules.choose_schedule(
            gf.Device(dataclasses.replace(device.info, driver=f"{device.info.driver}.1")), problem
        )
        == default
    )
    for damage in [
        b"",
        b"\xff{",
        b"[1]",
        b"[" * 99_999,
        json.dumps({schedules.problem_class(problem): ["tiled", 9]}).encode(),
    ]:
        path.write_bytes(damage)
        assert schedules.choose_schedule(gf.Device(), problem) == default


def test_a_tuned_choice_serves_its_own_class_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path))
    device, tuned = gf.Device(), schedules.Problem(1, 4096, 4096, ("q4_k",), False)
    alike = tuned._replace(rows=2048, dtypes=("q4_0",))
    changes = [{"dtypes": ("q8_0",)}, {"dtypes": ("f16",)}, {"rows": 8192}, {"tokens": 4}, {"rows": 64}]
    others = [tuned._replace(**change) for change in changes]
    before = [schedules.choose_schedule(device, problem) for problem in (alike, *others)]
    recipe = schedules.candidates(device, tuned)[-1]
    device.adapter_cache.write("tuning", {schedules.problem_class(tuned): str(recipe)})
    assert schedules.choose_schedule(device, alike) == schedules.make_schedule(device, alike, recipe) != before[0]
    assert [schedules.choose_schedule(device, problem) for problem in others] == before[1:]


def test_tune_times_every_class(device, monkeypatch):
    def named(product, batch):
        dtype, (rows, columns), gated = product
        return schedules.problem_class(schedules.Problem(batch, rows, columns, (dtype,), gated))

    monkeypatch.setattr(products, "Product", lambda _, dtype, columns, rows, gated: (dtype, (rows, columns), gated))
    monkeypatch.setattr(tune, "tune_problem", named)
    shapes = [((9, 5), True), ((5, 9), True), ((9, 5), False), ((5, 9), False)]
    classes = {named((dtype, *shape), batch) for dtype in FORMATS for shape in shapes for batch in (1, 2, 16, 17, 999)}
    assert sorted(tune.tune(device)) == sorted(classes)

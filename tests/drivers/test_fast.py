"""What the default precision costs at real sizes: on an RX 6800's 8-bit dot products, and an RX 7900's matrix units."""

import numpy as np
import pytest

import gpuffn as gf
from gpuffn.engine.step_inputs import padded
from gpuffn.kernels.families import FAMILIES
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import Stage
from gpuffn.runtime.known_calls import KnownCalls
from gpuffn.verify import steps
from gpuffn.verify.experts import ExpertsUse
from tests.drivers import llama_8b
from tests.drivers.reports import loops_of
from tests.drivers.test_llama_8b import assert_fits, own_dispatches, own_report
from tests.drivers.test_models import assert_within_bounds

pytestmark = pytest.mark.drivers
TILE = FAMILIES["amd"].integer_tokens
LANE_WEIGHTS = 4 * 32  # that an invocation of the vector schedule in integers takes in one turn


def costs(report):
    assert report.main_loops
    return [loop.vector_instructions / loop.multiply_adds for loop in report.main_loops]


def instructions_for(tokens, full, shorter):
    """In the turns for that many tokens. A tile skips the tokens that it lacks, so two sizes give the cost of each."""
    each = (full.vector_instructions - shorter.vector_instructions) / 4
    return np.ceil(tokens / TILE) * (full.vector_instructions - TILE * each) + tokens * each


def at_two_tile_sizes(device, monkeypatch, reports):
    """The dearest loop of each report, with the usual tile and with one of four tokens fewer."""
    found = []
    for size in (TILE, TILE - 4):
        monkeypatch.setitem(FAMILIES, "amd", FAMILIES["amd"]._replace(integer_tokens=size))
        monkeypatch.setattr(device, "known_calls", KnownCalls())  # A trace would not follow that change.
        found.append([max(each.main_loops, key=lambda loop: loop.vector_instructions) for each in reports()])
    return list(zip(*found, strict=True))


@pytest.mark.parametrize("name", llama_8b.QUANTIZED)
@pytest.mark.parametrize(
    ("stage", "batch"), [(Stage.PROMPT, 9), (Stage.PROMPT, 64), (Stage.ANSWER, 8), (Stage.ANSWER, 31)]
)
def test_each_stage_fits_in_registers_and_fills_the_gpu(name, stage, batch, device, compiled):
    recorder = llama_8b.record(device, name, batch, stage, precision="fast")
    assert min(map(llama_8b.workgroups, own_dispatches(recorder, name))) >= 128
    assert_fits(recorder, compiled)


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("name", llama_8b.QUANTIZED)
def test_a_prompt_in_bytes(name, device, compiled):
    assert max(costs(own_report(device, compiled, name, 512, stage=Stage.PROMPT, precision="fast"))) <= 0.55


@pytest.mark.only_on("navi21")
@pytest.mark.parametrize("name", llama_8b.QUANTIZED)
def test_8_to_31_sequences_with_their_padding(name, device, compiled, monkeypatch):
    options = {"stage": Stage.ANSWER, "precision": "fast"}
    (loops,) = at_two_tile_sizes(device, monkeypatch, lambda: [own_report(device, compiled, name, 8, **options)])
    each = [instructions_for(padded(count, Stage.ANSWER), *loops) / (count * LANE_WEIGHTS) for count in range(8, 32)]
    print(f"{name}: {min(each):.2f} to {max(each):.2f}")
    assert max(each) <= 1.0


@pytest.mark.only_on("navi21")
def test_128_experts_on_a_prompt_with_their_padding(device, compiled, monkeypatch):
    def reports():
        before, problem = len(compiled), Problem(128, 768, 2048, ("q4_k", "q4_k", "q6_k"), True, "fast", Stage.PROMPT)
        with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
            ExpertsUse(problem, 128, 8, "silu").check(device)
        assert_within_bounds(compiled[before:])
        return [each.report for each in compiled[before:] if each.shader == "matmul/vector_integers.wgsl"]

    products, rng = at_two_tile_sizes(device, monkeypatch, reports), np.random.default_rng(0)
    assert len(products) == 2
    for tokens in (128, 192, 256):
        shares = np.bincount(np.concatenate([rng.permutation(128)[:8] for _ in range(tokens)]))
        each = [instructions_for(shares, *loops).sum() / (shares.sum() * LANE_WEIGHTS) for loops in products]
        print(f"{tokens} tokens: {each}")
        assert max(each) <= 1.0


@pytest.mark.only_on("navi31")
@pytest.mark.parametrize("name", llama_8b.PRODUCTS)
def test_a_prompt_on_matrix_units(name, device, compiled):
    report = own_report(device, compiled, name, 512, precision="fast")
    assert all(loop.count("v_wmma") for loop in report.main_loops)
    assert max(costs(report)) <= 0.13
    assert not report.faults


@pytest.mark.only_on("navi31")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_on_matrix_units(size, device, compiled):
    decide_on_matrix_units(device)
    before = len(compiled)
    with pytest.raises(gf.DeviceError, match="wrong result"):
        steps.attention(device, Heads(8, 2, size, 0.123), 512, 512, precision="fast")
    assert_within_bounds(compiled[before:], "attention/matrix")
    (report,) = (each.report for each in compiled[before:] if each.shader == "attention/matrix.wgsl")
    # The loop over positions has within it a loop over the keys' chunks and one over the values'.
    *chunk_loops, outer = sorted(
        (loop for loop in loops_of(report.text).values() if loop.count("v_wmma")), key=lambda loop: loop.multiply_adds
    )
    assert len(chunk_loops) == 2
    chunks = size // 64
    instructions = outer.vector_instructions + (chunks - 1) * sum(loop.vector_instructions for loop in chunk_loops)
    print(f"heads of {size}: {instructions / (chunks * outer.multiply_adds):.2f}")
    assert instructions / (chunks * outer.multiply_adds) <= 0.5

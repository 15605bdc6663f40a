"""Whole models are built and submitted, and every pipeline of theirs is held to the bounds."""

import itertools

import pytest
from typer.testing import CliRunner

import gpuffn as gf
from gpuffn.bench import tensor_ops
from gpuffn.cli import app
from gpuffn.formats.table import FORMATS
from gpuffn.kernels.kv_cache import Heads
from gpuffn.kernels.matrix_choice import decide_on_matrix_units
from gpuffn.kernels.problem import Problem
from gpuffn.kernels.stages import Stage
from gpuffn.verify import lora, steps
from gpuffn.verify.experts import ExpertsBackwardUse, ExpertsUse
from gpuffn.verify.products import MatmulUse
from tests.drivers.compiler import GPU
from tests.support import llama_cpp
from tests.support.tiny_models import tiny_model
from tests.support.workloads import exercise

pytestmark = pytest.mark.drivers


def assert_within_bounds(pipelines, folder="matmul/"):
    assert any(each.shader.startswith(folder) for each in pipelines)
    faults = [f"{each.shader}: {fault}, with {each.options}" for each in pipelines for fault in each.report.faults]
    assert not faults, "\n".join(faults)


def test_gpuffn_run(compiled):
    before, prompt = len(compiled), "What is the capital of France?"
    done = CliRunner().invoke(app, ["run", str(llama_cpp.smollm2_gguf()), prompt, "--max-tokens", "4"])
    assert done.exit_code == 0, done.exception
    assert "Decode: " in done.stderr
    on_matrices = {each.shader for each in compiled[before:] if "v_wmma" in each.report.text}
    assert on_matrices == ({"matmul/matrix.wgsl", "attention/matrix.wgsl"} if GPU == "navi31" else set())
    assert_within_bounds(compiled[before:])


@pytest.mark.parametrize("options", [{"precision": "exact"}, {}], ids=["exact", "fast"])
def test_smollm2(options, device, compiled):
    before, model = len(compiled), gf.load(llama_cpp.smollm2_gguf(), device=device, progress=False, **options)
    exercise(model, prompts=(1, 13, 33, 65, 600), batches=(2, 4, 8))
    assert_within_bounds(compiled[before:])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama3", "f16"),
        ("qwen2", "q8_0"),
        ("qwen3", "bf16"),
        ("phi3", "f32"),
        ("gemma3", "q5_0"),
        ("gemma4 edge", "q4_k"),
        ("qwen3.5", "q6_k"),
        ("gpt-oss", "q8_0"),
    ],
)
def test_other_architectures(name, dtype, device, compiled, tmp_path):
    tiny_model(name, tmp_path, hidden_size=256, intermediate_size=512)  # whole blocks of every dtype
    before, model = len(compiled), gf.load(tmp_path, dtype, device=device, progress=False)
    exercise(model, prompts=(1, 33, 200), batches=(3, 8))
    assert_within_bounds(compiled[before:])


@pytest.mark.parametrize("dtype", ["f16", "q8_0"])
@pytest.mark.parametrize(("size", "group"), [(64, 3), (96, 1), (128, 4), (128, 8), (256, 2), (512, 8)])
def test_attention_of_real_sizes(size, group, dtype, device, compiled):
    before, heads = len(compiled), Heads(2 * group, 2, size, 1.0)
    for length, tokens, parts in [
        (70, 1, 1),
        (70, 9, 1),
        (300, 1, 1),
        (300, 9, 1),
        (300, 1, 2),
        (300, 9, 2),
        (1100, 1, 1),
    ]:
        with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
            steps.attention(device, heads, length, tokens, size == 64, size > 96, dtype, parts)
    assert_within_bounds(compiled[before:], "attention/")


@pytest.mark.parametrize("size", [128, 256])
def test_delta_net_of_real_sizes(size, device, compiled):
    before = len(compiled)
    with pytest.raises(gf.DeviceError, match="wrong result"):
        steps.delta_net(device, size, 4)
    assert_within_bounds(compiled[before:], "delta_net/")


@pytest.mark.parametrize(
    ("width", "hidden", "count", "chosen", "dtypes"),
    [
        (768, 2048, 128, 8, ("q4_k", "q4_k", "q6_k")),
        (14336, 4096, 8, 2, ("iq2_xxs", "iq2_xxs", "iq3_s")),
        (2880, 2880, 32, 4, ("mxfp4",) * 3),
    ],
    ids=["Qwen3 30B", "Mixtral", "gpt-oss 20B"],
)
def test_experts_of_real_sizes(width, hidden, count, chosen, dtypes, device, compiled):
    before, activation = len(compiled), "clamped_swiglu" if "mxfp4" in dtypes else "silu"
    decide_on_matrix_units(device)
    biases = dict.fromkeys(["biases", "down_biases"], "mxfp4" in dtypes)
    exact = [(tokens, "exact", Stage.ANY) for tokens in (1, 32, 512)]
    for tokens, precision, stage in [*exact, *((512, "fast", stage) for stage in Stage)]:
        problem = Problem(tokens, width, hidden, dtypes, True, precision, stage)
        with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
            ExpertsUse(problem, count, chosen, activation, residual=True, **biases).check(device)
    assert_within_bounds(compiled[before:])


@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "count", "chosen", "dtypes"),
    [(512, 512, 1024, 32, 8, ("bf16",) * 3), (128, 2880, 2880, 32, 4, ("mxfp4", "mxfp4", "q6_k"))],
    ids=["Granite 1B", "gpt-oss 20B"],
)
def test_the_gradients_of_experts(tokens, width, hidden, count, chosen, dtypes, device, compiled):
    before = len(compiled)
    decide_on_matrix_units(device)
    is_gpt_oss = "mxfp4" in dtypes
    problem = Problem(tokens, width, hidden, dtypes, gated=True, precision="fast")
    activation = "clamped_swiglu" if is_gpt_oss else "silu"
    forward = ExpertsUse(problem, count, chosen, activation, biases=is_gpt_oss, down_biases=is_gpt_oss)
    with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
        ExpertsBackwardUse(forward, renormalize=is_gpt_oss).check(device)
    assert_within_bounds(compiled[before:], "experts/gating_backward")


@pytest.mark.parametrize("dtype", [name for name, format in FORMATS.items() if format.grid])
def test_the_dtypes_with_grids(dtype, device, compiled):
    before = len(compiled)
    for tokens in (1, 4, 512):
        with pytest.raises(gf.DeviceError, match="wrong result"):
            MatmulUse(Problem(tokens, 14336, 4096, (dtype,) * 2, True), norm=True, activation="silu").check(device)
    assert_within_bounds(compiled[before:])


def test_an_encoder(device, compiled):
    before = len(compiled)
    gf.load("sentence-transformers/all-MiniLM-L6-v2", device=device).embed(["a few words"] * 50)
    assert_within_bounds(compiled[before:])


def test_fine_tuning_and_a_lora(device, compiled, tmp_path):
    tiny_model("llama", tmp_path, hidden_size=512, intermediate_size=1024, max_position_embeddings=1024)
    before, model = len(compiled), gf.load(tmp_path, "q4_k", device=device, progress=False)
    gf.finetune(model, [{"text": "ab" * 200}], steps=1, batch_size=1, dropout=0.1, progress=False)
    exercise(model, prompts=(1, 33), batches=(8,))
    assert_within_bounds(compiled[before:], "lora")


def test_a_bank_of_loras(device, compiled):
    before = len(compiled)
    schedules = [(True, 1, True), (False, 1, True), (False, 8, True), (False, 8, False)]
    for fused, schedule in itertools.product([False, True], schedules):
        with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
            lora.bank(device, fused, fused, *schedule)
    assert_within_bounds(compiled[before:], "lora_down")


def test_the_tensor_ops(device, compiled):
    before = len(compiled)
    for name in tensor_ops.OPS:
        with pytest.raises(gf.DeviceError, match="wrong result"):  # nothing is computed here
            tensor_ops.with_gradients(device, name)
    assert_within_bounds(compiled[before:], "tensor/")


def test_an_adapter_that_computes_nothing_is_refused(compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUFFN_VERIFY")
    tiny_model("llama", tmp_path)
    with pytest.raises(gf.DeviceError, match="cannot be trusted"):
        gf.load(tmp_path, device=gf.Device())

"""Every kernel and schedule through FXC, the compiler that wgpu uses on Direct3D 12. Under Wine nothing is computed."""

import contextlib
import types

import pytest

import gpuffn as gf
from gpuffn.bench import diagnosis
from gpuffn.formats.table import FORMATS, get_format
from gpuffn.kernels.matmul import Epilogue, Norm, record_matmul
from gpuffn.kernels.schedules import VARIANTS
from gpuffn.kernels.transposed import record_transposed_matmul
from gpuffn.runtime.declaration import KernelDeclaration
from gpuffn.runtime.passes import ComputePass
from gpuffn.runtime.planning import PlanningDevice
from gpuffn.runtime.weight import WeightBuffer
from tests import test_shader_text as shader_text
from tests.support import llama_cpp, run_cli, set_family
from tests.support.portability import uses_subgroups
from tests.support.saved_models import saved_model
from tests.support.workloads import exercise

pytestmark = pytest.mark.windows

SHAPES = {"aligned": (1024, 2048, (1, 4, 8, 32, 512)), "ragged": (67, 515, (1, 3, 19, 131))}
"""A product's rows, columns and batches."""
PRECISIONS = {"exact": {}, "fast": {"precision": "fast"}}


@pytest.fixture(scope="module")
def device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFFN_VERIFY", "0")  # an adapter that computes nothing would be refused
        yield gf.Device("d3d12")


@pytest.fixture
def watched(monkeypatch):
    """What FXC accepted and refused, even where the caller gets by without a shader."""
    compile = KernelDeclaration._compile
    seen = types.SimpleNamespace(accepted=[], refused=[])

    def watch(kernel, device, *arguments, **options):
        try:
            program = compile(kernel, device, *arguments, **options)
        except gf.Error as error:
            seen.refused.append(f"{kernel._source}, with {arguments[1:]}: {str(error)[:1500]}")
            raise
        if not isinstance(device, PlanningDevice):
            seen.accepted.append(kernel)
        return program

    monkeypatch.setattr(KernelDeclaration, "_compile", watch)
    monkeypatch.setattr(ComputePass, "encode", lambda *_: None)  # Wine would take minutes over computing nothing
    return seen


@pytest.fixture
def compiling(watched):
    """A block in which FXC must be given a new shader, and refuse none."""

    @contextlib.contextmanager
    def block():
        yield
        assert not watched.refused, "\n\n".join(watched.refused)
        assert watched.accepted

    return block


def record(device, dtypes, tokens, rows, columns, gated=False, **options):
    """With a norm if gated, and else with a bias and a residual."""
    weights = [WeightBuffer(device, get_format(dtype), (rows, columns)) for dtype in dtypes]
    width = rows if gated else rows * len(dtypes)
    x, output, residual, bias, scales = (
        gf.zeros(shape, device=device) for shape in ((tokens, columns), *[(tokens, width)] * 2, width, columns)
    )
    if gated:
        options |= {"norm": Norm(scales, 1e-5), "epilogue": Epilogue(activation="silu", gated=True)}
    else:
        options |= {"epilogue": Epilogue(bias=bias, residual=residual)}
    with gf.CommandRecorder(device) as recorder:
        record_matmul(recorder, x, weights, output, label="product", **options)


def test_it_is_fxc_that_compiles(device):
    """wgpu would prefer DXC if it were there, and Wine has a compiler of its own under FXC's name."""
    source = """@compute @workgroup_size(1) fn main() {
        var quad = array<vec4f, 2>();
        for (var i = 0u; i < u32(y[0]); i++) { quad[i % 2u][i % 4u] = y[i]; }
        y[0] = quad[0].x + quad[1].y;
    }"""
    with pytest.raises(gf.Error, match=r"(?s)FXC.*X35\d\d"):
        gf.Kernel(source, bindings={"y": gf.Write()}).run(1, y=gf.zeros(4, device=device))


def test_every_check_of_doctor(device, compiling):
    with compiling():
        for _, build in diagnosis._cases(device):
            try:
                build()
            except gf.DeviceError as error:
                assert "wrong result" in str(error)


def test_every_variant_of_the_other_kernels(device, compiling):
    with compiling():
        for kernel, options in [*shader_text.recurrent_variants(), *shader_text.other_variants()]:
            layouts, template = shader_text.variant(kernel, **options)
            code = kernel.compose(layouts, template)
            if not uses_subgroups(code) and "enable f16" not in code:  # FXC has neither
                with contextlib.suppress(gf.ShaderError):  # so that the block reports them all
                    kernel._compile(device, layouts, {}, template)


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize(("rows", "columns", "batches"), SHAPES.values(), ids=SHAPES)
def test_the_default_schedules(rows, columns, batches, precision, device, watched):
    for tokens in batches:
        record(device, ["q4_k"] * 2, tokens, rows, columns, gated=True, **precision)
        record(device, ["q4_k", "q6_k"], tokens, rows, columns, **precision)
    assert not watched.refused  # and perhaps none is new: an adapter may serve "fast" with the exact shaders


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_schedule(variant, device, watched):
    """At a batch of one and at a large one, unless it is only for one of those or needs what FXC lacks."""
    refusals = []
    for rows, columns, batches in SHAPES.values():
        for tokens in (batches[0], batches[-1]):
            try:
                record(device, ["q4_k"] * 2, tokens, rows, columns, gated=True, variant=variant)
            except gf.ArgumentError as error:
                refusals.append(str(error))
    assert not watched.refused
    assert len(refusals) < 4 or any("subgroup" in each or "matrix units" in each for each in refusals)


@pytest.mark.parametrize("dtype", ["q4_k", "f16"])
def test_the_transposed_product(dtype, device, compiling):
    with compiling(), gf.CommandRecorder(device) as recorder:
        weight = WeightBuffer(device, get_format(dtype), (515, 256))
        record_transposed_matmul(recorder, gf.zeros((131, 515), device=device), [weight])


def test_every_dtype(device, compiling):
    with compiling():
        for dtype in FORMATS:
            for tokens in (1, 64):
                record(device, [dtype], tokens, 256, 512)


@pytest.mark.parametrize("family", ["hardware", "software"], ids=["a GPU's schedules", "WARP's schedules"])
def test_smollm2(family, device, compiling, monkeypatch):
    set_family(monkeypatch, device, family)
    with compiling():
        exercise(
            gf.load(llama_cpp.smollm2_gguf(), device=device),
            prompts=(1, 300),
            batches=() if family == "software" else (4,),
        )


@pytest.mark.parametrize("name", ["gemma4 edge", "qwen3.5"])
def test_other_architectures(name, device, compiling):
    with compiling():
        exercise(gf.load(saved_model(name), device=device), prompts=(1, 100), batches=())


def test_gpuffn_run():
    arguments = saved_model("llama"), "What is the capital of France?", "--max-tokens", 4, "--adapter", "d3d12"
    done = run_cli("run", *arguments, GPUFFN_VERIFY="0")
    assert done.returncode == 0, done.stderr
    assert "via D3D12" in done.stderr
    assert "Decode: " in done.stderr


def test_an_adapter_that_computes_nothing_gives_no_answer():
    done = run_cli("run", saved_model("llama"), "Hello", "--adapter", "d3d12", GPUFFN_VERIFY="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot be trusted" in done.stderr

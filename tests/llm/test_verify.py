"""The check of an adapter before a model trusts it."""

import dataclasses
import json
import shutil

import pytest
import wgpu

import gpuffn as gf
from gpuffn.bench.diagnosis import diagnose
from gpuffn.llm.plan import Plan
from gpuffn.runtime import adapters
from gpuffn.runtime import device as device_module
from gpuffn.runtime.declaration import KernelDeclaration
from gpuffn.verify import indexing, products, proof, uses
from tests.llm.test_architectures import IDS, decoded_logits, oracle_logits
from tests.support import ROOT, assert_close, run_python, set_family


@pytest.fixture(autouse=True)
def verifying(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUFFN_VERIFY")
    monkeypatch.setenv("GPUFFN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def checks_run(monkeypatch):
    run = []
    for kind in uses.Use.__subclasses__():
        monkeypatch.setattr(kind, "check", lambda use, device, check=kind.check: run.append(use) or check(use, device))
    return run


@pytest.fixture
def plant(monkeypatch):
    """plant(old, new) changes the composed text of every shader that is compiled from then on, on some adapters."""

    def change(old, new, where=lambda device: True):
        compile = KernelDeclaration._compile

        def planted(kernel, device, *arguments):
            with pytest.MonkeyPatch.context() as patch:
                if where(device):
                    compose = kernel.compose
                    patch.setattr(kernel, "compose", lambda *given: compose(*given).replace(old, new))
                return compile(kernel, device, *arguments)

        monkeypatch.setattr(KernelDeclaration, "_compile", planted)

    return change


NOTHING_IS_STORED = "output_store(at, value);", "output_store(at, 0.0);"


def pipelines(device):
    return {key for key in device.cache if isinstance(key, tuple) and isinstance(key[0], KernelDeclaration)}


def exercise(model):
    for length in (3, 6, 12, 30, 70):
        model.generate([length] * length, max_tokens=2)
    model.generate([1, 2], max_tokens=2, temperature=1.0, top_k=5, top_p=0.5, logprobs=2, presence_penalty=1)
    model.generate_batch([[1, 2], [3]], max_tokens=3, progress=False)


@pytest.mark.parametrize(
    ("name", "family"), [("llama", "software"), ("llama", "nvidia"), ("gemma4 edge", "amd"), ("qwen3.5", "software")]
)
def test_doctor_checks_every_shader_that_a_model_uses(name, family, tiny, monkeypatch):
    monkeypatch.setenv("GPUFFN_VERIFY", "0")
    set_family(monkeypatch, device := gf.Device(), family)
    findings = list(diagnose(device, Plan(tiny(name)[0], like=device)))
    assert [each for each in findings if each.failure] == []
    checked = pipelines(device)
    exercise(gf.load(tiny(name)[0], device=device))
    assert pipelines(device) == checked


def test_a_check_is_made_once_for_an_adapter_a_driver_and_a_text(tiny, checks_run, monkeypatch):
    def checks_of_a_new_device(info=None):
        checks_run.clear()
        gf.load(tiny("llama")[0], device=gf.Device(info)).generate([1, 2, 3], max_tokens=2, logprobs=1)
        return {type(use) for use in checks_run}

    kinds, info = (
        {
            products.MatmulUse,
            uses.AttentionUse,
            indexing.EmbeddingUse,
            indexing.GatherUse,
            uses.LogitsUse,
            uses.SamplingUse,
        },
        gf.default_device().info,
    )
    assert checks_of_a_new_device() == kinds
    assert checks_of_a_new_device() == set()
    assert checks_of_a_new_device(dataclasses.replace(info, driver=f"{info.driver}.1")) == kinds
    monkeypatch.setattr(proof, "_shaders_digest", lambda: "edited")
    assert checks_of_a_new_device() == kinds
    monkeypatch.setattr(proof, "_shaders_digest", lambda: "edited again")
    monkeypatch.setenv("GPUFFN_VERIFY", "0")
    assert checks_of_a_new_device() == set()


def test_a_cache_that_cannot_be_written_or_read_stops_nothing(tiny, tmp_path, checks_run, monkeypatch):
    path = gf.Device().adapter_cache.path("checks")
    path.write_text(json.dumps({"shaders": proof._shaders_digest()})[:-1])
    (tmp_path / "file").touch()
    for folder in (path.parent, tmp_path / "file" / "cache"):
        checks_run.clear()
        monkeypatch.setenv("GPUFFN_CACHE_DIR", str(folder))
        gf.load(tiny("llama")[0], device=gf.Device())
        assert checks_run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vec4f(unpack4xU8(word))", "vec4f(unpack4xU8(word).yxzw)"),
        ("low0 = multiply_add(low, x0, low0);", ""),
        ("total += weights0;", "total += 0.5 * weights0;"),
    ],
    ids=["decoder", "tiled product", "attention"],
)
def test_a_wrong_schedule_gives_way_to_a_right_one(old, new, tiny, plant, monkeypatch):
    folder, quantize = tiny("llama")[0], "q8_0" if "unpack4xU8" in old else None
    expected = gf.load(folder, quantize).logits(IDS) if quantize else oracle_logits(tiny("llama")[1], IDS)
    plant(old, new)
    set_family(monkeypatch, device := gf.Device(), "amd")
    with pytest.warns(UserWarning, match="A slower schedule is used .* a wrong result"):
        assert_close(decoded_logits(gf.load(folder, quantize, device=device), IDS, 30), expected[29:], 3e-3)


def test_a_named_adapter_that_is_wrong_is_an_error_each_time(device, tiny, plant, checks_run, monkeypatch):
    plant(*NOTHING_IS_STORED)
    monkeypatch.setattr(device_module, "_default", None)
    monkeypatch.setenv("GPUFFN_ADAPTER", "0")
    monkeypatch.setenv("GPUFFN_WEBGPU", device.info.webgpu)  # or wgpu-native would be tried in place of Dawn
    with pytest.raises(gf.DeviceError, match=r"cannot be trusted: .* product"):
        gf.load(tiny("llama")[0], device=gf.Device())
    checks_run.clear()
    with pytest.raises(gf.DeviceError, match=r"cannot be trusted: .* product"):
        gf.load(tiny("llama")[0])
    assert not checks_run


@pytest.fixture
def twins(device, monkeypatch):
    """Two adapters and no default device yet."""
    infos = [dataclasses.replace(device.info, name=f"{device.info.name} {word}") for word in ("first", "second")]
    monkeypatch.setattr(adapters, "_enumerate", lambda: infos)
    monkeypatch.setattr(device_module, "_default", None)
    monkeypatch.delenv("GPUFFN_ADAPTER", raising=False)
    return infos


def test_a_wrong_default_gives_way_to_the_next_adapter(twins, tiny, plant):
    plant(*NOTHING_IS_STORED, where=lambda device: device.info is twins[0])
    with pytest.warns(UserWarning, match="first cannot be trusted.* The default device is now .* second"):
        model = gf.load(tiny("llama")[0])
    assert model.device is gf.default_device()
    assert model.device.info is twins[1]
    assert_close(model.logits(IDS), oracle_logits(tiny("llama")[1], IDS), 3e-3)


def test_a_device_that_cannot_be_created_is_not_called_lost(twins):
    class Refusing:
        def request_device_sync(self, **options):
            raise wgpu.GPUValidationError("Parent device is lost")

    twins[0] = dataclasses.replace(twins[0], webgpu="wgpu", wgpu=Refusing())
    with pytest.raises(gf.DeviceError, match=r"No device could be created on .* first: the driver refused$"):
        gf.Device(0)
    with pytest.warns(UserWarning, match="No device could be created.* The default device is .* second"):
        assert gf.default_device().info is twins[1]


def test_the_command_line_fails_on_an_edited_shader_that_is_wrong(tiny, tmp_path):
    for folder in ("gpuffn", "shaders"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def run():
        code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import gpuffn.cli; gpuffn.cli.main()"
        return run_python("-c", code, "run", tiny("llama")[0], "Hello", "--raw", "--max-tokens", 2, "--adapter", 0)

    assert run().returncode == 0
    shader = tmp_path / "shaders" / "matmul" / "epilogue.wgsl"
    shader.write_text(shader.read_text(encoding="utf-8").replace(*NOTHING_IS_STORED), encoding="utf-8")
    done = run()
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot be trusted" in done.stderr

"""On a local Ray instance."""

import dataclasses
import json
import os
import signal

import pytest
import ray

import gpuffn as gf
import gpuffn.ray
from tests.support import run_python
from tests.support.tiny_models import tiny_model

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # no reports, and only loopback


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model("llama", folder := tmp_path_factory.mktemp("ray"))
    return folder


@pytest.mark.large
def test_a_killed_actor_and_a_bad_row_lose_no_row(folder, tmp_path, monkeypatch):
    class Mortal(gpuffn.ray.Generate):
        def __call__(self, batch):
            result = super().__call__(batch)
            if 20 in batch["id"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result | {"process": [os.getpid()] * len(batch["id"])}

    prompts = {index: f"prompt {index % 5}" for index in range(40)} | {7: "x" * 999, 13: None}
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=200 << 20, _node_ip_address="127.0.0.1")
    try:
        rows = ray.data.from_items(
            [{"id": index, "prompt": prompt} for index, prompt in prompts.items()], override_num_blocks=10
        )
        options = {"fn_constructor_args": [folder], "fn_constructor_kwargs": {"max_tokens": 5}, "batch_size": 4}
        results = rows.map_batches(Mortal, compute=ray.data.ActorPoolStrategy(size=2), **options).take_all()
    finally:
        ray.shutdown()
    assert (tmp_path / "killed").exists()
    assert len({row["process"] for row in results}) >= 2
    assert sorted(row["id"] for row in results) == list(prompts)
    assert {row["id"] for row in results if row["error"]} == {7, 13}
    model = gf.load(folder)
    assert all(row["error"] or row["text"] == model.generate(row["prompt"], max_tokens=5).text for row in results)


def test_each_actor_takes_the_gpu_that_ray_gave_it(device, monkeypatch):
    kinds = [("discrete", "Vulkan"), ("discrete", "Vulkan"), ("discrete", "D3D12"), ("software", "Vulkan")]
    found = [
        dataclasses.replace(device.info, name=str(i), kind=kind, backend=backend)
        for i, (kind, backend) in enumerate(kinds)
    ]
    monkeypatch.setattr(gpuffn.ray, "adapters", lambda: found)
    for ids, expected in [([], None), (["0"], found[0]), ([1], found[1])]:
        monkeypatch.setattr(ray, "get_gpu_ids", lambda ids=ids: ids)
        assert gpuffn.ray.assigned_adapter() is expected
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [2])
    with pytest.raises(gf.DeviceError, match="finds 2"):
        gpuffn.ray.assigned_adapter()


@pytest.mark.parametrize(("variable", "expected"), [("CUDA_VISIBLE_DEVICES", 3), ("HIP_VISIBLE_DEVICES", 2)])
def test_rays_number_counts_one_vendors_gpus(variable, expected, device, monkeypatch):
    vendors = [0x1002, 0x10DE, 0x1002, 0x10DE, 0x8086]
    found = [dataclasses.replace(device.info, kind="discrete", vendor_id=vendor) for vendor in vendors]
    monkeypatch.setattr(gpuffn.ray, "adapters", lambda: found)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [1])
    monkeypatch.setenv(variable, "1")
    assert gpuffn.ray.assigned_adapter() is found[expected]


@pytest.mark.large
def test_the_demo(folder, tmp_path):
    lines = ['{"prompt": "é"}', "{not json", '{"prompt": 5}', "", '{"prompt": "two\u2028lines"}']
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = tmp_path / "in.jsonl", tmp_path / "out", "--model", folder, "--max-tokens", 3
    done = run_python("demos/ray_jsonl.py", *arguments, RAY_ADDRESS="local", **QUIET)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_bytes().splitlines()]
    assert {row["line"]: bool(row["error"]) for row in rows} == {
        lines[0]: False,
        lines[1]: True,
        lines[2]: True,
        lines[4]: False,
    }
    assert all(row["error"] or row["finish_reason"] for row in rows)

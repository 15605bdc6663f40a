"""Loading from a stand-in for the Hub."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from tests.support import hub as stand_in
from tests.support import run_cli
from tests.support.gguf_writer import write_gguf
from tests.support.tiny_models import edit_json

IDS = list(range(3, 12))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with stand_in.serving(folder) as hub:
        hub.environment = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def newer(folder, tmp_path):
    """Another commit, in which every file that matters differs."""
    newer = shutil.copytree(folder, tmp_path / "newer")
    save_file(
        {name: -values for name, values in load_file(folder / "model.safetensors").items()}, newer / "model.safetensors"
    )
    edit_json(newer / "config.json", rms_norm_eps=0.5)
    return newer


def test_only_what_is_needed_is_downloaded_and_then_the_cache_serves(hub, folder, model):
    for name in ("pytorch_model.bin", "modeling.py", "tiny-UD-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "tiny-BF16.gguf"):
        (folder / name).write_bytes(b"not wanted")
    write_gguf(folder, folder / "tiny-Q4_K_M.gguf")
    question = "Hi", "--max-tokens", 4
    expected = model.chat([{"role": "user", "content": "Hi"}], max_tokens=4).text + "\n"
    assert json.loads(run_cli("plan", "some/model:q4_k_m", "--json", **hub.environment).stdout)["weights"] > 0
    assert hub.downloads == []
    assert run_cli("run", "some/model:Q4_K_M", *question, **hub.environment).stdout == expected
    assert hub.downloads == ["tiny-Q4_K_M.gguf"]
    gf.load("some/model")
    needed = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(hub.downloads[1:]) == needed
    with pytest.raises(gf.ArgumentError, match=r"tiny-BF16\.gguf"):
        gf.load("some/model:F16")
    hub.before = lambda *_: 404
    assert gf.load("some/model:Q4_K_M").generate(IDS, max_tokens=3) == model.generate(IDS, max_tokens=3)
    with pytest.raises(gf.MissingFileError, match="not in the Hub cache"):
        gf.load("some/other")
    assert run_cli("run", "some/model", *question, **hub.environment, HF_HUB_OFFLINE="1").stdout == expected


def test_a_commit_during_the_download_is_not_mixed_in(hub, newer, model):
    hub.before = lambda method, path: hub.commit(newer) if hub.downloads and len(hub.commits) == 1 else None
    assert np.array_equal(gf.load("some/model").logits(IDS), model.logits(IDS))
    assert len(hub.commits) == 2


@pytest.mark.parametrize(("method", "part"), [("GET", "/api/"), ("HEAD", "config.json"), ("GET", "model.safetensors")])
def test_a_busy_hub_is_asked_again(method, part, hub, model):
    statuses = [429]
    hub.before = lambda *request: statuses.pop() if statuses and request[0] == method and part in request[1] else None
    assert np.array_equal(gf.load("some/model").logits(IDS), model.logits(IDS))
    assert not statuses


def test_what_loaded_once_loads_offline_whatever_was_asked_since(hub, newer, model, monkeypatch):
    gf.load("some/model")
    hub.commit(newer)
    gf.estimate_memory("some/model")
    gf.load_tokenizer("some/model")
    hf_hub_download("some/model", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(gf.load("some/model").logits(IDS), model.logits(IDS))


@pytest.mark.parametrize(
    ("command", "removed", "words"),
    [
        (["run", "Hi"], "tokenizer.json", "tokenizer.json is missing"),
        (["serve", "--port", 0], "tokenizer.json", "tokenizer.json is missing"),
        (["chat"], "tokenizer_config.json", "no chat template"),
        (["run", "Hi " * 300], "generation_config.json", "must fit the context"),
    ],
)
def test_a_command_is_refused_before_the_weights_are_downloaded(command, removed, words, hub, folder):
    (folder / removed).unlink()
    assert words in run_cli(command[0], "some/model", *command[1:], **hub.environment).stderr
    assert "model.safetensors" not in hub.downloads


def test_side_files_are_no_models(hub, folder, model):
    (folder / "Q8_0").mkdir()
    write_gguf(folder, folder / "Q8_0" / "X-Q8_0.gguf", split_max_tensors=8)
    for name in (
        "mtp-X-Q8_0",
        "X-draft-Q8_0",
        "._X-Q8_0",
        "imatrix",
        "X.imatrix",
        "mtp-X-Q4_0",
        "A-7B-F16",
        "A-14B-F16",
    ):
        (folder / f"{name}.gguf").write_bytes(b"not wanted")
    assert gf.load("some/model:Q8_0").generate(IDS, max_tokens=3) == model.generate(IDS, max_tokens=3)
    for tag, matches in [("Q4_0", 0), ("F16", 2)]:
        with pytest.raises(gf.ArgumentError, match=f"got {matches} matches"):
            gf.load(f"some/model:{tag}")

"""Loading from a stand-in for the Hub."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file, save_file

import gpuffn as gf
from tests.support import assert_close, run_cli
from tests.support import hub as stand_in
from tests.support.gguf_writer import write_gguf
from tests.support.loras import with_peft
from tests.support.tiny_models import edit_json, oracle_logits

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
@pytest.mark.large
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


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("hf.co/some/model", "some/model"),
        ("hf.co/some/model:Q4_K_M", "some/model/tiny-Q4_K_M.gguf"),
        ("huggingface.co/some/model/", "some/model"),
        ("https://huggingface.co/some/model?library=transformers", "some/model"),
        ("https://huggingface.co/some/model/tree/main", "some/model"),
        ("https://huggingface.co/some/model/tree/main/small", "some/model/small/tiny 2.gguf"),
        ("https://huggingface.co/some/model/blob/main/model.safetensors", "some/model/model.safetensors"),
        (
            "https://huggingface.co/some/model/resolve/main/small/tiny%202.gguf?download=true",
            "some/model/small/tiny 2.gguf",
        ),
        ("hf://some/model/tiny-Q4_K_M.gguf", "some/model/tiny-Q4_K_M.gguf"),
    ],
)
def test_an_address_on_the_hub_loads_and_then_the_cache_serves(source, name, hub, folder, model):
    (folder / "small").mkdir()
    shutil.copy(write_gguf(folder, folder / "tiny-Q4_K_M.gguf"), folder / "small" / "tiny 2.gguf")
    expected = model.generate(IDS, max_tokens=3)
    for _ in range(2):
        loaded = gf.load(source)
        assert loaded.name == name
        assert loaded.generate(IDS, max_tokens=3) == expected
        hub.before = lambda *_: 404


def test_the_revision_of_an_address_is_followed(hub, newer, model, tiny, tmp_path, monkeypatch):
    first = next(iter(hub.commits))
    hub.commit(newer)
    answer = hub.answer

    def with_revisions(method, path, wanted_range):
        status, headers, body = answer(method, path, wanted_range)
        if path.endswith("/revision/v1"):
            body = json.dumps(json.loads(body) | {"sha": first}).encode()
        return status, headers, body

    hub.answer = with_revisions
    gf.load("some/model")
    with_peft(tiny("llama")[1], lora := tmp_path / "lora", size=0)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="some/model", revision="v1")
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for source in ("https://huggingface.co/some/model/tree/v1", lora):
            assert_close(gf.load(source).logits(IDS), model.logits(IDS))
    with pytest.raises(gf.MissingFileError, match="not in the Hub cache"):
        gf.load("https://huggingface.co/some/model/tree/v2")


def test_a_lora_by_its_address(hub, tiny, tmp_path):
    oracle = with_peft(tiny("llama")[1], tmp_path / "repository" / "checkpoint-10")
    hub.commit(tmp_path / "repository")
    for place in ("tree/main/checkpoint-10", "blob/main/checkpoint-10/adapter_model.safetensors"):
        loaded = gf.load(tiny("llama")[0], lora=f"https://huggingface.co/some/lora/{place}")
        assert_close(loaded.logits(IDS), oracle_logits(oracle, IDS), 3e-3)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("https://models.invalid/some/model.gguf", "not the address of a model on the Hub"),
        ("https://huggingface.co/datasets/some/rows", "not the address of a model on the Hub"),
        ("https://huggingface.co/some/model/blob/main/absent.gguf", "absent.gguf is missing"),
    ],
)
def test_an_address_of_no_model_says_so(source, words, hub):
    with pytest.raises(gf.MissingFileError, match=words):
        gf.load(source)

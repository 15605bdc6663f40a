"""Models, the command line and the server on Windows's Python, with real values."""

import json
import shutil

import numpy as np
import pytest

import gpuffn as gf
from tests.support import assert_close, llama_cpp, run_cli
from tests.support.saved_models import IDS, NAMES, saved_model
from tests.support.server import serving

pytestmark = pytest.mark.windows

QUESTION = "What is the capital of France?"
FOREIGN = "Привет, 世界"
"""Outside the code page that Python gives a pipe on Windows."""


def output(*arguments, **options):
    done = run_cli(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_transformers(name):
    assert_close(gf.load(saved_model(name)).logits(IDS), np.load(saved_model(name) / "logits.npy"), 3e-3)


def test_run_answers():
    assert "Paris" in output("run", llama_cpp.smollm2_gguf(), QUESTION, "--temperature", 0, "--max-tokens", 12).stdout


def test_text_of_any_script_survives_paths_arguments_and_pipes(tmp_path):
    folder = shutil.copytree(saved_model("llama"), tmp_path / FOREIGN)
    expected = gf.load(folder).chat([{"role": "user", "content": FOREIGN}], max_tokens=40, temperature=1, seed=1).text
    assert expected.encode("cp1252", "replace").decode("cp1252") != expected
    options = "--max-tokens", 40, "--temperature", 1, "--seed", 1
    for done in (output("run", folder, FOREIGN, *options), output("chat", folder, *options, input=f"{FOREIGN}\n")):
        assert done.stdout == expected.replace("\r", "\n") + "\n"


def test_an_error_is_one_line():
    done = run_cli("run", f"C:\\{FOREIGN}.gguf", "Hi")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert FOREIGN in done.stderr.splitlines()[-1]


def test_plan():
    report = json.loads(output("plan", llama_cpp.smollm2_gguf(), "--budget", "200MB", "--json").stdout)
    assert report["weights"] == pytest.approx(llama_cpp.smollm2_gguf().stat().st_size, rel=0.1)
    assert 0 < report["longest_context"] < 8192


def test_doctor():
    report = json.loads(output("doctor", "--json").stdout)
    assert report["system"]["system"].startswith("Windows")
    assert {each["name"].split(" via ")[-1] for each in report["adapters"]} >= {"Vulkan", "D3D12"}
    assert report["checks"]
    assert [check for check in report["checks"] if check["failure"]] == []


def test_the_server_answers_a_real_client():
    messages, options = [{"role": "user", "content": FOREIGN}], {"max_tokens": 12, "temperature": 0.8, "seed": 5}
    expected = gf.load(saved_model("llama")).chat(messages, **options).text
    with serving(saved_model("llama"), "--parallel", 2) as server:
        create = server.client.chat.completions.create
        assert create(model="llama", messages=messages, **options).choices[0].message.content == expected
        chunks = create(model="llama", messages=messages, stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

"""What keeps a model to one file of gf.nn. The contracts in pyproject.toml hold the imports."""

import ast
import collections
import re

import pytest

import gpuffn as gf
from tests.support import ROOT

SOURCE = ROOT / "gpuffn"
# llama.cpp and Ollama are programs, and sentence-transformers has "bert" in the names of a file and of a key.
FAMILY_NAMES = r"(?<!o)llama(?!\.cpp|-)|mi[sx]tral|qwen|gemma|phi-?3|granite|gpt|smollm|(?<!s)bert(?!_config)|mpnet"


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def test_each_layer_is_defined_once():
    """A family may have a `Gemma4Attention`, but no second `Linear`, under that name or with a word before it."""
    places = collections.defaultdict(list)
    for path in [*(SOURCE / "nn").glob("*.py"), *(SOURCE / "models").glob("*.py"), *(SOURCE / "training").glob("*.py")]:
        for node in ast.walk(ast.parse("\n".join(lines(path)))):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path.parent.name)
    assert {name: places[name] for name in gf.nn.__all__ if places[name] not in (["nn"], [])} == {}
    copies = [
        name
        for name, folders in places.items()
        if re.search("(Linear|Norm|Embedding|LoRA)$", name) and folders != ["nn"]
    ]
    assert copies == []


def test_io_and_export_name_no_family():
    paths = [*(SOURCE / "io").rglob("*.py"), *(SOURCE / "export").rglob("*.py")]
    found = [line for path in paths for line in lines(path) if re.search(FAMILY_NAMES, line.replace("gptq", ""), re.I)]
    assert found == []


@pytest.mark.parametrize("name", ["gpt2", "mpnet"])
def test_a_new_family_is_one_short_file_and_one_line(name):
    assert len(lines(SOURCE / "models" / f"{name}.py")) < 150
    outside = [path for path in (SOURCE / "models").glob("*.py") if path.stem != name]
    assert [line.strip() for path in outside for line in lines(path) if name in line.lower()] == [f'"{name}",']


def test_the_demo_of_a_family_is_under_a_hundred_lines():
    assert len(lines(ROOT / "demos" / "own_family.py")) < 100

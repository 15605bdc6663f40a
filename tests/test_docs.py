"""Each page's `python` blocks run in order, and its `sh` blocks line by line."""

import inspect
import re
import shlex

import pytest

import gpuffn as gf
from gpuffn.engine.options import Options
from tests.support import ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW = {"finetuning.md", "memory.md", "models.md", "tools.md"}  # These run a real model for a while.


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.large] * (page.name in SLOW)) for page in PAGES]
)
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            done = run_cli(*shlex.split(line)[1:])
            assert done.returncode == 0, done.stderr
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / file if file else page).exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
                for each in re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            ]


def test_help_says_something_of_every_public_name():
    modules = {gf: gf.__all__, gf.nn: gf.nn.__all__, gf.optim: gf.optim.__all__, gf.models: gf.models.__all__}
    named = [getattr(module, name) for module, names in modules.items() for name in names]
    named += [
        each
        for name, each in inspect.getmembers(gf.random, inspect.isfunction)
        if each.__module__ == "gpuffn.random" and name[0] != "_"
    ]
    assert [
        each for each in filter(callable, named) if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")
    ] == []
    for method in (gf.Model.generate, gf.Model.chat, gf.Model.stream, gf.Model.generate_batch):
        assert [name for name in Options.__annotations__ if name not in method.__doc__] == []

"""Each page's `python` blocks run in order, and its `sh` blocks line by line."""

import re
import shlex

import pytest

from tests.support import ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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

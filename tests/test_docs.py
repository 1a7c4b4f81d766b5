"""Runs the code in the documentation and the docstrings."""

import doctest
import re
import runpy

import pytest

import apex
from apex import optimizers
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    assert [name for name in runpy.run_path(str(script)) if not name.startswith("__")]


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_links_into_the_manual_reach_their_headings(page):
    """`make docs` checks those within it."""
    links = re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (ROOT / page).read_text())
    assert links and [target for target, _ in links if not (ROOT / target).exists()] == []
    for target, anchor in (link for link in links if link[1]):
        headings = re.findall(r"^#+ (.*)", (ROOT / target).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_the_example_in_optimizes_docstring():
    (test,) = doctest.DocTestFinder().find(apex.optimize)
    assert test.examples and doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD", "FusedLAMB", "FusedNovoGrad", "FusedAdagrad"])
def test_the_example_in_an_optimizers_docstring(name):
    (test,) = [found for found in doctest.DocTestFinder().find(getattr(optimizers, name)) if found.examples]
    assert doctest.DocTestRunner().run(test).failed == 0

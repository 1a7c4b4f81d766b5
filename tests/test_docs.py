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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_in_optimizes_docstring():
    (test,) = doctest.DocTestFinder().find(apex.optimize)
    assert test.examples and doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD", "FusedLAMB", "FusedNovoGrad", "FusedAdagrad"])
def test_the_example_in_an_optimizers_docstring(name):
    (test,) = [found for found in doctest.DocTestFinder().find(getattr(optimizers, name)) if found.examples]
    assert doctest.DocTestRunner().run(test).failed == 0

"""docs/modules.md names every module, and its links reach their headings."""

import re

import pytest

from support import ROOT
from support.modules import PUBLIC_MODULES

DOCS = ROOT / "docs"
PROVIDED = (DOCS / "modules.md").read_text().partition("## Not provided")[0]


def test_the_table_names_every_package():
    names = [name.removeprefix("apex.") for name in PUBLIC_MODULES]
    packages = {name for name in names if re.fullmatch(r"(contrib\.)?\w+", name)} - {"apex", "contrib"}
    assert sorted(packages - set(re.findall(r"`([\w.]+)`", PROVIDED))) == []


def test_the_table_leads_to_every_list_of_differences():
    pages = [page.name for page in DOCS.glob("*.md") if "## Differences from NVIDIA Apex" in page.read_text()]
    assert [page for page in pages if f"({page}#differences-from-nvidia-apex)" not in PROVIDED] == []


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda page: page.name)
def test_links_reach_their_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (DOCS / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target

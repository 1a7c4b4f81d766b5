"""docs/reference/modules.md names every module, and leads to every list of differences."""

import re

from support import ROOT
from support.modules import PUBLIC_MODULES

DOCS = ROOT / "docs" / "reference"
PROVIDED = (DOCS / "modules.md").read_text().partition("## Not provided")[0]


def test_the_table_names_every_package():
    names = [name.removeprefix("apex.") for name in PUBLIC_MODULES]
    packages = {name for name in names if re.fullmatch(r"(contrib\.)?\w+", name)} - {"apex", "contrib"}
    assert sorted(packages - set(re.findall(r"`([\w.]+)`", PROVIDED))) == []


def test_the_table_leads_to_every_list_of_differences():
    pages = [page.name for page in DOCS.glob("*.md") if "## Differences from NVIDIA Apex" in page.read_text()]
    assert pages and [page for page in pages if f"({page}#differences-from-nvidia-apex)" not in PROVIDED] == []

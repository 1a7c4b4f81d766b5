"""Rewrite the tables of the benchmarks page and the README from benchmarks/results, and draw the charts.

    python -m benchmarks.tools.page

A table stands between `<!-- table NAME -->` and `<!-- end -->`. One whose benchmark has no results is left as it is.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.catalog import MODULES, RESULTS, ROOT
from benchmarks.tools import nvidia_apex
from benchmarks.tools.contents import TABLES
from benchmarks.tools.tables import Run, Table, markdown

PAGE, README = ROOT / "docs" / "reference" / "benchmarks.md", ROOT / "README.md"
BLOCK = re.compile(r"^<!-- table (\S+) -->$(.*?)^<!-- end -->$", re.MULTILINE | re.DOTALL)


def read_runs(folder: Path) -> dict[str, Run]:
    files = {name: folder / f"{name}.json" for name in MODULES}
    return {
        name: nvidia_apex.beside(name, json.loads(file.read_text())) for name, file in files.items() if file.exists()
    }


def rewritten(text: str, runs: Mapping[str, Run], tables: Mapping[str, Table] = TABLES) -> str:
    def replace(block: re.Match[str]) -> str:
        name = block[1]
        if name not in tables:
            raise ValueError(f"the page has a table {name}, which benchmarks/tools/contents.py does not declare")
        if "<!-- table" in block[2]:
            raise ValueError(f"the table {name} has no <!-- end -->")
        if (run := runs.get(tables[name].benchmark)) is None:
            return block[0]
        return f"<!-- table {name} -->\n\n{markdown(tables[name], run)}\n\n<!-- end -->"

    return BLOCK.sub(replace, text)


def main() -> None:
    from benchmarks.tools.charts import CHARTS

    runs = read_runs(RESULTS)
    for page, text in {page: rewritten(page.read_text("utf-8"), runs) for page in (PAGE, README)}.items():
        page.write_text(text, "utf-8")
    for image, (benchmark, draw) in CHARTS.items():
        if benchmark in runs:
            draw(runs[benchmark]["cases"]).savefig(PAGE.with_name(f"{image}.png"), dpi=100)
    print("No results for:", ", ".join(name for name in MODULES if name not in runs) or "none")


if __name__ == "__main__":
    main()

"""The committed docs against the committed results, and the generator on made-up runs."""

import json

import pytest

from benchmarks.harness.catalog import MODULES, RESULTS, ROOT
from benchmarks.tools import nvidia_apex
from benchmarks.tools.contents import TABLES
from benchmarks.tools.page import BLOCK, PAGE, README, read_runs, rewritten
from benchmarks.tools.tables import Column, Table, markdown, rivals

MACHINE = {"card": "A card", "cpu": "A CPU", "cores": 4, "python": "3.0", "torch": "2.0", "peers": {"peer": "1.5"}}
LINE = "<sub>Measured on 2000-01-02: A card, 4 cores of A CPU; Python 3.0, PyTorch 2.0, peer 1.5; `python -m x`.</sub>"
TIMES = Table("speed", "case", rivals("{gpu:.0f} / {loop:,.0f}", {"apex": "ours", "torch": "theirs", "liger": "third"}))
TEXT = "before\n\n<!-- table times -->\n| by hand |\n<!-- end -->\n\nafter\n"


def run_of(cases, **others):
    return {
        "command": "python -m x",
        "date": "2000-01-02",
        "machine": MACHINE,
        "outcome": "passed",
        "cases": cases,
    } | others


def rows_of(table, cases):
    return markdown(table, run_of(cases)).splitlines()[2:-2]


@pytest.mark.parametrize("page", [PAGE, README], ids=lambda page: page.name)
def test_a_page_is_what_the_results_generate(page):
    text, runs = page.read_text("utf-8"), read_runs(RESULTS)
    assert rewritten(text, runs) == text, "run `python -m benchmarks.tools.page`"
    for name, body in BLOCK.findall(text):
        assert ("Measured on" in body) == (TABLES[name].benchmark in runs), name


def test_each_benchmark_has_a_script_and_a_table_and_each_table_one_place():
    placed = [name for page in (PAGE, README) for name, _ in BLOCK.findall(page.read_text("utf-8"))]
    assert sorted(placed) == sorted(TABLES)
    assert {table.benchmark for table in TABLES.values()} == set(MODULES)
    scripts = [file for file in (ROOT / "benchmarks").glob("*/*.py") if "\n    record(main" in file.read_text("utf-8")]
    assert {".".join(file.relative_to(ROOT).with_suffix("").parts) for file in scripts} == set(MODULES.values())


def test_the_committed_results_are_of_whole_runs():
    files = {file.name: json.loads(file.read_text())["command"].split()[-1] for file in RESULTS.glob("*")}
    assert files.items() <= {f"{name}.json": module for name, module in MODULES.items()}.items()


def test_a_table_replaces_what_is_between_its_markers_and_names_its_source(tmp_path):
    cases = {"a 2 3": {"apex": {"gpu": 1, "loop": 3000}, "torch": {"gpu": 2, "loop": 1000}}}
    (tmp_path / "speed.json").write_text(json.dumps(run_of(cases)))
    text = rewritten(TEXT, read_runs(tmp_path), {"times": TIMES})
    table = "| case | ours | theirs |\n|---|--:|--:|\n| a 2×3 | **1** / 3,000 | 2 / **1,000** |"
    assert text == f"before\n\n<!-- table times -->\n\n{table}\n\n{LINE}\n\n<!-- end -->\n\nafter\n"
    assert rewritten(text, read_runs(tmp_path), {"times": TIMES}) == text


def test_a_table_without_results_is_left_as_it_is(tmp_path):
    assert rewritten(TEXT, read_runs(tmp_path), {"times": TIMES}) == TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [(TEXT.replace("times", "tims"), "a table tims"), (TEXT.replace("<!-- end -->", "") + TEXT, "has no <!-- end")],
)
def test_wrong_markers_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        rewritten(text, {}, {"times": TIMES})


def test_ties_share_the_bold_and_a_figure_without_a_rival_has_none():
    cases = {
        "tie": {"apex": {"gpu": 5.2, "loop": 9}, "torch": {"gpu": 4.9, "loop": 10}},
        "alone|": {"apex": {"gpu": 1, "loop": 2}, "liger": "out of memory"},
    }
    assert rows_of(TIMES, cases) == [
        "| tie | **5** / **9** | **5** / 10 |  |",
        r"| alone\| | 1 / 2 |  | out of memory |",
    ]


def test_contests_are_apart():
    columns = [column for place in "xy" for column in rivals("{t}", {"a": "a", "b": "b"}, (place,))]
    cases = {"case": {"x": {"a": {"t": 1}, "b": {"t": 2}}, "y": {"a": {"t": 4}, "b": {"t": 3}}, "floor": 0}}
    assert rows_of(Table("", "", [Column("", "{floor}"), *columns]), cases) == ["| case | 0 | **1** | 2 | 4 | **3** |"]


def test_rows_can_compete_and_a_pattern_picks_and_labels_them():
    table = Table("", "", [Column("", "{ms}", contest="all")], "step (.*)", rows_compete=True)
    assert rows_of(table, {"step a": {"ms": 3}, "step b": {"ms": 2}, "other": {"ms": 1}}) == [
        "| a | 3 |",
        "| b | **2** |",
    ]


def test_a_run_that_was_cut_short_says_so():
    text = markdown(TIMES, run_of({"case": {}}, outcome="unfinished"))
    assert text.startswith("This run has no figures") and text.endswith("The run was cut short.</sub>")


def test_nvidias_device_times_stand_only_beside_runs_on_their_card():
    run = run_of({(name := "optimizer adam bert-large"): {}})
    assert nvidia_apex.beside("speed", run)["cases"] == {name: {}}
    same = run | {"machine": {"card": nvidia_apex.RECORDED["card"]}}
    assert nvidia_apex.beside("speed", same)["cases"] == {name: {"nvidia": {"gpu": 3682.6}}}

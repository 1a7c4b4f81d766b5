"""The HTML report, in headless Chromium where there is one."""

import shutil
import sys

import pytest

from support.pyprof import H100_TRACE, GpuTrace, output

pytest.importorskip("matplotlib")

HOSTILE = "</td></script><img src=x onerror=\"document.title='run'\">&amp;{{7*7}}$\\bad$"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def shown(browser, tmp_path):
    """Opens a trace's report. Afterwards, it must have asked for nothing and logged no error."""
    page, events = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, events.append)

    def show(trace):
        assert output(trace, "--html", tmp_path / "report.html") == ""
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    assert events == [(tmp_path / "report.html").as_uri()]
    page.context.close()


def column(page, header):
    number = page.locator("#kernels th").all_text_contents().index(header) + 1
    return page.locator(f"#kernels td:nth-child({number})").all_text_contents()


def test_it_renders_and_sorts(shown):
    page = shown(H100_TRACE)
    assert page.locator("svg").bounding_box()["height"] > 200
    assert page.locator("svg [id^=point-]").first.bounding_box()["width"] > 2
    assert any("row_norm bprop" in tooltip for tooltip in page.locator("svg title").all_text_contents())
    for is_descending in (True, False):
        page.get_by_role("button", name="Time µs").click()
        times = [float(text.replace(",", "")) for text in column(page, "Time µs")]
        assert times == sorted(times, reverse=is_descending) and len(set(times)) > 20
    page.get_by_role("button", name="Direction").click()
    assert column(page, "Direction") == sorted(column(page, "Direction"))
    leaf = page.locator("#layers").get_by_text("gelu()")
    assert not leaf.is_visible()
    for summary in page.locator("#layers details:not([open])", has=page.get_by_text("gelu()")).element_handles():
        summary.query_selector("summary").click()
    assert leaf.is_visible()


def test_a_hostile_name_is_shown_as_text(shown, tmp_path):
    trace = GpuTrace(card=HOSTILE)
    with trace.span("user_annotation", f"layer:{HOSTILE}"), trace.op(f"apex::{HOSTILE}", (64, 64)):
        trace.events[-1]["args"] |= {"Parameters": "x", "Constants": "{}"}
        trace.kernel(HOSTILE, 5)
    page = shown(trace.save(tmp_path).rename(tmp_path / "<i>.json"))
    assert column(page, "Layer") == [HOSTILE]
    assert page.locator("#layers summary .name").all_text_contents() == [HOSTILE]
    assert HOSTILE in page.locator("svg title").text_content()
    assert (page.title(), page.locator("img, i").count(), page.locator("script").count()) == ("<i>.json: pyprof", 0, 1)


def test_what_does_not_fit_is_added_up(tmp_path, monkeypatch):
    monkeypatch.setattr("apex.pyprof._show.report.MOST_TABLE_ROWS", 2)
    monkeypatch.setattr("apex.pyprof._show.report.MOST_TREE_NODES", 4)
    trace = GpuTrace()
    for number in range(5):
        with trace.span("user_annotation", f"layer:{number}"):
            trace.kernel("k", 100)
    output(trace.save(tmp_path), "--html", tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "3 more rows take 0.300 ms" in text and "(others)" in text and "60.0%" in text


def test_unknown_costs_and_the_shortcut_are_in_the_report(tmp_path):
    trace = GpuTrace()
    trace.call("cumsum", (8,), duration=100)
    trace.call("layer_norm native_layer_norm", (4096, 4096), duration=300)
    output(trace.save(tmp_path), "--html", tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert text.count(">unknown</td>") == 2 and "25.0% of the time" in text and "apex.optimize(model)" in text


def test_a_report_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    file = GpuTrace().save(tmp_path)
    for target, cause in ((tmp_path / "missing" / "report.html", "does not exist"), (file, "overwrite its input")):
        with pytest.raises(SystemExit, match=cause):
            output(file, "--html", target)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install jinja2 matplotlib"):
        output(file, "--html", tmp_path / "report.html")

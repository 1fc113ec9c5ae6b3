import re
import shutil
from pathlib import Path

import pytest

from lpbench.reporting.wording import printable
from tests.reporting.samples import HOSTILE, hostile_report, report_of
from tests.support import MIB, failed, lpbench, measured, run_of, saved, write


def write_site(report, folder):
    for module in ("pandas", "matplotlib", "jinja2"):
        pytest.importorskip(module)
    from lpbench.reporting.html.site import write_site

    return write_site(report, folder)


@pytest.fixture
def page(tmp_path):
    """Headless Chromium. Anything that it logs, asks or fetches from elsewhere fails the test."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser_path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=browser_path)
        page = browser.new_page(viewport={"width": 380, "height": 800})
        for event in ("console", "pageerror", "requestfailed"):
            page.on(event, problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(tmp_path.as_uri()) or problems.append(r.url))
        yield page
        browser.close()
    assert problems == []


def test_sort_filter_and_follow_a_link(page, tmp_path):
    page.goto(write_site(hostile_report(), tmp_path / "site").as_uri())

    def column(index):
        return page.locator(f"#measurements tbody tr:visible td:nth-child({index})")

    def fits_the_phone():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    assert page.inner_text("h1") == "FAIL" and fits_the_phone()
    assert {name[1:] for name in column(2).all_inner_texts()} >= set(map(printable, HOSTILE))
    assert {"out of memory", "wrong", "regressed", "ok predicted"} == set(
        column(4).all_inner_texts()
    )
    assert page.locator("#plots svg").count() >= 6
    for expected in ("8.01 ms", "1.00 s"):
        page.get_by_role("button", name=re.compile(r"^Latency\W*$")).click()
        assert column(5).first.inner_text() == expected
    page.fill("#filter", "A|B rows100")
    assert column(2).count() == 2
    column(1).first.locator("a").click()
    page.locator("section:target summary").last.click()
    assert "0.6" in page.inner_text("section:target .samples >> nth=1") and fits_the_phone()
    page.get_by_role("link", name="History").click()
    assert page.locator("#steps li").count() == 4 * len(HOSTILE) and fits_the_phone()


@pytest.mark.parametrize("measurements", [[], [failed("oom"), failed("skipped", case="b", k=0)]])
def test_a_run_with_no_figures_has_a_page_and_only_our_old_pages_are_removed(measurements):
    write("site/notes.html", "mine")
    write("site/case-0123456789ab.html", "stale")
    assert "Measurements" in write_site(report_of([], measurements), Path("site")).read_text()
    assert Path("site/notes.html").exists() and not Path("site/case-0123456789ab.html").exists()


def test_a_folder_of_runs_is_a_history_that_names_the_commits_of_its_steps():
    pytest.importorskip("matplotlib")
    commits = [f"{index:x}" * 40 for index in range(16)]
    for index, commit in enumerate(commits):
        found = measured(ms=30 if index < 11 else 36.5, peak=(4 if index < 5 else 8) * MIB)
        each = failed("crashed") if index == 7 else found
        saved(f"runs/{15 - index}.json", run_of(each, commit=commit, commit_time=f"{index:02}"))
    assert lpbench("report", "runs", "--out", "site").code == 0
    listed = Path("site/history.html").read_text().split('id="steps"')[1].split("</ul>")[0]
    assert [index for index, commit in enumerate(commits) if commit[:7] in listed] == [5, 11]

"""A slip of the hand costs no file and gives no pass."""

from pathlib import Path

import pytest

from tests.support import lpbench, measured, run_of, saved, suite_text, write


@pytest.mark.parametrize(
    ("victim", "flags"),
    [
        ("other.json", "--format csv --out other.json"),
        ("kernels.py", "--format markdown --out kernels.py"),
        ("site/index.html", "--out site"),
    ],
)
def test_a_report_replaces_only_a_report(victim, flags):
    write(victim, "mine")
    done = lpbench("report", saved("run.json", run_of(measured())), *flags.split())
    assert (done.code, Path(victim).read_text()) == (2, "mine")


def test_a_mistyped_filter_neither_passes_nor_empties_the_last_run():
    write("lpbench.toml", suite_text("naive = {}", "chunked = {}"))
    before = Path(saved("run.json", run_of(measured()))).read_text()
    done = lpbench("run", "--only", "naive", "--only", "chunkde", "--out", "run.json")
    assert (done.code, "did you mean 'chunked'" in done.err) == (2, True)
    assert lpbench("run", "--only", "chunkde", "--out", "run.json").code == 3
    assert Path("run.json").read_text() == before

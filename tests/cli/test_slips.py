"""A slip of the hand costs no file and gives no pass."""

from pathlib import Path

import pytest

from tests.support import lpbench, measured, run_of, saved, suite_text, write


@pytest.mark.parametrize(
    ("victim", "flags"),
    [
        ("other.json", "--format csv --out other.json"),
        ("kernels.py", "--format markdown --out kernels.py"),
        ("NOTES.md", "--format markdown --out NOTES.md"),
        ("site/index.html", "--out site"),
        ("site/style.css", "--out site"),
    ],
)
def test_a_report_replaces_only_a_report(victim, flags):
    write(victim, "mine")
    done = lpbench("report", saved("run.json", run_of(measured())), *flags.split())
    assert (done.code, Path(victim).read_text()) == (2, "mine")


@pytest.mark.parametrize("format", ["markdown", "csv", "junit", "prometheus", "html"])
def test_a_report_replaces_an_earlier_one(format):
    words = "report", saved("run.json", run_of(measured())), "--format", format, "--out", "out"
    assert [lpbench(*words).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("victim", ["config.json", "config.base.json", "config.partial.json"])
@pytest.mark.parametrize("command", ["run s.toml", "gate s.toml", "merge run.json"])
def test_a_run_replaces_only_a_run(victim, command):
    write("s.toml", suite_text("naive = {}"))
    saved("run.json", run_of(measured()))
    write(victim, mine := '{"format": 1, "hidden_size": 64}')
    done = lpbench(*command.split(), "--out", "config.json")
    assert (done.code, f"{victim} is not a run file" in done.err) == (2, True)
    assert Path(victim).read_text() == mine


@pytest.mark.parametrize("kept", [0, 100])
def test_an_empty_file_or_a_run_that_was_cut_short_is_no_loss(kept):
    write("out.json", Path(saved("run.json", run_of(measured()))).read_text()[:kept])
    assert lpbench("merge", "run.json", "--out", "out.json").code == 0


def test_a_mistyped_filter_neither_passes_nor_empties_the_last_run():
    write("lpbench.toml", suite_text("naive = {}", "chunked = {}"))
    before = Path(saved("run.json", run_of(measured()))).read_text()
    done = lpbench("run", "--only", "naive", "--only", "chunkde", "--out", "run.json")
    assert (done.code, "did you mean 'chunked'" in done.err) == (2, True)
    assert lpbench("run", "--only", "chunkde", "--out", "run.json").code == 3
    assert Path("run.json").read_text() == before

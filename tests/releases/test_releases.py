"""What worked with a release works now."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from lpbench.runs.storage import read_run, write_run
from tests.support import lpbench

RELEASE = Path(__file__).with_name("36fba89")
RUNS = RELEASE / "runs"
VERDICTS = json.loads((RELEASE / "verdicts.json").read_text())


def holds(whole, part):
    """Whether everything in `part` is in `whole`, which may have gained keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(RUNS.rglob("*.json")), ids=lambda path: path.name)
def test_a_run_file_opens_whole(path):
    write_run(Path("again.json"), read_run(path))
    assert holds(json.loads(Path("again.json").read_text()), json.loads(path.read_text()))


@pytest.mark.parametrize("words", VERDICTS)
def test_stored_runs_are_judged_as_the_release_judged_them(words, monkeypatch):
    monkeypatch.chdir(RUNS)
    done, found = lpbench("compare", *words.split(), "--json"), {}
    for each in done.json["findings"]:
        ratio = each["ratio"] and round(each["ratio"], 6)
        said = f"{each['metric']} {each['verdict']}" + ("" if ratio in (None, 1) else f" {ratio}")
        if each["metric"] in ("latency", "memory", "output", "coverage"):
            found.setdefault(f"{each['case_id']}/{each['variant']}/{each['device']}", []).append(
                said
            )
    assert VERDICTS[words] == {
        "code": done.code,
        "verdict": done.json["verdict"],
        "findings": {name: ", ".join(sorted(said)) for name, said in found.items()},
    }


def test_a_verdict_keeps_its_fields():
    found = lpbench("compare", RUNS / "gate.base.json", RUNS / "gate.json", "--json").json
    assert found.keys() >= {"verdict", "findings", "reason", "notes"}
    worst = max(found["findings"], key=lambda each: each["ratio"] or 0)
    assert worst.keys() >= {
        *("case_id", "variant", "device", "vocab", "hidden", "rows", "k", "dtype", "metric"),
        *("verdict", "message", "ratio", "low", "high", "old", "new", "limit", "grown", "waived"),
    }
    assert worst["grown"][0].keys() >= {"operator", "size_bytes", "where", "code", "scratch"}


@pytest.mark.parametrize("line", (RELEASE / "commands.txt").read_text().splitlines())
def test_a_command_line_still_parses(line, monkeypatch):
    monkeypatch.setattr(f"lpbench.cli.{line.split()[0]}.main", lambda _: 77)
    assert lpbench(*line.split()).code == 77


def test_the_program_runs():
    assert runpy.run_path(str(RELEASE / "program.py"))["chosen"].fits


@pytest.mark.slow
def test_the_suite_means_what_it_meant():
    pytest.importorskip("transformers")
    shutil.copytree(RELEASE, "copy")
    now = lpbench("run", "copy/every_key.toml", "--metrics", "output", "--json").json
    then = json.loads((RUNS / "plain.json").read_text())
    meaning = ("case_id", "variant", "device", "status", "options", "declared", "limits")
    measurements = [{name: each[name] for name in meaning} for each in then["measurements"]]
    assert holds(now, {"measurements": measurements, "waivers": then["waivers"]})
    assert now["environment"]["threads"] == 1

"""The workflows and nox, with fakes for GitHub and for the tools that they call."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT, lpbench, noxfile, write

yaml = pytest.importorskip("yaml")


def workflow(path):
    return yaml.safe_load(Path(path).read_text())


def step(job, word):
    return next(each["run"] for each in job["steps"] if word in each.get("run", ""))


def run_step(script, folder, fakes, **env):
    for name, body in fakes.items():
        Path(write(Path(folder, name), f"#!/bin/sh\n{body}\n")).chmod(0o755)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"} | env
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )


def test_the_starter_workflow_names_its_source_itself_since_a_fork_gets_no_variables(monkeypatch):
    origin = '{"url": "https://example.com/a/lpbench", "vcs_info": {"commit_id": "abc"}}'
    for installed, source in ((origin, "git+https://example.com/a/lpbench@abc"), (None, "")):
        found = SimpleNamespace(read_text=lambda _, text=installed: text)
        monkeypatch.setattr("importlib.metadata.distribution", lambda _, found=found: found)
        said, path = lpbench("init").out, Path(".github/workflows/lpbench.yml")
        assert workflow(path)["jobs"]["gate"]["env"]["LPBENCH_SOURCE"] == source
        assert ("set LPBENCH_SOURCE" in said, "vars." in path.read_text()) == (not source, False)
        path.unlink()


@pytest.mark.parametrize(
    ("path", "job"),
    [
        ("lpbench/cli/starter/workflow.yml", "gate"),
        (".github/workflows/pull-request.yml", "measure"),
    ],
)
def test_a_pull_request_is_gated_against_main_as_it_was_merged(path, job, repo):
    stale = repo.commit()
    repo.git("checkout", "-qb", "change")
    repo.commit({"a": "1"})
    repo.git("checkout", "-q", "main")
    moved = repo.commit({"b": "1"})
    repo.git("merge", "-q", "--no-ff", "-m", "merge", "change")
    base = 'while [ "$1" != --against ]; do shift; done; git rev-parse "$2"'
    script = step(workflow(ROOT / path)["jobs"][job], "--against").replace(
        "${{ matrix.shard }}", "1"
    )
    assert (
        run_step(script, repo.root, {"lpbench": base, "nox": base}, BASE=stale).stdout
        == f"{moved}\n"
    )


def test_two_commits_measured_at_once_are_both_kept_in_the_history(repo, tmp_path_factory):
    main = workflow(ROOT / ".github/workflows/main.yml")
    assert "concurrency" not in main and "concurrency" not in main["jobs"]["history"]
    repo.commit()
    repo.git("branch", "history")
    clones = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
    for clone in clones:
        repo.git("clone", "-q", ".", clone)
    script, measure = step(main["jobs"]["history"], "git push"), 'echo "$GITHUB_SHA" > "$4"'
    # The second starts and finishes while the first is measuring.
    meanwhile = (
        f'cd {clones[1]} && GITHUB_SHA=two RUNNER_TEMP=$PWD/t PATH=$PWD:$PATH bash -ec "$SCRIPT"'
    )
    Path(write(clones[1] / "lpbench", f"#!/bin/sh\n{measure}\n")).chmod(0o755)
    env = {
        "GITHUB_SHA": "one",
        "GITHUB_ACTOR": "a",
        "RUNNER_TEMP": f"{clones[0]}/t",
        "SCRIPT": script,
    }
    done = run_step(script, clones[0], {"lpbench": f"{measure}; {meanwhile}"}, **env)
    assert done.returncode == 0, done.stderr
    assert repo.git("ls-tree", "--name-only", "history").split() == ["one.json", "two.json"]


def test_nox_gives_the_commands_own_verdict():
    pytest.importorskip("nox")
    calls = []
    session = SimpleNamespace(run=lambda *words, success_codes=(0,): calls.append(success_codes))
    noxfile()["gate"](session, ["quick"], "reports")
    assert list(map(list, calls)) == [[0]]


@pytest.mark.parametrize("failing", ["quick", "training", "vllm"])
def test_the_bench_fails_with_any_suite_and_still_gates_the_others(failing):
    pytest.importorskip("nox")
    gated = []

    def run(*words, **_):
        gated.append(name := Path(words[4]).stem)
        if name == failing:
            raise ChildProcessError

    with pytest.raises(ChildProcessError):
        noxfile()["gate_all"](SimpleNamespace(run=run))
    assert sorted(gated) == ["quick", "sharded", "training", "training_gpu", "vllm"]


def test_a_bug_in_lpbench_has_an_exit_code_of_its_own(monkeypatch, capsys):
    from lpbench.cli.main import main

    monkeypatch.setattr("lpbench.cli.gate.main", lambda _: 1 / 0)
    assert (main(["gate"]), "a bug in lpbench" in capsys.readouterr().err) == (4, True)

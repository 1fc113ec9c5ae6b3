from pathlib import Path

from lpbench.gating.history import find_series
from lpbench.runs.storage import read_run
from tests.support import lpbench, suite_text, variant_source


def test_sixteen_commits_with_a_memory_regression_and_a_slowdown(repo, tmp_path_factory):
    commits = []
    for index in range(16):
        size, seconds = 2**20 if index < 5 else 2**21, 0.03 if index < 11 else 0.0365
        body = f"held = torch.empty({size}); time.sleep({seconds})"
        source = "def logprobs(:" if index == 7 else variant_source(body)
        commits.append(
            repo.commit(
                {"kernels.py": source, "lpbench.toml": suite_text('mine = "kernels.py:logprobs"')}
            )
        )

    memory = lpbench("bisect", "lpbench.toml", commits[0], commits[-1], "--json").json
    assert (memory["first_bad"], memory["skipped"]) == (commits[5], [commits[7]])
    latency = lpbench("bisect", commits[0], commits[-1], "--metrics", "latency", "--json").json
    assert (latency["first_bad"], latency["finding"]["metric"]) == (commits[11], "latency")
    assert (repo.git("status", "--porcelain"), repo.git("rev-parse", "HEAD")) == ("", commits[-1])
    assert lpbench("bisect", commits[-1], commits[0]).code == 2

    folder = tmp_path_factory.mktemp("runs")
    for commit in commits:
        repo.git("checkout", "-q", commit)
        lpbench("run", "--out", folder / f"{commit}.json")
    runs = [read_run(folder / f"{commit}.json") for commit in commits]
    steps = {line.metric: [step.run for step in line.steps] for line in find_series(runs)}
    assert steps == {"memory": [5], "latency": [11]}
    assert lpbench("report", folder, "--out", "site").code == 0
    listed = Path("site/history.html").read_text().split('id="steps"')[1].split("</ul>")[0]
    assert [index for index, commit in enumerate(commits) if commit[:7] in listed] == [5, 11]

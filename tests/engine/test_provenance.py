"""The base side must run the base's code, or say that it could not."""

import json
from pathlib import Path

from tests.support import lpbench, suite_text, variant_source, write

MEMORY = ("gate", "--against", "HEAD", "--metrics", "memory", "--json")
SUITE = suite_text('mine = "engine.core:logprobs"')


def holding(size):
    return variant_source(f"held = torch.empty({size})")


def test_a_strict_editable_install_is_followed_through_its_links(repo, monkeypatch):
    files = {"python/engine/__init__.py": "", "python/engine/core.py": holding(2**18)}
    repo.commit(files | {".gitignore": "build\n", "lpbench.toml": SUITE})
    Path("build/links/engine").mkdir(parents=True)
    for name in files:
        Path("build/links/engine", Path(name).name).symlink_to(repo.root / name)
    monkeypatch.setenv("PYTHONPATH", str(repo.root / "build/links"))
    write("python/engine/core.py", holding(2**20))
    assert lpbench(*MEMORY).findings("memory")["mine"]["verdict"] == "regressed"


def test_an_installed_copy_of_the_repository_is_refused(repo, monkeypatch, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    repo.commit({"python/engine/core.py": holding(1), "lpbench.toml": SUITE})
    write(site / "engine/core.py", holding(1))
    about = site / "engine-1.dist-info"
    write(about / "METADATA", "Name: engine\nVersion: 1\n")
    write(about / "RECORD", "engine/core.py,,\n")
    write(about / "direct_url.json", json.dumps({"url": repo.root.as_uri(), "dir_info": {}}))
    monkeypatch.setenv("PYTHONPATH", str(site))
    done = lpbench(*MEMORY)
    assert (done.code, "installed copy of this repository (engine)" in done.err) == (2, True)


def test_a_base_that_cannot_import_is_not_taken_for_new(repo):
    suite = suite_text('mine = "kernels.py:logprobs"', "naive = {}")
    repo.commit({"kernels.py": "import no_longer_installed", "lpbench.toml": suite})
    write("kernels.py", variant_source())
    done = lpbench(*MEMORY, "--require", "memory")
    assert (done.code, done.findings("memory")["mine"]["verdict"]) == (3, "inconclusive")


def test_two_helpers_of_one_name_are_refused():
    for folder in "ab":
        write(f"{folder}/helper.py", variant_source())
        write(f"{folder}/adapter.py", "from helper import logprobs")
    write("lpbench.toml", suite_text('a = "a/adapter.py:logprobs"', 'b = "b/adapter.py:logprobs"'))
    done = lpbench("run")
    assert (done.code, "helper.py has the name of" in done.err) == (2, True)


def test_the_base_opens_its_own_data_files(repo):
    suite = suite_text('mine = "kernels.py:logprobs"')
    repo.commit({"kernels.py": holding("int(open('n').read())"), "n": "1", "lpbench.toml": suite})
    write("n", "1000000")
    assert lpbench(*MEMORY).findings("memory")["mine"]["verdict"] == "regressed"

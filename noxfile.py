"""`bench`, `tests`, `lint` and `peers`. Each installs what it needs, at pinned versions."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nox

nox.options.sessions = ["lint", "tests", "bench"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

TORCH = "torch==2.13.0"
TRITON = "triton==3.9.0"
PREDICTED_SUITES = "vllm", "training_gpu", "sharded"


def install(session: nox.Session, *more: str) -> None:
    session.install(TORCH)  # first and alone, so that nothing else chooses another
    session.install("--constraint", "constraints.txt", "--editable", ".", *more)


def install_triton(session: nox.Session) -> None:
    """A CUDA build of torch brings its own, which must stay."""
    found = "import importlib.util; print(bool(importlib.util.find_spec('triton')))"
    if sys.platform == "linux" and "False" in str(
        session.run_install("python", "-c", found, silent=True)
    ):
        session.install(TRITON)


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], capture_output=True, text=True).stdout.strip()


def merge_base() -> str | None:
    """Where this work left main, unless that is the very code in the working tree."""
    base = git("merge-base", "HEAD", "origin/main") or git("merge-base", "HEAD", "main")
    differs = base != git("rev-parse", "HEAD") or git(
        "status", "--porcelain", "--untracked-files=no"
    )
    return base if base and differs else None


def gate(session: nox.Session, arguments: list[str], report: str, **how: Any) -> str:
    flags = {word.partition("=")[0] for word in arguments}
    if not flags & {"--against", "--baseline"} and (base := merge_base()):
        arguments = [*arguments, "--against", base]
    return str(session.run("lpbench", "gate", "--report", report, *arguments, **how))


def gate_all(session: nox.Session) -> None:
    """Each suite runs even if another fails. Checking leaves a core idle, so predictions use it."""
    # The stored baselines have no times, so without a base, timing only serves the plots.
    briefly = [] if merge_base() else ["--budget", "1s"]
    training = ["suites/training.toml", *briefly], "reports/training"
    beside = [
        ([f"suites/{name}.toml", "--device", "cuda-predicted"], f"reports/{name}")
        for name in PREDICTED_SUITES
    ]
    with contextlib.ExitStack() as later:
        later.callback(link_reports, time.time())
        pool = ThreadPoolExecutor(1)
        later.callback(pool.shutdown, cancel_futures=True)
        for each in [training] * bool(briefly) + beside:
            later.callback(show, pool.submit(gate, session, *each, silent=True))
        if not briefly:
            later.callback(gate, session, *training)
        gate(session, ["suites/quick.toml", *briefly], "reports")


def show(output: Future[str]) -> None:
    print(output.result(), end="", flush=True)


def link_reports(since: float = 0) -> None:
    """Give each new report's front page a line that leads to the others, with their verdicts."""
    folders = [Path("reports", name) for name in ("", "training", *PREDICTED_SUITES)]
    pages = [page for folder in folders if (page := folder / "index.html").is_file()]
    pages = [page for page in pages if page.stat().st_mtime >= since]
    texts = {page: page.read_text("utf-8") for page in pages}
    titles = {page: re.findall("<title>lpbench (.*)</title>", texts[page])[0] for page in pages}
    for page, text in texts.items():
        links = (f'<a href="{os.path.relpath(to, page.parent)}">{titles[to]}</a>' for to in pages)
        line = f'<nav id="suites">{" ".join(links)}</nav><main>'
        page.write_text(re.sub('(<nav id="suites">.*)?<main>', line, text), "utf-8")


@nox.session
def bench(session: nox.Session) -> None:
    """Gate the small suites and the predicted full-size ones, or what follows `--`."""
    given = list(session.posargs)
    suite = given.pop(0) if given and not given[0].startswith("-") else "suites/quick.toml"
    path = Path(suite) if Path(suite).is_file() else Path(f"suites/{suite}.toml")
    has_model = path.is_file() and re.search(rb"(?im)^\s*model\s*=", path.read_bytes())
    install(session, *(["transformers"] if has_model else []))
    if session.posargs:
        gate(session, [suite, *given], "reports")
    else:
        gate_all(session)


@nox.session
def tests(session: nox.Session) -> None:
    """The quick tests. `-- -m slow` runs the rest."""
    install(session, "transformers", "playwright", "mypy", "nox", "pyyaml", "pytest-xdist")
    install_triton(session)
    session.env["OMP_WAIT_POLICY"] = "passive"  # or each process's idle threads slow the others
    session.run(
        "python", "-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", *session.posargs
    )


@nox.session
def lint(session: nox.Session) -> None:
    install(session, "ruff", "mypy", "import-linter", "pandas-stubs", "nox")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def peers(session: nox.Session) -> None:
    """Time `fused` beside the peers and the bare projection, for both operations."""
    for_verl = "ray", "tensordict", "omegaconf"  # what importing it takes
    install(session, "trl", "cut-cross-entropy", "transformers", *for_verl)
    install_triton(session)
    session.install("--no-deps", "verl==0.9.1", "liger-kernel==0.8.7")
    session.run("python", "benchmarks/peers.py", *session.posargs)

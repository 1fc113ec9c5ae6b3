"""`bench`, `tests`, `lint` and `peers`. Each installs what it needs, at pinned versions."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "bench"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

TORCH = "torch==2.13.0"
TRITON = "triton==3.9.0"
LATER_SUITES = (
    ("training",),
    ("vllm", "--device", "cuda-predicted"),
    ("training_gpu", "--device", "cuda-predicted"),
    ("sharded", "--device", "cuda-predicted"),
)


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


def gate(session: nox.Session, arguments: list[str], report: str) -> None:
    flags = {word.partition("=")[0] for word in arguments}
    if not flags & {"--against", "--baseline"} and (base := merge_base()):
        arguments = [*arguments, "--against", base]
    session.run("lpbench", "gate", "--report", report, *arguments)


def front_pages() -> list[Path]:
    folders = [Path("reports"), *(Path("reports", name) for name, *_ in LATER_SUITES)]
    return [page for folder in folders if (page := folder / "index.html").is_file()]


def link_reports(since: float = 0) -> None:
    """Give each new report's front page a line that leads to the others, with their verdicts."""
    pages = [page for page in front_pages() if page.stat().st_mtime >= since]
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
    with contextlib.ExitStack() as later:  # they run even if an earlier one fails
        if not session.posargs:
            later.callback(link_reports, time.time())
        for name, *flags in () if session.posargs else reversed(LATER_SUITES):
            later.callback(gate, session, [f"suites/{name}.toml", *flags], f"reports/{name}")
        gate(session, [suite, *given], "reports")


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

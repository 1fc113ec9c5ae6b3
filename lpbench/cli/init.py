"""`lpbench init`."""

import argparse
import contextlib
import importlib.metadata
import json
import re
from pathlib import Path

from ..basics.errors import InputError
from ..basics.files import write_atomically
from ..engine.bench.places import tree_around
from ..workloads.suites.suite import DEFAULT_FILE
from .console import print_json, show

_STARTER = Path(__file__).parent / "starter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="default: here"
    )


def main(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.resolve()
    if not folder.is_dir():
        raise InputError(f"{arguments.folder} is not a folder; make it first")
    root, source = Path(tree_around(folder)[0].root), _installed_from()
    workflow = (_STARTER / "workflow.yml").read_text()
    workflow = workflow.replace('LPBENCH_SOURCE: ""', f'LPBENCH_SOURCE: "{source}"')
    suite = json.dumps(str((folder / DEFAULT_FILE).relative_to(root)), ensure_ascii=False)
    files = {
        folder / DEFAULT_FILE: (_STARTER / "suite.toml").read_text(),
        folder / "logprobs_example.py": (_STARTER / "logprobs_example.py").read_text(),
        root / ".github/workflows/lpbench.yml": workflow.replace(
            f"SUITE: {DEFAULT_FILE}", f"SUITE: {suite}"
        ),
    }
    kept = [path for path in files if path.exists() or path.is_symlink()]
    written = [path for path in files if path not in kept]
    for path in written:
        write_atomically(path, files[path])
    if arguments.json:
        print_json({"written": list(map(str, written)), "kept": list(map(str, kept))})
        return 0
    show(
        *(f"wrote {path.relative_to(root)}" for path in written),
        *(f"kept {path.relative_to(root)}, which was there already" for path in kept),
        "",
        "Next: commit these, change logprobs_example.py, and run `lpbench gate --against HEAD`.",
    )
    if not source:
        show("In the workflow, set LPBENCH_SOURCE to the git+https URL of lpbench.")
    return 0


def _installed_from() -> str:
    """The public git URL that this copy was installed from, if it was."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError):
        origin = json.loads(
            importlib.metadata.distribution("lpbench").read_text("direct_url.json") or "{}"
        )
        if re.fullmatch(r"https://[\w./-]+", origin["url"]):
            return f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return ""

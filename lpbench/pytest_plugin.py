"""Collect a suite file that is named on pytest's command line.

Every pytest run in the environment loads this module, so it imports nothing else until then.
"""

import re
from pathlib import Path

import pytest

_HAS_SUITE = pytest.StashKey[bool]()
_SUITE = re.compile(r"^\W*(grid\s*(\]|=)|variants\s*\])", re.IGNORECASE | re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lpbench", "lpbench suite files")
    group.addoption("--lpbench-against", metavar="REF", help="gate against this git revision")
    help = "gate against this stored run or folder (default: results/baselines, if it has one)"
    group.addoption("--lpbench-baseline", metavar="PATH", help=help)
    group.addoption("--lpbench-lenient", action="store_true", help="as `lpbench gate --lenient`")
    group.addoption("--lpbench-device", metavar="DEVICES", help="as `lpbench run --device`")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() != ".toml" or not parent.session.isinitpath(file_path):
        return None
    if not _SUITE.search(file_path.read_bytes().replace(b"\0", b"").decode(errors="ignore")):
        return None
    from .pytest_items import SuiteFile

    parent.config.stash[_HAS_SUITE] = True
    return SuiteFile.from_parent(parent, path=file_path)


def pytest_collection_modifyitems(config: pytest.Config) -> None:
    is_gate = config.getoption("lpbench_against") or config.getoption("lpbench_baseline")
    if is_gate and _HAS_SUITE not in config.stash:
        raise pytest.UsageError("lpbench has nothing to gate; name a suite, such as lpbench.toml")

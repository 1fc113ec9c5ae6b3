import os

import pytest
import torch

from tests.support import Repo


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def _forbid_skip(report):
    if report.skipped and os.environ.get("LPBENCH_NO_SKIPS") and "gpu" not in report.keywords:
        report.outcome, report.longrepr = "failed", f"no skips are allowed: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LPBENCH_CACHE", str(tmp_path.with_name(f"{tmp_path.name}-cache")))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path)

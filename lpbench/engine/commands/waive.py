"""Accept a paired gate's regressions by writing waivers into the suite."""

import codecs
import glob
import json
import math
import os
import tomllib
from pathlib import Path

from ...basics.errors import InputError
from ...basics.files import read_text, write_atomically
from ...gating.judging import judge
from ...metrics.findings import Finding
from ...metrics.output import OUTPUT
from ...metrics.reasons import Cause
from ...reporting.explaining import message
from ...runs.schema import Run
from ...workloads.suites.suite import MOST_BYTES, read_suite
from ..bench.places import tree_around

MOST_NOISE = 0.15  # of a latency ratio: the room that a waiver leaves for the next run


def waive(path: Path, base: Run, run: Run, reason: str, only: tuple[str, ...]) -> int:
    """Returns how many were added. A wrong output is never waived this way."""
    if not reason.strip():
        raise InputError("a waiver needs a reason")
    suite = read_suite(path)
    if suite.name != run.suite:
        raise InputError(f"this is a run of {run.suite}, not of {path}; name its file with --suite")
    failures = [
        f
        for f in judge(base, run).failures
        if f.metric != OUTPUT.name and (not only or f.matches(only))
    ]
    if over := next((f for f in failures if f.reason.cause is Cause.OVER_BUDGET), None):
        raise InputError(f"{over.name}: {message(over)}; raise that budget in {path} instead")
    if not failures:
        raise InputError("this run has no regression that can be waived")
    text = read_text(path, MOST_BYTES)
    entries = dict.fromkeys(_entry(finding, reason) for finding in failures)
    added = [entry for entry in entries if entry not in text]
    if not added:
        raise InputError(f"{path} has these waivers already; for a new change, give a new reason")
    text = "\n".join([text.rstrip("\n") + "\n", *added])
    try:
        tomllib.loads(text)
    except ValueError:
        raise InputError(
            f"{path} writes `waive` inline; rewrite it as [[waive]] entries first"
        ) from None
    saved = path.read_bytes()  # keep its mark and line endings, so the diff is the waivers alone
    text = text.replace("\n", "\r\n") if b"\r\n" in saved else text
    write_atomically(
        path, text.encode("utf-8-sig" if saved.startswith(codecs.BOM_UTF8) else "utf-8")
    )
    return len(added)


def suite_to_edit(run: Run) -> Path:
    """The run's suite file in the current repository, and never an installed copy."""
    path = Path(tree_around(Path.cwd().resolve())[0].root) / run.suite_file
    if not path.is_file():
        raise InputError(
            f"{run.suite_file!r} is no file of this repository; name your own copy with --suite"
        )
    return Path(os.path.relpath(path))


def _entry(finding: Finding, reason: str) -> str:
    fields = {"case": glob.escape(finding.name), "metric": finding.metric, "reason": reason}
    if finding.ratio is not None:
        noisy = min(finding.high or finding.ratio, finding.ratio * (1 + MOST_NOISE))
        ceiling = noisy * (1 + (finding.limit or 0))
        fields["up_to"] = f"{math.ceil((ceiling - 1) * 100)}%"
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    return "\n".join(["[[waive]]", *lines, "once = true", ""])

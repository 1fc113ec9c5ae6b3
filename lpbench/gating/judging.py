"""From two runs, or one, to a verdict."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ..runs.baselines import accept_command
from ..runs.comparability import difference
from ..runs.schema import Measurement, Run
from . import latency, memory
from .findings import DECIDED, Finding, Verdict, finding
from .policy import apply_waivers, rule_changes
from .statistics import Change

BROKEN = ("wrong", "crashed", "timeout")


def judge(base: Run | None, run: Run) -> Verdict:
    """With no base, only outputs and absolute budgets are judged."""
    known, family = base.by_key() if base else {}, family_size(run)
    findings = []
    for new in run.measurements:
        old = known.pop(new.key, None)
        findings.append(_output(old, new))
        findings += _resources(old, new, base, run, family)
        if base:
            findings.append(_coverage(old, new))
    for old in known.values() if run.complete else ():
        was_there = old.status != "skipped" or old.details.get("dropped")
        if was_there and run.selection.admits(old):
            message = "the base has it and this run does not; restore it, or waive its coverage"
            findings.append(finding(old, "coverage", "regressed", message))
    findings = [apply_waivers(each, run) for each in findings]
    notes = (*run.notes, *(rule_changes(base, run) if base else ()))
    if any(each.fails for each in findings):
        return Verdict("fail", tuple(findings), "", notes)
    reason = _why_unknown(findings, base, run)
    return Verdict("unknown" if reason else "pass", tuple(findings), reason, notes)


def without_baseline(run: Run, run_path: Path, baseline: Path) -> Verdict:
    """A gate with nothing to compare against can fail, but cannot pass."""
    verdict = judge(None, run)
    if verdict.verdict != "pass":
        return verdict
    reason = (
        f"there is no baseline of {run.suite} in {baseline}; make one with "
        f"`{accept_command(run_path, baseline)}`"
    )
    return dataclasses.replace(verdict, verdict="unknown", reason=reason)


def family_size(run: Run) -> int:
    return run.family or len(run.measurements)


def _output(old: Measurement | None, new: Measurement) -> Finding:
    if new.status in BROKEN:
        return finding(new, "output", "regressed", f"{new.status}: {new.reason}")
    if new.status != "ok" or new.predicted or new.is_floor:
        return finding(new, "output", "not_comparable", "there is no output to check")
    if old and old.status in BROKEN:
        return finding(new, "output", "improved", f"the base was {old.status}: {old.reason}")
    return finding(new, "output", "unchanged", new.check)


def _coverage(old: Measurement | None, new: Measurement) -> Finding:
    had = old is not None and old.status != "skipped"
    if new.status == "skipped":
        verdict: Change = "regressed" if had else "not_comparable"
        return finding(new, "coverage", verdict, f"skipped: {new.reason}")
    if had:
        return finding(new, "coverage", "unchanged")
    return finding(
        new, "coverage", "not_comparable", old.reason if old else "new: the base lacks it"
    )


def _resources(
    old: Measurement | None, new: Measurement, base: Run | None, run: Run, family: int
) -> Iterator[Finding]:
    budgets = {"memory": memory.over_budget(new), "latency": latency.over_budget(new, family)}
    if new.status == "oom":
        budgets["memory"] = _out_of_memory(old, new)
    for metric, budget in budgets.items():
        compared = None
        if base and metric in run.metrics and not (metric == "latency" and new.predicted):
            compared = _compare(metric, old, new, base, run, family)
        if compared and budget and compared.verdict == budget.verdict == "regressed":
            yield from (compared, budget)  # a waiver of the growth must not lift the budget
        elif compared and (compared.verdict == "regressed" or not budget):
            yield compared
        elif budget:
            yield budget


def _out_of_memory(old: Measurement | None, new: Measurement) -> Finding | None:
    if old and old.status == "oom":
        return finding(new, "memory", "unchanged", "out of memory on both sides")
    if (old and old.status == "ok") or new.limits.peak_bytes is not None:
        return finding(new, "memory", "regressed", f"now out of memory: {new.reason}")
    return None


def _compare(
    metric: str, old: Measurement | None, new: Measurement, base: Run, run: Run, family: int
) -> Finding:
    paired = run.is_paired_with(base)
    if new.status != "ok":
        obstacle = f"this run's status is {new.status}"
    elif old is None or old.status == "skipped":
        obstacle = "it is new"
    elif old.status == "oom" and metric == "memory":
        return finding(new, metric, "improved", "the base was out of memory")
    elif old.status != "ok":
        obstacle = f"the base's status is {old.status}"
    else:  # a pair ran on one machine, and may differ in its environment on purpose
        obstacle = "" if paired else difference(metric, new, base.environment, run.environment)
    if obstacle or old is None:
        return finding(new, metric, "not_comparable", obstacle)
    if metric == "memory":
        return memory.judge_memory(old, new, paired)
    return latency.judge_latency(old, new, base, run, family)


def _why_unknown(findings: list[Finding], base: Run | None, run: Run) -> str:
    measured = [each for each in run.measurements if each.status != "skipped"]
    if not run.complete:
        return "the run did not finish; complete it with --resume"
    if not measured:
        return "nothing was measured; check --only, --device and --shard"
    if base and not base.complete:
        return "the base run did not finish; complete it with --resume"
    decided = {(each.metric, each.device) for each in findings if each.verdict in DECIDED}
    for metric in run.require:
        for device in sorted({each.device for each in measured}):
            if (metric, device) not in decided:
                return f"{metric} is required, and none was judged on {device}"
    metrics = {metric for metric, _ in decided}
    timed = any(each.seconds or each.discarded for each in measured)
    if base and run.is_paired_with(base) and timed and "latency" not in metrics:
        return "no latency case was decided; give it a longer --budget or a quieter machine"
    if base and run.metrics and not metrics & {"latency", "memory"}:
        return "neither memory nor latency could be compared with the base"
    if run.strict and any(each.verdict == "inconclusive" for each in findings):
        return "--strict allows no inconclusive case; give it a longer --budget"
    return ""

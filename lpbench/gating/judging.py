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
        if base and was_there and run.selection.admits(old):
            findings.append(_lost(old, base, run))
    findings = [apply_waivers(each, base, run) for each in findings]
    notes = (*run.notes, *(rule_changes(base, run) if base else ()), *memory.blind_spots(run))
    if any(each.fails for each in findings):
        return Verdict("fail", tuple(findings), "", notes)
    reason = _why_unknown(findings, base, run)
    return Verdict("unknown" if reason else "pass", tuple(findings), reason, notes)


def without_baseline(run: Run, run_path: Path, baseline: Path) -> Verdict:
    reason = (
        f"there is no baseline of {run.suite} in {baseline}; make one with "
        f"`{accept_command(run_path, baseline)}`"
    )
    return without_base(run, reason)


def without_base(run: Run, reason: str) -> Verdict:
    """A gate with nothing to compare against can fail, but cannot pass."""
    verdict = judge(None, run)
    if verdict.verdict != "pass":
        return verdict
    return dataclasses.replace(verdict, verdict="unknown", reason=reason)


def family_size(run: Run) -> int:
    return run.family or len(run.measurements)


def _output(old: Measurement | None, new: Measurement) -> Finding:
    if new.status in BROKEN:
        return finding(new, "output", "regressed", f"{new.status}: {new.reason}")
    if new.status != "ok" or new.predicted or new.is_floor:
        return finding(new, "output", "not_comparable", "there is no output to check")
    if old and old.status in BROKEN:
        return finding(new, "output", "improved", f"in the base, {old.status}: {old.reason}")
    return finding(new, "output", "unchanged", new.check)


def _coverage(old: Measurement | None, new: Measurement) -> Finding:
    had = old is not None and old.status != "skipped"
    if new.status == "skipped":
        verdict: Change = "regressed" if had else "not_comparable"
        return finding(new, "coverage", verdict, f"skipped: {new.reason}")
    if old and old.status == "ok" and new.scored_only and not old.scored_only:
        return finding(new, "coverage", "regressed", "the base gave the top k, and this does not")
    if had:
        return finding(new, "coverage", "unchanged")
    return finding(
        new, "coverage", "not_comparable", old.reason if old else "new: the base lacks it"
    )


def _lost(old: Measurement, base: Run, run: Run) -> Finding:
    cards = [each.environment.get("gpus") or "none" for each in (base, run)]
    if old.device.is_card and cards[0] != cards[1]:
        return finding(old, "coverage", "not_comparable", "gpus was {}, is {}".format(*cards))
    message = "the base has it and this run does not; restore it, or waive its coverage"
    return finding(old, "coverage", "regressed", message)


def _resources(
    old: Measurement | None, new: Measurement, base: Run | None, run: Run, family: int
) -> Iterator[Finding]:
    budgets = {"memory": memory.over_budget(new), "latency": latency.over_budget(new, family)}
    if new.status == "oom":
        budgets["memory"] = _out_of_memory(old, new, _obstacle("memory", new, base, run))
    for metric, budget in budgets.items():
        compared = None
        if base and metric in run.metrics and not (metric == "latency" and new.predicted):
            compared = _compare(metric, old, new, base, run, family)
        if compared and budget and compared.verdict == budget.verdict == "regressed":
            yield from (compared, budget)  # a waiver with `up_to` covers the growth alone
        elif compared and (compared.verdict == "regressed" or not budget):
            yield compared
        elif budget:
            yield budget


def _obstacle(metric: str, new: Measurement, base: Run | None, run: Run) -> str:
    """A pair ran on one machine, and may differ in its environment on purpose."""
    if base is None or run.is_paired_with(base):
        return ""
    return difference(metric, new, base.environment, run.environment)


def _out_of_memory(old: Measurement | None, new: Measurement, obstacle: str) -> Finding | None:
    if old and old.status == "oom":
        verdict: Change = "not_comparable" if obstacle else "unchanged"
        return finding(new, "memory", verdict, obstacle or "out of memory on both sides")
    fitted = old is not None and (old.status == "ok" or old.peak_bytes is not None)
    on_another_card = not new.device.is_cpu and "gpus was" in obstacle
    if (fitted and not on_another_card) or new.limits.peak_bytes is not None:
        return finding(new, "memory", "regressed", f"now out of memory: {new.reason}")
    return None


def _compare(
    metric: str, old: Measurement | None, new: Measurement, base: Run, run: Run, family: int
) -> Finding:
    if new.status != "ok":
        return finding(new, metric, "not_comparable", f"this run's status is {new.status}")
    if old is None or old.status == "skipped":
        return finding(new, metric, "not_comparable", "it is new")
    if obstacle := _obstacle(metric, new, base, run):
        return finding(new, metric, "not_comparable", obstacle)
    # A base that failed only while it was timed still has its peak.
    if metric == "memory" and (old.status == "ok" or old.peak_bytes is not None):
        return memory.judge_memory(old, new, run.is_paired_with(base))
    if old.status == "oom":
        verdict: Change = "improved" if metric == "memory" else "not_comparable"
        return finding(new, metric, verdict, "the base was out of memory")
    if old.status != "ok":
        return finding(new, metric, "inconclusive", f"in the base, {old.status}: {old.reason}")
    return latency.judge_latency(old, new, base, run, family)


def _why_unknown(findings: list[Finding], base: Run | None, run: Run) -> str:
    measured = [each for each in run.measurements if each.status != "skipped"]
    if not run.complete:
        return "the run did not finish; complete it with --resume"
    if not measured:
        return "nothing was measured; check --only, --device and --shard"
    if base and not base.complete:
        return "the base run did not finish; complete it with --resume"
    for metric in run.require:
        if where := _unjudged(metric, findings, measured):
            return f"{metric} is required, and none was judged {where}"
    metrics = {each.metric for each in findings if each.verdict in DECIDED}
    timed = any(each.seconds or each.discarded for each in measured)
    if base and run.is_paired_with(base) and timed and "latency" not in metrics:
        return "no latency case was decided; give it a longer --budget or a quieter machine"
    if base and run.metrics and not metrics & {"latency", "memory"}:
        return "neither memory nor latency could be compared with the base"
    if run.strict and any(each.verdict == "inconclusive" for each in findings):
        return "--strict allows no inconclusive case; give it a longer --budget"
    return ""


def _unjudged(metric: str, findings: list[Finding], measured: list[Measurement]) -> str:
    """A required metric must be decided on each device, and for each variant that has a base."""
    decided = {
        (f.device, f.variant) for f in findings if f.metric == metric and f.verdict in DECIDED
    }
    based = {f.key for f in findings if f.metric == "coverage" and f.verdict == "unchanged"}
    if metric in ("latency", "output"):  # a prediction has neither
        measured = [each for each in measured if not each.predicted] or measured
    for each in measured:
        if not any(device == each.device for device, _ in decided):
            return f"on {each.device}"
        is_due = each.key in based and each.status == "ok" and not each.is_floor
        if is_due and (each.device, each.variant) not in decided:
            return f"for {each.variant} on {each.device}"
    return ""

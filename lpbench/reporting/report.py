"""What every format shows: a run, its base, the verdict, and a row for each measurement."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from ..gating.verdict import Verdict, severity
from ..metrics.findings import Finding
from ..metrics.latency import LATENCY
from ..metrics.reasons import Cause
from ..runs.parts import Key
from ..runs.schema import Measurement, Run


@dataclass(frozen=True)
class Row:
    new: Measurement
    old: Measurement | None
    findings: dict[str, Finding]  # the worst for each metric
    reference: str  # the variant that the speed-up is over
    speedup: float | None
    floor_multiple: float | None

    @property
    def mark(self) -> str:
        """The one word that matters most about it."""
        if self.new.status != "ok":
            return self.new.status
        worst = min(self.findings.values(), key=severity, default=None)
        if worst is None or worst.verdict in ("unchanged", "not_comparable"):
            return "ok"
        return "waived" if worst.waived else worst.verdict


@dataclass(frozen=True)
class Report:
    run: Run
    base: Run | None
    verdict: Verdict
    history: list[Run] = field(default_factory=list)  # in order, if there are several runs
    pinned: Run | None = None
    drift: Verdict | None = None  # against `pinned`

    @cached_property
    def cases(self) -> dict[tuple[str, str], list[Row]]:
        """The rows of each case and device."""
        old = self.base.by_key() if self.base else {}
        findings: defaultdict[Key, dict[str, Finding]] = defaultdict(dict)
        for finding in sorted(self.verdict.findings, key=severity):
            findings[finding.key].setdefault(finding.metric, finding)
        groups: defaultdict[tuple[str, str], list[Measurement]] = defaultdict(list)
        for each in self.run.measurements:
            groups[each.case_id, each.device].append(each)
        cases, floors = {}, _floors(self.run)
        for name, group in groups.items():
            times = {m.variant: seconds for m in group if (seconds := LATENCY.value(m))}
            floor = floors.get(_projection(group[0]))
            reference = next(
                (m.variant for m in group if not m.is_floor and m.variant in times), ""
            )
            cases[name] = [
                Row(
                    each,
                    old.get(each.key),
                    findings[each.key],
                    reference,
                    times[reference] / own
                    if own and reference and times.keys() - {reference}
                    else None,
                    own / floor if own and floor else None,
                )
                for each in group
                for own in [times.get(each.variant)]
            ]
        return cases

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.cases.values() for row in rows]

    @cached_property
    def changes(self) -> list[Finding]:
        """Only what changed, worst first."""
        changes: dict[object, Finding] = {}
        for each in self._findings("regressed", "improved"):
            changes.setdefault(_edit(each), each)
        return list(changes.values())

    def repeats(self, change: Finding) -> int:
        """How many other findings it stands for."""
        return self._edits[_edit(change)] - 1

    @cached_property
    def _edits(self) -> Counter[object]:
        return Counter(map(_edit, self.verdict.findings))

    @cached_property
    def unsettled(self) -> set[Finding]:
        """What keeps it from passing, besides the failures."""
        return set(self.verdict.unsettled)

    @cached_property
    def undecided(self) -> list[Finding]:
        """Those that keep it from passing first."""
        found = dict.fromkeys([*self.verdict.unsettled, *self._findings("inconclusive")])
        return sorted(found, key=lambda each: (each not in self.unsettled, severity(each)))

    def _findings(self, *verdicts: str) -> list[Finding]:
        shown = [each for each in self.verdict.findings if each.verdict in verdicts]
        return sorted(shown, key=severity)


def _floors(run: Run) -> dict[object, float]:
    """The fastest bare projection of each shape and device."""
    floors: dict[object, float] = {}
    for each in run.measurements:
        if each.is_floor and (seconds := LATENCY.value(each)):
            place = _projection(each)
            floors[place] = min(seconds, floors.get(place, seconds))
    return floors


def _projection(each: Measurement) -> object:
    return each.vocab, each.hidden, each.rows, each.dtype, each.device


def _edit(finding: Finding) -> object:
    """A loosened rule is one edit, however many of a variant's cases it reaches."""
    is_rule = finding.reason.cause is Cause.LOOSENED
    return (finding.variant, finding.reason, finding.waived) if is_rule else finding

"""A summary for a pull request."""

import html
import re

from ..metrics.findings import Finding
from ..runs.comparability import machine_name
from . import wording
from .columns import figure_columns
from .headline import tally
from .report import Report, Row

COMMENT_BYTES = 65_000  # GitHub takes 65,536 characters in a comment ...
STEP_SUMMARY_BYTES = 1_000_000  # ... and 1 MiB in a step's summary
_ICONS = {"pass": "✅", "fail": "❌", "unknown": "⚠️"}
_MOST_CELL = 600


def escape(text: object) -> str:
    """Underscores inside a word are safe, and are left so that names can be searched for."""
    shown = html.escape(wording.printable(text).replace(" -> ", " → ")[:_MOST_CELL], quote=False)
    special = r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w/])(?!\d)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", shown).replace("@", "@<!-- -->")


def render(report: Report, everything: bool = False, most_bytes: int | None = None) -> str:
    """Only what changed, unless `everything`. Lines past `most_bytes` are counted and left out."""
    run, verdict = report.run, report.verdict
    sides = [f"{escape(run.commit[:10] or 'the working tree')}{' with changes' * run.dirty}"]
    sides += [escape(report.base.commit[:10] or "a stored run")] if report.base else []
    lines = [
        f"### {_ICONS[verdict.verdict]} lpbench {escape(run.suite)}: "
        f"{wording.HEADLINES[verdict.verdict]}",
        "",
        f"{escape(tally(report))}.",
        "",
        f"Code: {' against '.join(sides)}. Machine: {escape(machine_name(run.environment))}.",
    ]
    if notes := [*verdict.notes, *wording.left_out(verdict)]:
        lines += ["", *(f"- Note: {escape(note)}" for note in notes[:20])]
        lines += [f"- ... and {len(notes) - 20} more notes"] if len(notes) > 20 else []
    lines += _findings(report.changes)
    if report.drift and report.pinned:
        lines += ["", f"Drift since {escape(report.pinned.commit[:10] or 'the pinned run')}:"]
        lines += _findings(report.drift.failures) or ["none was found past the limit."]
    if report.undecided:
        opened, count = " open" * bool(report.unsettled), len(report.undecided)
        title = f"<details{opened}><summary>{count:,} inconclusive</summary>"
        lines += ["", title, *_findings(report.undecided), "", "</details>"]
    if everything or not report.base:
        lines += _everything(report)
    return _fit(lines, most_bytes or (None if everything else COMMENT_BYTES))


def _findings(findings: list[Finding]) -> list[str]:
    def line(finding: Finding) -> str:
        word = f"**{wording.label(finding)}**" if finding.fails else wording.label(finding)
        details = [
            wording.explanation(finding),
            *(f"+ {line}" for line in wording.causes(finding)),
        ]
        where = map(escape, (finding.variant, f"{finding.case_id} on {finding.device}"))
        return line_of([f"{word} {finding.metric}", *where, "<br>".join(map(escape, details))])

    return table(["Finding", "Variant", "Case", "Details"], [line(each) for each in findings])


def _everything(report: Report) -> list[str]:
    figures = figure_columns(report, with_before=True)

    def cells(row: Row) -> list[str]:
        names = f"{row.new.case_id} on {row.new.device}", row.new.variant
        return [
            *names,
            *(column.text(row) for column in figures),
            row.mark,
            wording.outcome(row.new),
        ]

    titles = ["Case", "Variant", *(column.title for column in figures), "Result", "Output"]
    return table(titles, [line_of(list(map(escape, cells(row)))) for row in report.rows])


def table(headers: list[str], lines: list[str]) -> list[str]:
    return ["", line_of(headers), line_of(["---"] * len(headers)), *lines] if lines else []


def line_of(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _fit(lines: list[str], most_bytes: int | None) -> str:
    size = 200  # room for the closing line
    for index, line in enumerate(lines if most_bytes else ()):
        size += len(line.encode()) + 1
        if most_bytes and size > most_bytes:
            rest = f"{len(lines) - index:,} more lines did not fit; the HTML report has them all."
            lines = [*lines[:index], "", rest]
            break
    return "\n".join(lines) + "\n"

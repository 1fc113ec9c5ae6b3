"""Made-up reports."""

from lpbench.basics.devices import PREDICTED
from lpbench.gating.judging import judge
from lpbench.reporting.report import Report
from lpbench.runs.parts import Holder
from tests.support import MIB, failed, measured, pair_of

HOSTILE = [
    "<script>alert(1)</script>",
    "=1+1",
    "a|b",
    "$x^$",
    'say "hi"\nnow',
    "_under",
    "\x1b[31m`*",
]


def sweep(names, growth=1.0):
    return [
        measured(
            name,
            f"vocab500-hidden16-rows{rows}-k{k}-float32",
            ms=rows * (index + 1 + k),
            peak=int(rows * MIB * (9 - index) * growth),
            rows=rows,
            k=k,
            holders=(Holder(name, int(rows * MIB * growth), "a.py:1", name),),
            timeline_bytes=(0, rows * MIB, 5),
            options={name: name},
        )
        for rows in (8, 100)
        for k in (0, 3)
        for index, name in enumerate(names)
    ]


def report_of(old, new, **fields):
    base, run = pair_of(old, new, **fields)
    return Report(run, base, judge(base, run))


def hostile_report():
    extra = [
        failed("oom", "big"),
        failed("wrong", "bad"),
        measured("guess", ms=0, device=PREDICTED),
    ]
    report = report_of(
        sweep(HOSTILE), sweep(HOSTILE, 1.5) + extra, suite=HOSTILE[0], notes=tuple(HOSTILE)
    )
    return Report(report.run, report.base, report.verdict, [report.base, report.run])

"""A row for each measurement of each run, with the findings of the latest."""

import csv
import io

from ..metrics import GAUGES
from ..runs.frames import COLUMNS, tidy_rows
from .report import Report

_LATENCY = ("old", "new", "low", "high")  # from the estimator that gives its ratio


def render(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    extra = [f"{metric}_{part}" for metric in GAUGES for part in ("verdict", "ratio")]
    extra += [f"latency_{part}" for part in _LATENCY]
    writer.writerow([*COLUMNS, *extra])
    findings = {row.new.key: row.findings for row in report.rows}
    runs = report.history or [run for run in (report.base, report.run) if run]
    for run in runs:
        for measurement, values in zip(run.measurements, tidy_rows(run), strict=True):
            found = [
                findings[measurement.key].get(m) if run is report.run else None for m in GAUGES
            ]
            judged = [part for f in found for part in ((f.verdict, f.ratio) if f else ("", ""))]
            judged += [getattr(found[0], part, "") for part in _LATENCY]
            writer.writerow(map(_as_text, (*values, *judged)))
    return text.getvalue()


def _as_text(value: object) -> object:
    """A spreadsheet would run these as formulas."""
    is_formula = isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_formula else value

"""A plain run and a paired one, from start to finish."""

import contextlib
import dataclasses
import datetime
import secrets
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..basics.errors import InputError
from ..runs.schema import Measurement, Run
from ..workloads.suite import Suite
from .bench import Bench, locate, survey
from .inspection import inspect_all
from .options import Observer, Options
from .other_revision import at_revision, provenance_notes
from .output import Output, Pair
from .resuming import changed_sources, restore
from .revisions import Repository
from .side import Side
from .timing import Pace, time_paired, time_plain


@dataclasses.dataclass
class Record:
    """A side, and what its run file says besides the measurements."""

    side: Side
    header: Run
    extra: tuple[Measurement, ...] = ()

    def snapshot(self, bench: Bench, complete: bool, notes: tuple[str, ...] = ()) -> Run:
        side = self.side
        found = [
            side.measurements[task.key] for task in bench.tasks if task.key in side.measurements
        ]
        return dataclasses.replace(
            self.header,
            measurements=(*found, *self.extra),
            complete=complete,
            sources=dict(sorted(side.sources.items())),
            reference_seconds=tuple(side.reference_seconds),
            totals=dict(sum(map(Counter, side.worker_totals.values()), Counter())),
            notes=self.header.notes + notes,
        )


def run_suite(
    suite: Suite,
    options: Options,
    observer: Observer,
    output: Output | None = None,
    baseline: str = "",
) -> Run:
    """`baseline` is what the run will be judged against, if it is a gate's."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        bench = Bench(suite, options, observer, stack)
        bench.check_variants()
        command = (
            bench.command("gate", "--baseline", baseline) if baseline else bench.command("run")
        )
        new = Record(bench.side(suite.variants), header(bench, command=command, baseline=baseline))
        return measure(bench, None, new, started, output)[1]


def run_pair(
    suite: Suite,
    against: str,
    options: Options,
    observer: Observer,
    output: Output | None = None,
    candidate: str | None = None,
) -> Pair:
    """The revision `against` beside the working tree, or beside the revision `candidate`."""
    started, repository = time.monotonic(), require_repository(suite)
    commit = repository.commit(against)
    with contextlib.ExitStack() as stack:
        bench = Bench(suite, options, observer, stack)
        if candidate is None:
            bench.check_variants()
            side = bench.side(suite.variants)
        else:
            side = at_revision(bench, repository, candidate, is_base=False).side
        revision = at_revision(bench, repository, commit, is_base=True)
        environment, notes = bench.environment, revision.notes
        if options.base_python:
            environment = survey(revision.side)[1]
            versions = (
                f"Python {e['python']}, torch {e['torch']}"
                for e in (environment, bench.environment)
            )
            notes += ("the base ran on {}; this side on {}".format(*versions),)
        shared = {
            "command": bench.command("gate", "--against", commit),
            "pair": secrets.token_hex(6),
        }
        base_header = header(
            bench, commit, side="base", environment=environment, waivers=revision.waivers, **shared
        )
        base = Record(revision.side, base_header, revision.dropped)
        new = Record(side, header(bench, candidate, side="new", notes=notes, **shared))
        return measure(bench, base, new, started, output)


def require_repository(suite: Suite) -> Repository:
    if repository := locate(suite)[1]:
        return repository
    raise InputError(
        f"{suite.path} is in no git repository that git will open, so there is no revision to "
        "measure; commit it to one, or gate with --baseline"
    )


def header(bench: Bench, commit: str | None = None, **fields: Any) -> Run:
    options = bench.options
    run = Run(
        measurements=(),
        environment=bench.environment,
        suite=bench.suite.name,
        suite_file=bench.suite_file,
        suite_digest=bench.suite.digest,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        metrics=options.metrics,
        memory_limit_bytes=options.memory_limit_bytes,
        selection=bench.selection,
        shard=options.shard,
        family=bench.family,
        waivers=bench.suite.waivers,
        require=options.require,
        strict=options.strict,
    )
    about: dict[str, Any] = bench.repository.describe(commit) if bench.repository else {}
    return dataclasses.replace(run, **(about | fields))


def measure(
    bench: Bench, base: Record | None, new: Record, started: float, output: Output | None = None
) -> Pair:
    def snapshot(complete: bool = False) -> Pair:
        notes = provenance_notes(base.side) if base else []
        if complete and (edited := changed_sources(new.side, new.side.sources)):
            raise InputError(f"{edited[0]} changed while it was being measured; run again")
        old = base.snapshot(bench, complete) if base else None
        return old, new.snapshot(bench, complete, tuple(notes))

    if output and bench.options.resume and (saved := output.previous()):
        restore(new.side, saved[1], new.header)
        if base and saved[0]:
            restore(base.side, saved[0], base.header)
        elif base:
            raise InputError(
                "cannot resume, since the base side's file is gone; run without --resume"
            )
    save: Callable[[], None] = (lambda: output.save(snapshot)) if output else lambda: None
    try:
        _both_passes(bench, base.side if base else None, new.side, save, started)
    except BaseException:
        if output and new.side.measurements:
            output.save_last(snapshot())
        raise
    finished = snapshot(complete=True)
    if output:
        output.finish(finished)
    return finished


def _both_passes(
    bench: Bench, base: Side | None, new: Side, save: Callable[[], None], started: float
) -> None:
    options = bench.options
    sides = [new, base] if base else [new]
    inspect_all(bench.tasks, sides, "memory" in options.metrics, bench.observer, save)
    if "latency" in options.metrics:
        pace = Pace(
            bench.observer, save, started, options.budget_seconds or bench.suite.budget_seconds
        )
        if base:
            time_paired(bench.tasks, base, new, bench.family, pace)
        else:
            time_plain(bench.tasks, new, bench.suite.processes, pace)

"""Take the sides through both passes, saving as they go."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...basics.errors import InputError
from ...metrics.metric import Source
from ...runs.schema import Run
from ..bench.bench import Bench
from ..bench.other_revision import provenance_notes
from ..bench.output import Output, Pair
from ..bench.resuming import changed_sources, restore
from ..bench.side import Side
from .inspection import inspect_all
from .timing import Pace, time_paired, time_plain


@dataclass(frozen=True)
class Entry:
    """A side, and what its run file says besides its record."""

    side: Side
    header: Run


def measure(
    bench: Bench, base: Entry | None, new: Entry, started: float, output: Output | None = None
) -> Pair:
    def snapshot(complete: bool = False) -> Pair:
        if complete and (edited := changed_sources(new.side, new.side.record.sources)):
            raise InputError(f"{edited[0]} changed while it was being measured; run again")
        notes = (*new.header.notes, *(provenance_notes(base.side) if base else ()))
        run = new.side.record.as_run(
            replace(new.header, complete=complete, notes=notes), bench.tasks
        )
        if base is None:
            return None, run
        return base.side.record.as_run(replace(base.header, complete=complete), bench.tasks), run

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
        if output and len(new.side.record):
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
    inspect_all(bench.tasks, sides, options.needs(Source.METER), bench.observer, save)
    if options.needs(Source.CLOCK):
        pace = Pace(
            bench.observer, save, started, options.budget_seconds or bench.suite.budget_seconds
        )
        if base:
            time_paired(bench.tasks, base, new, bench.family, pace)
        else:
            time_plain(bench.tasks, new, bench.suite.processes, pace)

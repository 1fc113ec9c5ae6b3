"""A side whose code and options come from a git revision."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from ...basics.devices import PREDICTED
from ...basics.errors import InputError
from ...runs.schema import Measurement, Waiver
from ...workloads.cases import Case
from ...workloads.suites.suite import Suite, read_suite
from ..revisions.copies import copy_of
from ..revisions.git import Repository
from .bench import Bench
from .schedule import Task, list_tasks
from .side import Side


@dataclass(frozen=True)
class Revision:
    side: Side
    dropped: tuple[Measurement, ...]  # what its suite has and today's lacks
    waivers: tuple[Waiver, ...]
    notes: tuple[str, ...]


def at_revision(bench: Bench, repository: Repository, commit: str, is_base: bool) -> Revision:
    folder = copy_of(repository, commit)
    suite, notes = _suite_at(bench, repository, folder, commit)
    specs = bench.suite.variants | (suite.variants if suite else {})
    side = bench.side(specs, folder, is_base)
    if suite is None:
        return Revision(side, (), (), notes)
    tasks = _tasks_of(suite, bench)
    limits = {task.key: task.limits for task in tasks if is_base}
    side = replace(side, listed=frozenset(suite.variants), limits=limits)
    current = {task.key for task in bench.all_tasks}
    reports_them = bench.options.shard is None or bench.options.shard.index == 1
    dropped = tuple(
        Measurement(
            **task.subject_fields(),
            status="skipped",
            reason="only the base's suite has it",
            details={"dropped": True},
        )
        for task in tasks
        if reports_them and task.key not in current
    )
    return Revision(side, dropped, suite.waivers, notes)


def provenance_notes(base: Side) -> list[str]:
    """Say wherever the base ran something that is not the base's own."""
    notes = []
    if alike := [
        name for name, found in base.record.origins.items() if not found.own and not found.borrowed
    ]:
        notes.append(f"no code of this repository ran on the base side for: {', '.join(alike)}")
    for name, found in base.record.origins.items():
        if found.own and found.borrowed:
            files = ", ".join(found.borrowed)
            notes.append(
                f"the base lacks {files}, so {name} used the working tree's, over the "
                "base's imports"
            )
    if base.record.shared:
        files = ", ".join(base.record.shared)
        notes.append(f"both sides share what git ignores, so changes in it are not seen: {files}")
    return notes


def _tasks_of(suite: Suite, bench: Bench) -> list[Task]:
    """What another revision's suite would measure on this machine."""
    devices = bench.devices
    if not bench.options.devices:  # today's list of devices may have been cut short
        had = [d for d in (*bench.found, PREDICTED) if d.is_among(suite.devices or bench.found)]
        devices = list(dict.fromkeys(devices + had))
    # Inputs that today's suite no longer names are not loaded: a stand-in gives their cases a name.
    stand_ins = {
        source: Case(2**31, 1, 2**31, 0, source=Path(source.capture or source.model).name)
        for source in filter(None, (grid.source for grid in suite.grids))
    }
    with contextlib.suppress(InputError):  # it may ask for more than today's inputs hold
        return list_tasks(suite, stand_ins | bench.sources, devices)
    return list_tasks(suite, stand_ins, devices)


def _suite_at(
    bench: Bench, repository: Repository, folder: Path, commit: str
) -> tuple[Suite | None, tuple[str, ...]]:
    path = bench.suite.path.resolve()
    if not path.is_relative_to(repository.root):
        return None, ()
    relative = path.relative_to(repository.root)
    consequence = "so both sides use today's options, and dropped cases are not noticed"
    if not (folder / relative).is_file():
        return None, (f"{commit[:10]} has no {relative}, {consequence}",)
    try:
        return read_suite(folder / relative, path.parent), ()
    except InputError:
        return None, (f"{relative} cannot be read at {commit[:10]}, {consequence}",)

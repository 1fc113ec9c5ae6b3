"""Take up an interrupted run, if it is still the same run."""

from pathlib import Path

from ..basics.errors import InputError
from ..basics.files import file_digest
from ..runs.comparability import fingerprint
from ..runs.schema import Run
from .side import Side

_SAME = {
    "suite_digest": "the suite file",
    "commit": "the commit",
    "side": "the kind of run",
    "metrics": "--metrics",
    "selection": "--only, --device or --shard",
    "memory_limit_bytes": "--memory-limit",
}


def restore(side: Side, saved: Run, fresh: Run) -> None:
    changed = [
        what for field, what in _SAME.items() if getattr(saved, field) != getattr(fresh, field)
    ]
    before, now = ((fingerprint(r.environment), r.environment.get("torch")) for r in (saved, fresh))
    changed += ["the machine or torch"] * (before != now)
    changed += changed_sources(side, saved.sources)
    if changed:
        raise InputError(f"cannot resume, since {changed[0]} has changed; run without --resume")
    # A variant that failed may have been mended since, and left no digest to tell by.
    side.measurements = {m.key: m for m in saved.measurements if m.status in ("ok", "oom")}
    side.sources = dict(saved.sources)
    side.reference_seconds = list(saved.reference_seconds)
    side.worker_totals["before resuming"] = saved.totals
    if not side.is_base:
        side.observer.totals("before resuming", saved.totals)
        for measurement in side.measurements.values():
            side.observer.measured(measurement)


def changed_sources(side: Side, sources: dict[str, str]) -> list[str]:
    root = Path(side.setup.tree.revision or side.setup.tree.root)
    return [
        name
        for name, digest in sources.items()
        if not (root / name).is_file() or file_digest(root / name) != digest
    ]

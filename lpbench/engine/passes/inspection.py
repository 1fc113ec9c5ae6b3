"""The first pass: check every output and meter every peak."""

from collections.abc import Callable
from pathlib import Path

from ...basics.errors import InputError
from ...measuring import requests
from ...measuring.protocol import Fault, Origins
from ...runs.schema import Measurement
from ..bench.schedule import Task
from ..bench.side import Side
from ..options import Observer


def inspect_all(
    tasks: list[Task], sides: list[Side], meter: bool, observer: Observer, save: Callable[[], None]
) -> None:
    pending = [(side, task) for side in sides for task in tasks if task not in side.record]
    observer.stage("checking", len(pending))
    for index, (side, task) in enumerate(pending):
        if index and side is not pending[index - 1][0]:
            pending[index - 1][
                0
            ].inspectors.stop()  # its inputs and cached blocks would crowd this side
        side.record.add(found := _inspect(side, task, meter))
        base = " (base)" if side.is_base else ""
        observer.step(f"{task.name}{base}: {found.status}")
        save()
    for side in sides:
        side.inspectors.stop()


def _inspect(side: Side, task: Task, meter: bool) -> Measurement:
    spec, crew = side.specs[task.variant], side.inspectors
    if not spec.runs_on(task.device):
        reason = f"it runs only on {', '.join(spec.devices)}"
        return side.measurement(task, status="skipped", reason=reason)
    at_revision = bool(side.setup.tree.revision)
    if at_revision and task.variant not in side.record.origins:
        crew.stop()  # in a fresh process, whatever is loaded was loaded for this variant
    try:
        found = crew.ask(requests.inspect, side.job(task), meter, both_checks=not side.is_base)
        loaded = crew.ask(requests.origins)
    except InputError as error:
        if not at_revision:
            raise
        return _unloadable(side, task, error)
    except Fault as fault:
        if at_revision and fault.lacks_module:
            return _unloadable(side, task, fault)
        return side.measurement(task, status=fault.status, reason=fault.reason)
    if loaded.installed and not side.setup.tree.own_environment:
        raise InputError(
            f"{task.variant} imports an installed copy of this repository ({loaded.installed[0]}), "
            "so both sides would run the same code; install it with `pip install -e`, or give "
            "the base an environment of its own with --base-python"
        )
    side.record.add_origins(task.variant, loaded)
    if _is_all_new(side.record.origins[task.variant]):
        reason = "new: none of its code is in the base"
        return side.measurement(task, status="skipped", reason=reason)
    return side.measurement(task, status="ok", **vars(found))


def _unloadable(side: Side, task: Task, error: Exception) -> Measurement:
    if task.variant in side.listed:  # it ran once, so something that it needs has gone
        return side.measurement(task, status="crashed", reason=f"it cannot be loaded: {error}")
    return side.measurement(task, status="skipped", reason=f"new: the base cannot run it ({error})")


def _is_all_new(origins: Origins) -> bool:
    """An adapter alone may be new. With new helpers too, a package's bare entry proves nothing."""
    own = [
        name for name in origins.own if len(origins.borrowed) < 2 or Path(name).stem != "__init__"
    ]
    return bool(origins.borrowed) and not own

"""The first pass: check every output and meter every peak."""

from collections.abc import Callable
from pathlib import Path

from ..basics.errors import InputError
from ..measuring.messages import Fault, Inspection, Origins
from .options import Observer
from .schedule import Task
from .side import Side


def inspect_all(
    tasks: list[Task], sides: list[Side], meter: bool, observer: Observer, save: Callable[[], None]
) -> None:
    pending = [
        (side, task) for side in sides for task in tasks if task.key not in side.measurements
    ]
    observer.stage("checking", len(pending))
    for index, (side, task) in enumerate(pending):
        if index and side is not pending[index - 1][0]:
            pending[index - 1][0].stop()  # its inputs and cached blocks would crowd this side
        _inspect(side, task, meter)
        base = " (base)" if side.is_base else ""
        observer.step(f"{task.name}{base}: {side.measurements[task.key].status}")
        save()
    for side in sides:
        side.stop()


def _inspect(side: Side, task: Task, meter: bool) -> None:
    spec = side.specs[task.variant]
    if not spec.runs_on(task.device):
        side.record(task, status="skipped", reason=f"it runs only on {', '.join(spec.devices)}")
        return
    at_revision = bool(side.setup.tree.revision)
    if at_revision and task.variant not in side.origins:
        side.stop()  # in a fresh process, whatever is loaded was loaded for this variant
    try:
        found = side.call(
            "inspecting:inspect",
            Inspection,
            job=side.job(task),
            meter=meter,
            both_checks=not side.is_base,
        )
        loaded = side.call("probing:origins", Origins)
    except InputError as error:
        if not at_revision:
            raise
        side.stop()
        _record_unloadable(side, task, error)
        return
    except Fault as fault:
        if at_revision and fault.reason.startswith(("ImportError", "ModuleNotFoundError")):
            _record_unloadable(side, task, fault)
        else:
            side.record(task, status=fault.status, reason=fault.reason)
        return
    if loaded.installed and not side.setup.tree.own_environment:
        raise InputError(
            f"{task.variant} imports an installed copy of this repository ({loaded.installed[0]}), "
            "so both sides would run the same code; install it with `pip install -e`, or give "
            "the base an environment of its own with --base-python"
        )
    side.sources |= loaded.own
    side.shared.update(loaded.shared)
    if _is_all_new(side.origins.setdefault(task.variant, loaded)):
        side.record(task, status="skipped", reason="new: none of its code is in the base")
    else:
        side.record(task, status="ok", **vars(found))


def _record_unloadable(side: Side, task: Task, error: Exception) -> None:
    if task.variant in side.listed:  # it ran once, so something that it needs has gone
        side.record(task, status="crashed", reason=f"it cannot be loaded: {error}")
    else:
        side.record(task, status="skipped", reason=f"new: the base cannot run it ({error})")


def _is_all_new(origins: Origins) -> bool:
    """An adapter alone may be new. With new helpers too, a package's bare entry proves nothing."""
    own = [
        name for name in origins.own if len(origins.borrowed) < 2 or Path(name).stem != "__init__"
    ]
    return bool(origins.borrowed) and not own

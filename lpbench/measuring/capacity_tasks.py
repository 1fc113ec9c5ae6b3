"""Worker tasks for `plan` and `fit`."""

import dataclasses
import functools

from ..capacity.planning import FLOOR_ROWS, candidates, share_of_free
from ..capacity.plans import Plan
from ..capacity.search import largest
from ..runs.schema import PREDICTED, is_among
from ..workloads.cases import Case
from .devices import find_devices
from .inspecting import predict
from .messages import Device, Job
from .workspace import Workspace

detected_devices = functools.cache(find_devices)


def plan_for(
    case: Case,
    device: str,
    budget: int | None,
    share: float,
    variant: str | None,
    given: dict[str, int],
    devices: tuple[Device, ...] | None = None,
) -> list[Plan]:
    """Without a budget, a share of what is free on `devices`, or on those detected."""
    notes: tuple[str, ...] = ()
    if budget is None:
        if devices is None:
            found = () if device == PREDICTED else detected_devices()
            devices = tuple(each for each in found if is_among(each.name, [device]))
        budget, origin = share_of_free([each.free_bytes for each in devices], share)
        notes = (origin,)
    plans = candidates(case, "cpu" if device == "cpu" else "cuda", budget, variant, given)
    return [dataclasses.replace(plan, notes=notes + plan.notes) for plan in plans]


def plans(
    _: Workspace,
    case: Case,
    device: str,
    budget: int | None,
    share: float,
    variant: str | None,
    given: dict[str, int],
    tuning: bool,
) -> list[Plan]:
    """When tuning, also smaller chunks, which can suit a cache better."""
    found = plan_for(case, device, budget, share, variant, given)
    for plan in list(found) if tuning and "chunk_rows" not in given else ():
        smaller = plan.options.get("chunk_rows", 0) // 4
        if smaller >= FLOOR_ROWS:
            options = given | {"chunk_rows": smaller}
            found += plan_for(case, device, budget, share, plan.variant, options)
    return found


def predicted_peaks(workspace: Workspace, job: Job, limit_bytes: int) -> dict[str, int]:
    """The peak at each row count tried while searching for the last that fits, up to the job's."""
    tried: dict[str, int] = {}

    def peak(rows: int) -> int:
        sized = dataclasses.replace(job, case=dataclasses.replace(job.case, rows=rows))
        tried[str(rows)] = predict(workspace, sized).peak_bytes or 0
        return tried[str(rows)]

    # Tracing takes time in step with the rows, so go no further than the outputs alone allow.
    most = job.case.rows
    if "outputs" not in job.variant.declared:
        most = min(most, limit_bytes // (job.case.output_bytes // most) + 1)
    largest(peak, limit_bytes, 1, most)
    return tried

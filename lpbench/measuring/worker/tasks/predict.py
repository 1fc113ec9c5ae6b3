"""Predict a call's peak."""

from ....predicting.cases import predict_case
from ...protocol import Inspection, Job
from ..guards import time_cap
from ..workspace import Workspace


def predict(workspace: Workspace, job: Job) -> Inspection:
    variant = workspace.variant(job.variant)
    with time_cap(workspace.setup.timeout_seconds):
        found = predict_case(variant, job.case, job.device)
    return Inspection(
        check="not checked: predicted",
        peak_bytes=found.peak_bytes,
        output_bytes=None
        if "outputs" in job.variant.declared
        else variant.operation.output_bytes(job.case),
        holders=found.holders,
        timeline_bytes=found.timeline_bytes,
        details={"assumed_no_scratch": list(found.assumed)} | variant.route(job.case, job.device),
    )

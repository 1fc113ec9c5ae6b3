"""Predict a variant on a case."""

import dataclasses

from ..basics.devices import Device
from ..operations.calling import Loaded
from ..workloads.cases import Case
from .tracing import Prediction, predict


def predict_case(variant: Loaded, case: Case, device: Device) -> Prediction:
    if device.is_cpu and variant.traits.on_cpu:
        variant = dataclasses.replace(variant, function=variant.traits.on_cpu)
    operation = variant.operation
    return predict(variant.bind(operation.inputs(case, "meta"), operation.settings(case)), device)

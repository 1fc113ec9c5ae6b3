"""Predict a variant on a case."""

import dataclasses

from ..basics.devices import Device
from ..variants import VARIANTS
from ..variants.cpu.driver import fused_cpu
from ..workloads.calling import Loaded
from ..workloads.cases import Case
from ..workloads.inputs import generate_inputs
from .tracing import Prediction, predict


def predict_case(variant: Loaded, case: Case, device: Device) -> Prediction:
    if device.is_cpu and variant.function is VARIANTS["fused"]:
        variant = dataclasses.replace(variant, function=fused_cpu)  # `meta` takes the CUDA route
    return predict(variant.bind(generate_inputs(case, "meta"), case.top), device)
